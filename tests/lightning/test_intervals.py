"""The Evaluator logs the lower and upper bounds of confidence intervals."""

import pytest
import torch
from statsmodels.stats.proportion import proportion_confint

import torch_clfmetrics as cm
from tests.conformance.data import make_data
from tests.lightning.harness import PassthroughModule, create_loader, create_trainer
from tests.support.samples import assert_close
from torch_clfmetrics.lightning import Evaluator

DATA = make_data("multiclass", row_count=120, width=2)
PREDS, TARGET = DATA.get_tensor("preds"), DATA.get_tensor("target")
# Each patient is a *cluster* of three rows, which a clustered interval treats as correlated.
PATIENT_IDS = torch.arange(120) // 3


def run_validation(metrics, id_key="clusters", **evaluator_options):
    """Return the logged values. Each step outputs `PATIENT_IDS` under the key `id_key`."""

    def extract_arguments(outputs, batch):
        return {"preds": batch[0], "target": batch[1], id_key: batch[2]}

    trainer = create_trainer(
        Evaluator(metrics, extract=extract_arguments, figures=False, **evaluator_options)
    )
    trainer.validate(
        PassthroughModule(), create_loader(PREDS, TARGET, PATIENT_IDS, batch_size=16), verbose=False
    )
    return trainer.callback_metrics


def test_selected_members_log_bounds_at_given_level():
    members = {
        "acc": cm.Accuracy(**DATA.settings),
        "recall": cm.Recall(**DATA.settings, average=None),
    }
    logged = run_validation(
        cm.MetricCollection(members, class_names=["a", "b"]),
        id_key="unused",  # The Evaluator ignores this key, so there are no clusters.
        intervals="recall",
        level=0.9,
    )
    is_correct = PREDS.argmax(1) == TARGET
    # The recall of class "b", whose index is 1, is a proportion of that class's rows.
    expected = proportion_confint(
        int(is_correct[TARGET == 1].sum()), int(TARGET.sum()), alpha=0.1, method="wilson"
    )
    assert_close([logged["val/recall_low/b"], logged["val/recall_high/b"]], expected)
    assert "val/acc_low" not in logged


def test_clusters_in_step_output_reach_every_member_with_interval():
    settings = DATA.settings | {"clustered": True}
    members = {"f1": cm.F1Score(**settings), "ap": cm.AveragePrecision(**settings)}
    members |= {"baseline": cm.BaselineAccuracy(**settings)}  # It has no interval.
    logged = run_validation(members, intervals=True)
    assert sorted(key for key in logged if key.endswith("_low")) == ["val/ap_low", "val/f1_low"]
    for name in ("f1", "ap"):
        members[name].update(PREDS, TARGET, clusters=PATIENT_IDS)
        assert_close(
            [logged[f"val/{name}_{bound}"] for bound in ("low", "high")], members[name].interval()
        )


def test_member_key_that_collides_with_bound_raises():
    with pytest.raises(ValueError, match="f1_low"):
        Evaluator({"f1": cm.F1Score("binary"), "f1_low": cm.Recall("binary")}, intervals=True)


def test_unclustered_interval_rejects_clusters_in_step_output():
    accuracy = cm.Accuracy(**DATA.settings)
    with pytest.raises(ValueError, match="clustered=True"):
        run_validation({"acc": accuracy}, intervals=True)
    assert "val/acc" in run_validation({"acc": accuracy})


def test_comparison_logs_its_bounds():
    def extract_arguments(outputs, batch):
        return {"preds_a": batch[0], "preds_b": batch[0].flip(1), "target": batch[1]}

    comparison = cm.Compare(cm.Accuracy(**DATA.settings))
    trainer = create_trainer(
        Evaluator(comparison, extract=extract_arguments, figures=False, intervals=True)
    )
    trainer.validate(
        PassthroughModule(), create_loader(PREDS, TARGET, batch_size=16), verbose=False
    )
    assert_close(
        trainer.callback_metrics["val/Compare/low"], comparison(PREDS, PREDS.flip(1), TARGET).low
    )
