"""The text, HTML, logged and plotted forms of `ClassificationReport`."""

import base64
import pickle
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import torch
from matplotlib import pyplot
from pytorch_lightning import LightningModule, Trainer
from sklearn import metrics as sk
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from tests.conformance.data import make_data
from torch_clfmetrics.lightning import Evaluator
from torch_clfmetrics.report import ClassificationReport

# HTML, mathtext, the separator of logged keys, a wide character, HTML's special characters, and
# control characters. The report displays control characters as escape sequences.
CLASS_NAMES = ["<script>alert(1)</script>", "$x$", "a/b", "猫", '"&amp;', "two\nlines\x1b[2J"]
ESCAPED_NAMES = [*CLASS_NAMES[:-1], r"two\nlines\x1b[2J"]
DATA = make_data("multiclass", row_count=120, width=len(CLASS_NAMES))


def build_report(data=DATA):
    report = ClassificationReport(**data.settings, class_names=CLASS_NAMES)
    report.update(data.preds, data.target)
    return report


def run_validation(model, *callbacks):
    loader = DataLoader(
        TensorDataset(DATA.get_tensor("preds"), DATA.get_tensor("target")), batch_size=50
    )
    trainer_options = {"logger": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", callbacks=list(callbacks), **trainer_options)
    return trainer.validate(model, loader, verbose=False)


class PageParser(HTMLParser):
    """Collects the tag names, the texts and the `src` and `href` values of an HTML page."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.filterwarnings("error")
def test_html_is_self_contained_and_escapes_class_names(tmp_path):
    build_report().save(tmp_path / "report.html")
    page = PageParser((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert "script" not in page.tags
    assert set(ESCAPED_NAMES) <= set(page.texts)
    assert f"{sk.accuracy_score(DATA.target, DATA.preds.argmax(1)):.3f}" in page.texts
    uri_prefixes, images = zip(*(link.split(",") for link in page.links), strict=True)
    # The page embeds four figures, of which the first is the confusion matrix.
    assert uri_prefixes == ("data:image/svg+xml;base64",) * 4
    matrix_svg = ElementTree.fromstring(base64.b64decode(images[0]))
    assert set(ESCAPED_NAMES) <= set(matrix_svg.itertext())


def test_text_columns_align_with_wide_and_control_characters():
    table_lines = str(build_report()).split("Per class\n")[1].split("\n\n")[0].splitlines()
    # The first two lines are the table's header.
    assert [line.split()[0] for line in table_lines[2:]] == ESCAPED_NAMES
    # A CJK character is two columns wide.
    assert len({len(line.replace("猫", "xx")) for line in table_lines}) == 1


def test_empty_report_shows_message_in_every_format():
    report = build_report()
    report.reset()
    assert str(report) == report.to_dict()["verdict"] == "There are no rows yet."
    assert "There are no rows yet." in report._repr_html_()


def test_text_reflects_updates_and_is_preserved_by_clone_and_pickle():
    report = build_report(DATA[:50])
    assert "50 rows" in str(report)
    report.update(DATA.preds[50:], DATA.target[50:])
    for report_copy in (report, report.clone(prefix="val/"), pickle.loads(pickle.dumps(report))):
        assert str(report_copy) == str(build_report())


def test_str_raises_on_invalid_inputs():
    report = build_report()
    report.update(DATA.preds[:1], [17])  # The target is not a valid class.
    with pytest.raises(ValueError, match="`target` is not a class from 0 to 5 in 1 row"):
        str(report)


def test_lightning_logs_overall_and_per_class_scores():
    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.report = ClassificationReport(
                **DATA.settings, class_names=CLASS_NAMES, prefix="val/"
            )

        def validation_step(self, batch):
            self.report.update(*batch)
            self.log_dict(self.report)

    (logged_values,) = run_validation(Model())
    f1_scores = sk.f1_score(DATA.target, DATA.preds.argmax(1), average=None)
    assert logged_values["val/f1"] == pytest.approx(f1_scores.mean())
    assert [logged_values[f"val/class_f1/{name}"] for name in CLASS_NAMES] == pytest.approx(
        f1_scores
    )


def test_evaluator_report_is_readable_after_epoch():
    class Model(LightningModule):
        def validation_step(self, batch):
            return {"preds": batch[0], "target": batch[1]}

    evaluator = Evaluator(ClassificationReport(**DATA.settings, class_names=CLASS_NAMES))
    run_validation(Model(), evaluator)
    assert str(evaluator.metrics("val")) == str(build_report())


def read_report_on_rank_zero(rank, path):
    """Read a report on rank 0 only, while rank 1 waits at a barrier.

    Returns:
        The report's outputs before `compute` (text and HTML), after `compute`, and after one more
        update. Rank 1 returns only the last.
    """
    report, outputs = build_report(DATA[:100] if rank else DATA[100:]), {}
    if rank == 0:
        outputs["before_compute"] = str(report), report._repr_html_()
        with pytest.raises(TorchMetricsUserError, match=r"Call `compute\(\)` on every rank"):
            report.save(path)
    torch.distributed.barrier()
    report.compute()
    if rank == 0:
        outputs["after_compute"] = str(report)
        report.save(path)
    torch.distributed.barrier()
    report.update(DATA.preds[:1], DATA.target[:1])
    return outputs | {"after_update": str(report)}


def test_single_rank_can_read_report_after_compute(two_ranks, tmp_path):
    outputs, _ = two_ranks.run(read_report_on_rank_zero, tmp_path / "report.html")
    assert outputs["after_compute"] == str(build_report())
    assert "6 classes, 120 rows" in (tmp_path / "report.html").read_text(encoding="utf-8")
    for text in (*outputs["before_compute"], outputs["after_update"]):
        assert text.startswith("This report holds only one rank's rows.")


def test_constructor_rejects_average_argument():
    with pytest.raises(TypeError, match="no argument `average`"):
        ClassificationReport("multilabel", num_labels=3, average="weighted", scores=False)


def test_plot_together_shows_scalars_and_invalid_plot_arguments_raise():
    report = ClassificationReport("binary")
    report.update([0.9, 0.2, 0.6], [1, 0, 0])
    figure, axes = report.plot(together=True)
    pyplot.close(figure)
    assert {"accuracy", "auroc"} <= set(axes.get_legend_handles_labels()[1])
    with pytest.raises(TypeError, match=r"no `labels`.*`metric\.class_names`"):
        report["confusion_matrix"].plot(labels=["no", "yes"])
    with pytest.raises(TypeError, match="`ax=`"):
        report["roc"].plot(axes)
