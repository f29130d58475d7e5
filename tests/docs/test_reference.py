"""The API reference builds, and documents every public name with its docstring and arguments."""

import html
import importlib
import inspect
import re
import sys
import types

import pytest

import torch_clfmetrics as cm
from tests.support.checkout import METRICS
from torch_clfmetrics import functional

pytest.importorskip("pdoc")
pytest.importorskip("transformers")
from docs import reference

# Matches the HTML section of one public name, and captures the name and the section's content.
SECTION_PATTERN = re.compile(r'<section id="(\w+)">(.*?)</section>', re.DOTALL)
# Values for the constructor arguments that have no default. Any other such argument gets 0.5.
REQUIRED_ARGUMENTS = {
    "costs": [[0, 1], [1, 0]],
    "k": 1,
    "tags": ["O", "B-PER"],
    "metric": cm.Recall("binary"),
    "task": "multilabel",
}


def strip_markup(markup):
    return html.unescape(re.sub(r"<[^>]*>", "", markup))


def extract_words(text):
    """Return only the words of `text`, so that a docstring is comparable with its rendered form."""
    return " ".join(re.findall(r"[A-Za-z]+", text))


def get_public_names(module):
    if module is functional:
        # Only the functions that are generated from a metric class have a `__signature__`.
        return [name for name, value in vars(module).items() if hasattr(value, "__signature__")]
    return module.__all__


@pytest.mark.slow
def test_reference_has_docstring_and_arguments_of_every_public_name(tmp_path):
    reference.build_reference(tmp_path)
    assert (tmp_path / "index.html").exists()
    assert len(get_public_names(functional)) == len(METRICS)
    sections = {}
    for suffix in "", ".functional", ".lightning", ".huggingface":
        module = importlib.import_module(f"torch_clfmetrics{suffix}")
        page = (tmp_path / f"{module.__name__.replace('.', '/')}.html").read_text()
        page_sections = dict(SECTION_PATTERN.findall(page))
        assert sorted(page_sections) == sorted(get_public_names(module))
        for name, section in page_sections.items():
            prose = re.split("Args:|>>>", getattr(module, name).__doc__)[0]
            assert extract_words(prose) in extract_words(strip_markup(section)), name
        sections |= page_sections

    # Only `max_fpr` is documented in the docstring of `AUROC`. The reference must collect the other
    # arguments from the docstrings of the classes that define them.
    for name in "AUROC", "auroc":
        for argument in "max_fpr", "thresholds", "average", "from_logits", "clustered":
            assert f"<strong>{argument}:</strong>" in sections[name]
    assert "<strong>top_k:</strong>" in sections["F1Score"]
    assert 'id="AUROC.error_bound"' in sections["AUROC"]
    assert 'id="ClassificationMetric.interval"' in sections["ClassificationMetric"]
    assert "preds: Values," in strip_markup(sections["auroc"])
    assert "_compute_value" not in sections["ClassificationMetric"]


@pytest.mark.parametrize("metric_class", METRICS.values())
def test_documented_defaults_match_effective_defaults(metric_class):
    parameters = reference.get_constructor_parameters(metric_class)
    required_arguments = {
        parameter.name: REQUIRED_ARGUMENTS.get(parameter.name, 0.5)
        for parameter in parameters
        if parameter.default is parameter.empty
    }
    defaults = {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.default is not parameter.empty
    }
    if "task" in required_arguments:
        is_multiclass_only = metric_class in (
            cm.RankedProbabilityScore,
            cm.KLDivergence,
            cm.Agreement,
        )
        lacks_multilabel = metric_class in (cm.AURC, cm.RiskCoverageCurve, cm.HingeLoss)
        multiclass_arguments = {"task": "multiclass", "num_classes": 2}
        required_arguments |= (
            multiclass_arguments if is_multiclass_only or lacks_multilabel else {"num_labels": 2}
        )
    assert (
        metric_class(**defaults | required_arguments).settings
        == metric_class(**required_arguments).settings
    )


def test_undocumented_argument_fails_build():
    class UndocumentedRecall(cm.Recall):
        """A recall."""

        def __init__(self, task, *, undocumented=1):
            super().__init__(task)

    with pytest.raises(ValueError, match="undocumented"):
        reference.document_all_arguments(inspect.getdoc(UndocumentedRecall), UndocumentedRecall)


@pytest.mark.parametrize(
    ("source", "error_type", "message"),
    [
        ("def undocumented(): ...", ValueError, "undocumented has no docstring"),
        ("def typed(x: 'Missing'):\n    'Text.'", UserWarning, "Missing"),
    ],
)
def test_missing_docstring_or_unresolved_annotation_fails_build(
    source, error_type, message, tmp_path, monkeypatch
):
    module = types.ModuleType(f"faulty_{error_type.__name__}")
    exec(source, vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(reference, "MODULES", [module.__name__])
    with pytest.raises(error_type, match=message):
        reference.build_reference(tmp_path)
