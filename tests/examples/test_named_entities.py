"""Run the named entity example, and check its values against seqeval."""

import runpy

import pytest

from tests.conformance.cases.spans import compute_seqeval_report
from tests.support.checkout import ROOT


@pytest.mark.slow
def test_pretrained_model_with_attached_metrics_matches_seqeval(tmp_path, reference):
    pytest.importorskip("accelerate")
    example = runpy.run_path(ROOT / "examples" / "named_entities.py")
    trainer = example["build_trainer"](tmp_path)
    logits, target, _ = trainer.predict(trainer.eval_dataset)
    batch = logits.argmax(2), target, trainer.model.config.id2label
    # Passing a tagging scheme selects seqeval's strict mode.
    report, strict_report = compute_seqeval_report(*batch), compute_seqeval_report(*batch, "IOB2")
    expected = {
        "eval_precision": report["micro avg"]["precision"],
        "eval_recall": report["micro avg"]["recall"],
        "eval_f1": report["micro avg"]["f1-score"],
        "eval_strict_f1": strict_report["micro avg"]["f1-score"],
    }
    for entity_type in "LOC", "MISC", "ORG", "PER":
        expected[f"eval_type_f1/{entity_type}"] = report[entity_type]["f1-score"]

    results, (lower_bound, upper_bound) = example["evaluate_entities"](trainer)
    assert {key: results[key] for key in expected} == pytest.approx(expected, rel=1e-12)
    assert 0.5 < lower_bound < results["eval_f1"] < upper_bound < 1
