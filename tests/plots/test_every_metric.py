"""Properties that hold for the plot of every metric."""

import gc
import subprocess
import sys
import warnings
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot
from matplotlib.figure import Figure

import torch_clfmetrics as cm
from tests.conformance.cases import CASES
from tests.conformance.data import make_data, make_data_strategy
from tests.kernels.selection import use_kernel
from torch_clfmetrics.base.results import OutputType
from torch_clfmetrics.plots import render_svg

# Metrics that are plotted as a matrix, bars or a curve. `Recall` needs `average=None` for that.
NON_SCALAR_METRIC_CLASSES = [
    cm.ConfusionMatrix,
    cm.StatScores,
    cm.Recall,
    cm.ROC,
    cm.PrecisionRecallCurve,
    cm.DETCurve,
    cm.GainCurve,
    cm.NetBenefit,
    cm.ReliabilityCurve,
]


def plot_without_warnings(metric, value, run_layout=True):
    """Plot `value`, with warnings raised as errors. `run_layout` also lays out the figure."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        figure, axes = metric.plot(value)
        if run_layout:
            figure.draw_without_rendering()
    return figure, axes


@pytest.mark.quick_sample(3)
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES, ids=repr)
@settings(max_examples=2)
@given(draws=st.data())
def test_every_metric_plots_single_value_and_list(case, draws):
    task = draws.draw(st.sampled_from(case.tasks))
    data = draws.draw(make_data_strategy(task, **case.data_strategies))
    metric = case.build(data, draws.draw(case.options(data)))
    with use_kernel("reference"):  # Avoid kernel compilation.
        metric.update(*case.get_arguments(data))
    value = metric.compute()
    # For matrices and curves, the value of `ByGroup` is already a list.
    supports_lists = not isinstance(metric, cm.ByGroup) or metric._output in (
        OutputType.SCALAR,
        OutputType.VECTOR,
    )
    plotted_values = [value, [value, value]] if supports_lists else [value]
    for plotted_value in plotted_values:
        figure, _ = plot_without_warnings(metric, plotted_value, run_layout=False)
        assert all(axes.has_data() and axes.get_title("left") for axes in figure.axes)


def test_confusion_matrix_of_one_label_has_one_row():
    metric = cm.ConfusionMatrix("multilabel", num_labels=1)
    _, axes = metric.plot(metric([[1], [0]], [[1], [0]]))
    assert [label.get_text() for label in axes.get_yticklabels()] == ["0"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("metric_class", NON_SCALAR_METRIC_CLASSES)
@pytest.mark.parametrize(("task", "row_count"), [("binary", 0), ("multiclass", 2)])
def test_empty_state_and_absent_classes_plot_without_warning(metric_class, task, row_count):
    data = make_data(task, width=30, row_count=row_count)
    per_class_options = {"average": None} if metric_class in (cm.StatScores, cm.Recall) else {}
    metric = metric_class(**data.settings, **per_class_options)
    metric.update(data.preds, data.target)
    _, axes = plot_without_warnings(metric, metric.compute())
    assert axes.get_title("left")


@pytest.mark.parametrize("metric_class", [cm.ConfusionMatrix, cm.Recall, cm.ROC])
def test_class_names_are_rendered_verbatim(metric_class):
    # HTML, valid and invalid mathtext, the separator of logged keys, a leading underscore, which
    # normally hides a legend entry, and non-ASCII text.
    class_names = ["<script>", "$x$", r"$\nonsense{$", "a/b", "_hidden", "кошка"]
    data = make_data("multiclass", width=len(class_names))
    per_class_options = {"average": None} if metric_class is cm.Recall else {}
    metrics = cm.MetricCollection(
        {"member": metric_class(**data.settings, **per_class_options)}, class_names=class_names
    )
    metrics.update(data.preds, data.target)
    figure, axes = plot_without_warnings(metrics["member"], None)
    is_curve = metrics["member"]._output is OutputType.CURVE
    texts = (
        axes.get_legend().get_texts()[: len(class_names)] if is_curve else axes.get_yticklabels()
    )
    # A legend entry has the form "AUROC 0.900 (name)", and a tick label is only the name.
    assert [text.get_text().split(" (")[-1].removesuffix(")") for text in texts] == class_names
    # "$x$" is plain text in the SVG, so it was not parsed as mathtext.
    assert f">{texts[1].get_text()}</text>".encode() in render_svg(figure)


def test_missing_glyph_uses_fallback_font():
    # matplotlib's bundled STIX font has this glyph, but its default, DejaVu Sans, does not.
    class_names = ["\N{MATHEMATICAL BOLD CAPITAL A}", "b"]
    metrics = cm.MetricCollection([cm.ConfusionMatrix("binary")], class_names=class_names)
    figure, _ = plot_without_warnings(metrics["ConfusionMatrix"], torch.eye(2), run_layout=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert figure._repr_png_().startswith(b"\x89PNG")


def test_figures_are_not_registered_with_pyplot_and_are_freed():
    initial_figure_numbers = pyplot.get_fignums()
    figure_reference = weakref.ref(cm.Accuracy("binary").plot(torch.tensor(0.5))[0])
    gc.collect()
    assert figure_reference() is None
    assert pyplot.get_fignums() == initial_figure_numbers


def test_plot_draws_on_provided_axes():
    figure = Figure()
    axes = figure.subplots()
    assert cm.Accuracy("binary").plot(torch.tensor(0.5), axes) == (figure, axes)


@pytest.mark.parametrize(
    ("metric_class", "value"),
    [(cm.ROC, torch.ones(3)), (cm.ConfusionMatrix, torch.ones(3)), (cm.Accuracy, [])],
)
def test_plot_rejects_value_of_wrong_shape(metric_class, value):
    with pytest.raises(ValueError, match=f"`val` must be what {metric_class.__name__} computes"):
        metric_class("binary").plot(value)


def plot_on_rank_zero(rank):
    data, metric = make_data("binary", seed=rank), cm.ROC("binary")
    metric.update(data.preds, data.target)
    value = metric.compute()
    titles = [metric.plot(value)[1].get_title("left")] if rank == 0 else []
    torch.distributed.barrier()
    return titles


def test_plot_of_computed_value_needs_no_collective(two_ranks):
    assert two_ranks.run(plot_on_rank_zero) == [["ROC curve"], []]


NO_MATPLOTLIB_SCRIPT = """
import sys
import torchmetrics  # Import it first, because it imports matplotlib if that is installed.
sys.modules["matplotlib"] = None  # Every later import of matplotlib raises.
from torch_clfmetrics.report import ClassificationReport
report = ClassificationReport("binary", scores=False)
report.update([0, 1], [0, 1])
print(report._repr_html_())
report.plot()
"""


@pytest.mark.slow
def test_error_and_html_report_suggest_plot_extra_if_matplotlib_is_missing():
    process = subprocess.run(
        [sys.executable, "-c", NO_MATPLOTLIB_SCRIPT], capture_output=True, text=True
    )
    assert "<table>" in process.stdout
    assert "`plot` extra" in process.stdout
    assert process.stderr.splitlines()[-1].startswith("ModuleNotFoundError: Plots need matplotlib")
