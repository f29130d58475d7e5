"""`DiceScore` against MONAI, which computes in float32."""

import pytest
import torch
from monai.data import MetaTensor, decollate_batch
from monai.metrics import DiceMetric
from monai.networks import one_hot

import torch_clfmetrics as cm
from tests.conformance.case import assert_values_close
from torch_clfmetrics.kernels.execution_plan import BatchContext

FOUR_CLASS_TASK = {"task": "multiclass", "num_classes": 4, "from_logits": True}
parametrize_ignore_empty = pytest.mark.parametrize("ignore_empty", [True, False])


def make_segmentation_batch(*spatial_shape):
    """Return seven samples. Samples 1 and 2 lack class 3, and samples 3 and 4 are all background.

    Returns:
        Logits of shape (7, 4, *spatial_shape), and class indices of shape (7, 1, *spatial_shape).
    """
    generator = torch.Generator().manual_seed(0)
    masks = torch.randint(4, (7, 1, *spatial_shape), generator=generator)
    masks[1:3].clamp_(max=2)
    masks[3:5] = 0
    logits = torch.randn(7, 4, *spatial_shape, generator=generator) + 2 * one_hot(masks, 4)
    logits[2, 3] = logits[4, 1:] = -9  # Samples 2 and 4 do not predict the classes they lack.
    return logits, masks


def compute_with_monai(preds, target, **options):
    metric = DiceMetric(**options)
    metric(preds, target)
    return metric.aggregate().squeeze(0)


@pytest.mark.quick_sample(2)
@parametrize_ignore_empty
@pytest.mark.parametrize("spatial_shape", [(6, 5), (3, 6, 5)], ids=["2D", "3D"])
def test_reductions_match_monai(spatial_shape, ignore_empty, device):
    logits, masks = make_segmentation_batch(*spatial_shape)
    members, expected = {}, {}
    for include_background, classes in [(True, None), (False, range(1, 4))]:
        for reduction, options in {
            "mean": {},
            "mean_batch": {"average": None},
            "none": {"average": None, "multidim_average": "samplewise"},
        }.items():
            name = f"{reduction} {include_background}"
            members[name] = cm.DiceScore(
                **FOUR_CLASS_TASK, classes=classes, ignore_empty=ignore_empty, **options
            )
            monai_options = {
                "include_background": include_background,
                "reduction": reduction,
                "num_classes": 4,
            }
            labels = logits.argmax(1, keepdim=True)
            expected[name] = compute_with_monai(
                labels, masks, ignore_empty=ignore_empty, **monai_options
            )
    metrics = cm.MetricCollection(members).to(device)
    for batch in zip(logits.split(4), masks.split(4), strict=True):
        metrics.update(*(tensor.to(device) for tensor in batch))
    assert_values_close(metrics.compute(), expected, rtol=1e-6)


@parametrize_ignore_empty
@pytest.mark.parametrize("spatial_shape", [(6, 5), (3, 6, 5)], ids=["2D", "3D"])
def test_accepts_outputs_of_monai_transforms(spatial_shape, ignore_empty):
    logits, masks = make_segmentation_batch(*spatial_shape)
    labels, options = logits.argmax(1, keepdim=True), {"ignore_empty": ignore_empty}
    one_hot_batch = [MetaTensor(one_hot(tensor, 4)) for tensor in (labels, masks)]
    expected = compute_with_monai(*one_hot_batch, **options)
    for batch in (
        one_hot_batch,
        map(decollate_batch, one_hot_batch),
        (labels.float(), masks.float()),
    ):
        assert_values_close(cm.DiceScore(**FOUR_CLASS_TASK, **options)(*batch), expected, rtol=1e-6)

    multilabel_dice = cm.DiceScore("multilabel", num_labels=4, from_logits=True, **options)
    assert_values_close(
        multilabel_dice(logits, one_hot_batch[1]),
        compute_with_monai(logits > 0, one_hot_batch[1], **options),
        rtol=1e-6,
    )
    # Use class 3 as the positive class of a binary task.
    binary_logits, binary_mask = logits[:, 3:], one_hot_batch[1][:, 3:]
    value = cm.DiceScore("binary", from_logits=True, **options)(binary_logits, binary_mask)
    assert_values_close(
        value, compute_with_monai(binary_logits > 0, binary_mask, **options), rtol=1e-6
    )


@pytest.mark.parametrize("average", ["macro", "micro", "weighted"])
def test_global_dice_equals_f1_score(average):
    options = FOUR_CLASS_TASK | {"average": average, "classes": [1, 3]}
    dice = cm.DiceScore(**options, multidim_average="global")
    assert_values_close(
        dice(*make_segmentation_batch(6, 5)), cm.F1Score(**options)(*make_segmentation_batch(6, 5))
    )


def test_per_sample_metrics_share_one_batch_level_execution_plan(monkeypatch):
    members = [
        cm.DiceScore(**FOUR_CLASS_TASK),
        cm.JaccardIndex(**FOUR_CLASS_TASK, multidim_average="samplewise"),
    ]
    metrics = cm.MetricCollection(members)
    execution_plans = []
    original_execute = BatchContext.execute
    monkeypatch.setattr(
        BatchContext,
        "execute",
        lambda context: execution_plans.append(context.execution_plan) or original_execute(context),
    )
    metrics.update(*make_segmentation_batch(6, 5))
    # One plan reads the whole batch. Those with a `per_sample_spec` compute the per-sample counts.
    assert sum(plan.per_sample_spec is None for plan in execution_plans) == 1


def test_flattened_pixels_warn_and_conflicting_settings_raise():
    metric = cm.DiceScore("binary")
    metric.update([1, 1, 0], [1, 0, 0])
    with pytest.warns(UserWarning, match="only one pixel"):
        metric.compute()
    with pytest.raises(TypeError, match="`ignore_empty` determines"):
        cm.DiceScore("binary", zero_division=1)
    with pytest.raises(ValueError, match="other settings"):
        metric.merge_state(cm.DiceScore("binary", ignore_empty=False))
