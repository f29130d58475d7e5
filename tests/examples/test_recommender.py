"""Run the recommender example, and check its output against pandas and scikit-learn."""

import math
import re
import runpy

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk

from tests.support.checkout import ROOT

SCRIPT = ROOT / "examples" / "recommender.py"


@pytest.mark.slow
def test_printed_values_match_definitions(capsys):
    example = runpy.run_path(str(SCRIPT), run_name="__main__")
    output = capsys.readouterr().out
    # The output has indented "name value" lines, both before and after the word "Corrected".
    uncorrected, corrected = (
        {key: float(value) for key, value in re.findall(r"^  (\w+) +(\S+)$", section, re.MULTILINE)}
        for section in output.split("Corrected")
    )

    training_day, (features, clicks, user_ids) = example["simulate_impressions"]()
    model = example["train_model"](*training_day[:2])
    # The model is trained on downsampled negatives. This offset corrects its logits for that.
    logits = model(features) + math.log(example["NEGATIVE_SAMPLING_RATE"])
    rows = pd.DataFrame(
        {"user": user_ids, "click": clicks.double(), "probability": logits.double().sigmoid()}
    )
    rows["clicked_rank"] = rows.groupby("user")["probability"].rank() * rows["click"]
    users = rows.groupby("user").agg(
        impression_count=("click", "size"),
        click_count=("click", "sum"),
        clicked_rank_sum=("clicked_rank", "sum"),
    )
    assert len(users) == 100_000
    mann_whitney_u = users.clicked_rank_sum - users.click_count * (users.click_count + 1) / 2
    # The AUROC is 0/0 for a user with no clicks or only clicks, so those users are dropped.
    user_aurocs = (
        mann_whitney_u / (users.click_count * (users.impression_count - users.click_count))
    ).dropna()
    expected = {
        "auroc": sk.roc_auc_score(rows.click, rows.probability),
        "auroc_per_user": user_aurocs.mean(),
        "normalized_entropy": 1 - sk.d2_log_loss_score(rows.click, rows.probability),
        "calibration_ratio": rows.probability.sum() / rows.click.sum(),
    }
    # Values are printed with four decimals.
    assert corrected == pytest.approx(expected, abs=5.1e-5)
    assert abs(corrected["calibration_ratio"] - 1) < 0.05
    assert uncorrected["calibration_ratio"] - 1 > 1
    interval_bounds = list(map(float, re.search(r"per user: (\S+) to (\S+)", output).groups()))
    # The 95% normal interval is the mean plus or minus 1.96 standard errors.
    assert interval_bounds == pytest.approx(
        user_aurocs.mean() + np.array([-1.96, 1.96]) * user_aurocs.sem(), abs=6e-5
    )
