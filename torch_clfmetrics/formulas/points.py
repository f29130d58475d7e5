"""The result types that hold thresholds: operating points and the points of curves.

A result whose thresholds are logits has a `Logit...` subclass as its type. That type is preserved
by any code that rebuilds a named tuple from its fields, such as pickling or a move to another
device.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor

from torch_clfmetrics import arrays as xp
from torch_clfmetrics.arrays import Array
from torch_clfmetrics.base.results import map_tensors

CurveValues = Tensor | list[Tensor]
"""One curve's values, or those of one curve per class."""


class OperatingPoint(NamedTuple):
    """A metric's value, and the threshold that produces it.

    `threshold` is in the units of `preds`, so a metric such as `Recall` takes it as
    `score_threshold`.
    """

    value: Tensor
    threshold: Tensor

    @property
    def probability(self) -> Any:
        """`threshold` as a probability, which a metric like `Recall` takes as `threshold`."""
        return _convert_to_probabilities(self, self.threshold)


class ROCPoints(NamedTuple):
    """A ROC curve: the false and true positive rates at each threshold."""

    fpr: CurveValues
    tpr: CurveValues
    thresholds: CurveValues

    @property
    def probabilities(self) -> Any:
        """`thresholds` as probabilities."""
        return _convert_to_probabilities(self, self.thresholds)


class PrecisionRecallPoints(NamedTuple):
    """A precision-recall curve. Its last point, with precision 1 and recall 0, has no threshold."""

    precision: CurveValues
    recall: CurveValues
    thresholds: CurveValues

    @property
    def probabilities(self) -> Any:
        """`thresholds` as probabilities."""
        return _convert_to_probabilities(self, self.thresholds)


class DETPoints(NamedTuple):
    """A detection error tradeoff curve: the false positive and false negative rates."""

    fpr: CurveValues
    fnr: CurveValues
    thresholds: CurveValues

    @property
    def probabilities(self) -> Any:
        """`thresholds` as probabilities."""
        return _convert_to_probabilities(self, self.thresholds)


class GainPoints(NamedTuple):
    """A cumulative gain curve.

    At each threshold, `share` is the fraction of rows that are predicted positive, `gain` is their
    recall, and `lift` is gain / share.
    """

    share: CurveValues
    gain: CurveValues
    lift: CurveValues
    thresholds: CurveValues

    @property
    def probabilities(self) -> Any:
        """`thresholds` as probabilities."""
        return _convert_to_probabilities(self, self.thresholds)


class NetBenefitPoints(NamedTuple):
    """A decision curve.

    At each threshold `probability`, `net_benefit` is the model's net benefit, and `treat_all` is
    the net benefit of predicting every row as positive.
    """

    probability: CurveValues
    net_benefit: CurveValues
    treat_all: CurveValues
    thresholds: CurveValues

    @property
    def probabilities(self) -> Any:
        """`thresholds` as probabilities."""
        return _convert_to_probabilities(self, self.thresholds)


class RiskCoveragePoints(NamedTuple):
    """A risk-coverage curve.

    `coverage` is the fraction of rows whose confidence reaches each threshold, and `risk` is the
    error rate of those rows.
    """

    coverage: Tensor
    risk: Tensor
    thresholds: Tensor

    @property
    def probabilities(self) -> Any:
        """`thresholds` as probabilities of the predicted class."""
        return _convert_to_probabilities(self, self.thresholds)


class LogitOperatingPoint(OperatingPoint):
    """An `OperatingPoint` whose threshold is a logit."""


class LogitROCPoints(ROCPoints):
    """`ROCPoints` whose thresholds are logits."""


class LogitPrecisionRecallPoints(PrecisionRecallPoints):
    """`PrecisionRecallPoints` whose thresholds are logits."""


class LogitDETPoints(DETPoints):
    """`DETPoints` whose thresholds are logits."""


class LogitGainPoints(GainPoints):
    """`GainPoints` whose thresholds are logits."""


class LogitNetBenefitPoints(NetBenefitPoints):
    """`NetBenefitPoints` whose thresholds are logits."""


class LogitRiskCoveragePoints(RiskCoveragePoints):
    """`RiskCoveragePoints` whose thresholds are logits."""


_LOGIT_TYPES: dict[type, type] = {
    OperatingPoint: LogitOperatingPoint,
    ROCPoints: LogitROCPoints,
    PrecisionRecallPoints: LogitPrecisionRecallPoints,
    DETPoints: LogitDETPoints,
    GainPoints: LogitGainPoints,
    NetBenefitPoints: LogitNetBenefitPoints,
    RiskCoveragePoints: LogitRiskCoveragePoints,
}
_BASE_TYPES = {logit_type: base_type for base_type, logit_type in _LOGIT_TYPES.items()}


def mark_as_logits(result: Any) -> Any:
    """Return `result` as the type whose thresholds are logits. Other types are unchanged."""
    return _LOGIT_TYPES[type(result)](*result) if type(result) in _LOGIT_TYPES else result


def get_base_type(result: Any) -> type:
    """Return the type of `result`, or its base class if it is a `Logit...` subclass."""
    return _BASE_TYPES.get(type(result), type(result))


def expand_fields(result: Any) -> Any:
    """Return the fields to log and plot: `result`, plus `probability` for an `OperatingPoint`."""
    return (*result, result.probability) if isinstance(result, OperatingPoint) else result


def _convert_to_probabilities(result: Any, thresholds: Any) -> Any:
    """Convert `thresholds` to probabilities. The type of `result` tells whether they are logits."""
    are_logits = type(result) in _BASE_TYPES
    return map_tensors(_apply_sigmoid if are_logits else _mask_non_probabilities, thresholds)


@xp.ignore_floating_point_errors
def _apply_sigmoid(logits: Array) -> Array:
    return 1 / (1 + xp.exp(-logits))


def _mask_non_probabilities(scores: Array) -> Array:
    """Return NaN for a score outside [0, 1], except for inf, which predicts no row as positive."""
    is_probability = ((scores >= 0) & (scores <= 1)) | (scores == math.inf)
    return xp.where(is_probability, scores, math.nan)
