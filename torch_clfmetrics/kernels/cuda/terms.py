"""The named per-row values that the kernel computes. A reduction selects its inputs by name.

A *term* is a value that one row or target adds to an accumulator, and a *reduction* is one sum of
terms, which an `accumulators.Reduction` describes.
"""

from collections import namedtuple

from torch_clfmetrics.kernels.spec import ValidationCounter

# The validation counters that only the host writes.
_HOST_COUNTERS = (
    ValidationCounter.CLUSTERED,
    ValidationCounter.WITHOUT_CHECKSUM,
    ValidationCounter.ASSIGNED_CLUSTER_IDS,
)
_COUNTER_NAMES = [
    counter.name.lower() for counter in ValidationCounter if counter not in _HOST_COUNTERS
]

# What each target adds to each validation counter: a hash for `checksum`, and otherwise a boolean.
ValidationFlags = namedtuple("ValidationFlags", _COUNTER_NAMES)  # type: ignore[misc]
# `confusion_index` is the flat index of (label, predicted) in a confusion matrix.
Outcome = namedtuple("Outcome", "label predicted is_misclassified confusion_index")
# Under random tie-breaking, a row is correct with some probability.
TiedOutcome = namedtuple(
    "TiedOutcome", "label predicted correct_probability misclassification_probability"
)
# For exact matches: whether a target, or any label of a multilabel row, is misclassified.
Match = namedtuple("Match", "is_misclassified")
Losses = namedtuple("Losses", "log_loss squared_error")
ClassLosses = namedtuple("ClassLosses", "label log_loss squared_error")
# A hinge loss, ranked probability score, KL divergence or coverage error.
Loss = namedtuple("Loss", "loss")
# The targets from which class priors are summed. `target_value` is a one-hot or soft target.
Prior = namedtuple("Prior", "label target_value")
# `bin` is the number of thresholds at or below the prediction, and `count_index` is the flat index
# of the element that counts that bin's positives or negatives. `error` is probability minus target.
Binned = namedtuple("Binned", "bin count_index probability error")

# The remaining tuples are intermediate values, from which the terms above are computed.
# The masks for the counters `INVALID_PREDICTION`, `NOT_PROBABILITY` and `OUT_OF_RANGE`.
ScoreFlags = namedtuple("ScoreFlags", "invalid not_probability outside_unit_interval")
# A probabilistic prediction of one binary event. `key` is the score or the log-odds that is
# compared with thresholds, and `error` is probability minus target.
BinaryPrediction = namedtuple("BinaryPrediction", "key is_positive probability error")
# `value` is a binary or multilabel target as a float, the sum of a one-hot or soft multiclass
# target, or the maximum of another model's scores.
Targets = namedtuple("Targets", "label value is_ignored is_valid is_soft")
