"""Inference of the class axis, and the errors for unsupported shapes."""

import itertools

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import torch_clfmetrics as cm
from torch_clfmetrics.base.task import Task
from torch_clfmetrics.batch import arrange_batch

GENERATOR = torch.Generator().manual_seed(0)


def make_token_batch(batch_size, sequence_length, num_classes=4):
    """Return logits of shape (batch_size, sequence_length, num_classes), and their targets.

    If `sequence_length` equals `num_classes`, the shapes do not determine the class axis.
    """
    logits = torch.randn(batch_size, sequence_length, num_classes, generator=GENERATOR)
    return logits, torch.randint(num_classes, (batch_size, sequence_length), generator=GENERATOR)


def compute_expected_confusion_matrix(logits, target):
    """Return scikit-learn's matrix for `logits` whose last axis holds 4 classes."""
    return sk.confusion_matrix(target.flatten(), logits.argmax(-1).flatten(), labels=range(4))


def test_ambiguous_class_axis_requires_class_dim():
    logits, target = make_token_batch(3, 4)
    with pytest.raises(ValueError, match=r"\(3, 4, 4\).*`class_dim=1`.*`class_dim=-1`"):
        cm.ConfusionMatrix("multiclass", num_classes=4).update(logits, target)
    for class_dim, preds in ((-1, logits), (1, logits.transpose(1, 2))):
        metric = cm.ConfusionMatrix("multiclass", num_classes=4, class_dim=class_dim)
        np.testing.assert_array_equal(
            metric(preds, target), compute_expected_confusion_matrix(logits, target)
        )


def test_inferred_class_axis_persists_across_reset_and_clone():
    metric = cm.ConfusionMatrix("multiclass", num_classes=4)
    metric.update(*make_token_batch(3, 7))
    metric.reset()
    logits, target = make_token_batch(3, 4)
    np.testing.assert_array_equal(
        metric.clone()(logits, target), compute_expected_confusion_matrix(logits, target)
    )
    logits, target = make_token_batch(3, 7)
    with pytest.raises(ValueError, match=r"\(B, \.\.\., 4\), as in earlier batches"):
        metric.update(logits.transpose(1, 2), target)


def test_failed_update_does_not_set_class_axis():
    metric = cm.ConfusionMatrix("multiclass", num_classes=4)
    with pytest.raises(ValueError, match="sample_weight"):
        metric.update(*make_token_batch(3, 7), sample_weight=torch.ones(2))
    # This shape is ambiguous, so it raises unless the failed update has set the class axis.
    with pytest.raises(ValueError, match="class_dim"):
        metric.update(*make_token_batch(3, 4))


def test_flattened_logits_with_unflattened_target_raise():
    logits, target = make_token_batch(3, 7)
    metric = cm.ConfusionMatrix("multiclass", num_classes=4)
    with pytest.raises(ValueError, match=r"\(21, 4\).*\(3, 7\)"):
        metric.update(logits.flatten(0, 1), target)


@pytest.mark.quick_sample(3)
@pytest.mark.parametrize("shape", [(30, 2), (5, 2, 3, 4), (5, 6, 2)], ids=str)
@pytest.mark.parametrize("from_logits", [False, True])
def test_binary_task_reads_class_1_of_two_class_preds(device, from_logits, shape):
    class_axis, logits = shape.index(2), torch.randn(shape, generator=GENERATOR)
    probabilities = logits.softmax(class_axis)
    scores = probabilities.select(class_axis, 1)
    target = torch.randint(2, scores.shape, generator=GENERATOR)
    metric_classes = (cm.F1Score, cm.CrossEntropy, cm.AUROC)
    metrics = cm.MetricCollection(
        [metric_class("binary", from_logits=from_logits) for metric_class in metric_classes]
    )
    metrics.to(device).update(
        (logits if from_logits else probabilities).to(device), target.to(device)
    )
    flat_target, scores = target.flatten(), scores.flatten().double()
    expected = [
        sk.f1_score(flat_target, scores >= 0.5),
        sk.log_loss(flat_target, scores),
        sk.roc_auc_score(flat_target, scores),
    ]
    np.testing.assert_allclose(
        [tensor.item() for tensor in metrics.compute().values()], expected, rtol=1e-6
    )


@pytest.mark.parametrize("metric_class", [cm.AUROC, cm.F1Score])
def test_two_class_logits_without_from_logits_raise(metric_class):
    metric = metric_class("binary")
    metric.update([[0.25, 0.5], [0.0, 0.25]], [1, 0])
    with pytest.raises(ValueError, match=r"do not sum to 1 \(for logits"):
        metric.compute()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_float_labels_are_accepted_only_if_integral(device, dtype):
    logits, target = (tensor[:, 0] for tensor in make_token_batch(20, 1))
    labels = logits.argmax(1, keepdim=True).to(device, dtype)
    metric = cm.ConfusionMatrix("multiclass", num_classes=4).to(device)
    metric.update(labels, target.to(device))
    np.testing.assert_array_equal(
        metric.compute().cpu(), compute_expected_confusion_matrix(logits, target)
    )
    metric.update(labels + 0.5, target.to(device))
    with pytest.raises(ValueError, match="not a class from 0 to 3, in 20 rows"):
        metric.compute()


def test_per_sample_weights_are_not_read_as_per_label_weights():
    """With 2 samples and 2 labels, shape (2,) weights the samples, and (1, 2) the labels."""
    preds, target = torch.tensor([[1, 1], [0, 0]]), torch.tensor([[1, 1], [1, 0]])
    metric = cm.Accuracy("multilabel", num_labels=2)
    assert metric(preds, target, [1, 0]) == 1
    assert metric(preds, target, [[1, 0]]) == 0.5


def test_predicted_labels_may_have_axis_of_length_num_classes():
    preds, target = torch.tensor([[0, 1, 2], [2, 2, 0]]), torch.tensor([[0, 1, 1], [2, 0, 0]])
    assert cm.Accuracy("multiclass", num_classes=3)(preds, target) == 4 / 6


def test_one_hot_predictions_are_read_as_scores():
    preds = torch.eye(3, dtype=torch.long)[[0, 2, 2, 1]]
    metric = cm.Accuracy("multiclass", num_classes=3)
    assert metric(preds, [0, 2, 1, 1]) == 0.75
    assert metric(preds.bool(), torch.eye(3, dtype=torch.bool)[[0, 2, 1, 1]]) == 0.75


def test_loss_rejects_predicted_labels():
    with pytest.raises(ValueError, match=r"torch\.int64.*needs scores"):
        cm.CrossEntropy("binary").update([1, 0], [1, 0])


@pytest.mark.parametrize(
    ("dtype", "label", "ignore_index"),
    [(torch.uint8, 156, -100), (torch.int8, 44, 300), (torch.int32, 5, 2**32 + 5)],
)
def test_label_does_not_alias_ignore_index_in_narrow_dtype(dtype, label, ignore_index):
    """Cast to `dtype`, `ignore_index` would wrap around to `label`."""
    target = torch.tensor([label, 0], dtype=dtype)
    metric = cm.Accuracy("multiclass", num_classes=200, ignore_index=ignore_index)
    assert metric(torch.tensor([label, 1]), target) == 0.5


def test_predicted_label_out_of_range_raises():
    metric = cm.Accuracy("multiclass", num_classes=3)
    metric.update([3, 1], [0, 1])
    with pytest.raises(ValueError, match="predicted label that is not a class from 0 to 2"):
        metric.compute()


def test_float32_score_equal_to_rounded_threshold_is_positive():
    """0.7 in float32 is less than 0.7 in float64, but must count as a positive prediction."""
    assert cm.Recall("binary", threshold=0.7)(torch.tensor([0.7]), [1]) == 1


def test_batches_with_equal_shape_and_different_strides_are_read_correctly():
    logits, target = make_token_batch(4, 1)
    logits, target = logits[:, 0], target[:, 0]
    metric = cm.ConfusionMatrix("multiclass", num_classes=4)
    for preds in (logits, logits.T, logits[0].expand(4, 4), logits):
        np.testing.assert_array_equal(
            metric(preds, target), compute_expected_confusion_matrix(preds, target)
        )


@pytest.mark.parametrize(
    "make_preds",
    [
        lambda: torch.rand(2, 9, 4)[:, :-1],
        lambda: torch.rand(2, 4, 8),
        lambda: torch.rand(2, 4, 3, 5).contiguous(memory_format=torch.channels_last),
        lambda: torch.rand(2, 4, 3, 5),
    ],
    ids=["sliced class-last tokens", "class-first tokens", "channels-last image", "image"],
)
def test_scores_are_not_copied(make_preds):
    preds = make_preds()
    class_dim = -1 if preds.shape == (2, 8, 4) else 1
    target = preds.argmax(class_dim)
    batch, _ = arrange_batch(
        Task("multiclass", 4), class_dim, preds, target, weights=None, groups=None
    )
    assert batch.preds.data_ptr() == preds.data_ptr()
    # `batch.preds` has shape (samples, positions, classes).
    assert torch.equal(batch.preds.argmax(2), target.flatten(1))


@pytest.mark.parametrize("batch_size", [8, 1])
@pytest.mark.parametrize(
    ("task", "num_classes", "preds_type"),
    [
        ("multiclass", 10, "labels"),
        ("binary", 2, "labels"),
        ("binary", 2, "softmax"),
        ("binary", 2, "logits"),
    ],
)
def test_one_hot_preds_and_target_raise(device, task, num_classes, preds_type, batch_size):
    logits = torch.randn(8, num_classes, generator=GENERATOR)
    one_hot = torch.eye(num_classes, dtype=torch.long)
    preds_by_type = {
        "labels": one_hot[logits.argmax(1)],
        "softmax": logits.softmax(1),
        "logits": logits,
    }
    preds = preds_by_type[preds_type]
    target = one_hot[torch.arange(8) % num_classes]
    metric = cm.Accuracy(task, num_classes=num_classes, from_logits=preds_type == "logits").to(
        device
    )
    batches = list(
        zip(*(tensor.to(device).split(batch_size) for tensor in (preds, target)), strict=True)
    )
    with pytest.raises(ValueError, match=r"is one-hot.*flatten both"):
        # The check raises once the batches so far contain enough one-hot target elements.
        list(itertools.starmap(metric.update, batches))


def test_input_that_only_resembles_one_hot_is_accepted():
    # The last axis has length `num_classes`, but holds the labels of four positions.
    preds, target = torch.randint(4, (2, 20, 4), generator=GENERATOR)
    assert (
        cm.Accuracy("multiclass", num_classes=4)(preds, target) == (preds == target).double().mean()
    )
    # All samples have the target [1, 0], and `score_pairs` do not sum to 1, so the check for
    # one-hot targets does not raise. Each sample is read as two positions.
    score_pairs = torch.randn(50, 2, generator=GENERATOR)
    one_hot_target = torch.tensor([1, 0]).expand(50, 2)
    expected = sk.roc_auc_score(one_hot_target.flatten(), score_pairs.flatten())
    assert cm.AUROC("binary")(score_pairs, one_hot_target).item() == pytest.approx(
        expected, rel=1e-12
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_probabilities_declared_as_logits_raise_in_score_metrics(device, dtype):
    logits, target = (tensor.to(device) for tensor in make_token_batch(3, 5))
    settings = {"task": "multiclass", "num_classes": 4, "from_logits": True}
    for metric_class in (cm.CrossEntropy, cm.AUROC, cm.CalibrationError):
        with pytest.raises(ValueError, match=r"every row sums to 1.*`from_logits=False`"):
            metric_class(**settings).to(device).update(logits.softmax(2).to(dtype), target)
    # Accuracy does not raise, because a softmax does not change the top class.
    accuracy = cm.Accuracy(**settings)(logits.cpu().softmax(2), target.cpu())
    assert accuracy == (logits.argmax(2) == target).double().mean().item()


@pytest.mark.parametrize(
    "logits",
    [torch.zeros(20, 4), torch.eye(4).repeat(5, 1), torch.rand(20, 4, generator=GENERATOR)],
    ids=["zeros", "one-hot", "uniform"],
)
def test_logits_in_unit_interval_are_accepted(logits):
    target = torch.arange(20) % 4
    loss = cm.CrossEntropy("multiclass", num_classes=4, from_logits=True)(logits, target)
    assert loss.item() == pytest.approx(torch.nn.functional.cross_entropy(logits, target).item())


def test_common_shape_errors_include_hint():
    logits, target = make_token_batch(3, 5)
    for batch, hint in (
        ((target, logits), "The order is"),
        ((target[:, :4].float(), target[:, :4].flatten()), r"preds\.long\(\)"),
        ((logits, target.flatten()), "Flatten both"),
        ((logits.repeat(1, 1, 2), target), r"padded, pass `logits\[\.\.\., :4\]`"),
    ):
        with pytest.raises(ValueError, match=hint):
            cm.Accuracy("multiclass", num_classes=4).update(*batch)


def test_object_arrays_are_accepted_and_masked_arrays_rejected():
    assert cm.Accuracy("binary")([1, 0], np.array([1, 1], dtype=object)) == 0.5
    with pytest.raises(TypeError, match="`target` is a masked array"):
        cm.Accuracy("binary").update([1, 0], np.ma.masked_equal([1, 0], 0))
