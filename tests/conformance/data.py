"""Random data sets, with the input tensors for metrics and the arrays for oracles."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from hypothesis import strategies as st
from scipy.special import expit, softmax

TASKS = ("binary", "multiclass", "multilabel")
NUM_GROUPS = 3


@dataclass(frozen=True)
class Data:
    """A data set. `width` is the number of classes or labels, and 1 for the binary task."""

    task: str
    width: int
    from_logits: bool
    ignore_index: int | None
    preds: np.ndarray
    """The scores, of shape (rows,) for the binary task, and otherwise (rows, `width`)."""
    second_preds: np.ndarray
    """The `preds` of a second model."""
    target: np.ndarray
    """The labels, of shape (rows, `width`) for the multilabel task, and otherwise (rows,)."""
    weights: np.ndarray | None
    """The sample weights, one per row or one per element of `target`."""
    groups: np.ndarray
    """Each row's group index for `ByGroup`, below `NUM_GROUPS`."""
    device: str = "cpu"
    """The device of its tensors, and of the metrics that are built for it."""

    def __repr__(self):
        weights = None if self.weights is None else f"{self.weights.dtype}{self.weights.shape}"
        return f"Data({self.settings}, {self.preds.dtype}{self.preds.shape}, weights={weights})"

    def __len__(self):
        return len(self.target)

    def __getitem__(self, rows):
        names = ("preds", "second_preds", "target", "weights", "groups")
        arrays = {name: getattr(self, name) for name in names}
        return replace(
            self, **{name: array[rows] for name, array in arrays.items() if array is not None}
        )

    @property
    def settings(self):
        """The constructor arguments that describe the data."""
        width_arguments = {
            "multiclass": {"num_classes": self.width},
            "multilabel": {"num_labels": self.width},
        }
        common_arguments = {"from_logits": self.from_logits, "ignore_index": self.ignore_index}
        return {"task": self.task, **width_arguments.get(self.task, {}), **common_arguments}

    def to(self, device):
        """Return a copy whose tensors and metrics are created on `device`."""
        return replace(self, device=device)

    def get_tensor(self, name):
        """Return a copy of the array attribute `name` as a tensor on `self.device`, or None."""
        array = getattr(self, name)
        return None if array is None else torch.from_numpy(array.copy()).to(self.device)

    @cached_property
    def entry_weights(self):
        """One float64 weight per target, 0 where it is ignored."""
        weights = np.ones(len(self)) if self.weights is None else self.weights.astype(float)
        weights = weights.reshape(weights.shape + (1,) * (self.target.ndim - weights.ndim))
        return weights * (self.target != self.ignore_index)

    @cached_property
    def probabilities(self):
        """`preds` as float64 probabilities."""
        scores = self.preds.astype(float)
        if not self.from_logits:
            return scores
        return softmax(scores, axis=1) if self.task == "multiclass" else expit(scores)

    def select_valid_rows(self):
        """Return the rows with a positive weight. For binary and multiclass data."""
        return replace(self, weights=self.entry_weights)[self.entry_weights > 0]

    def select_one_vs_rest(self, index):
        """Return the valid rows of class or label `index` as a binary data set.

        For multiclass data, `second_preds` is not converted.
        """
        if self.task == "binary":
            return self.select_valid_rows()
        if self.task == "multilabel":
            columns = {
                name: getattr(self, name)[:, index] for name in ("preds", "second_preds", "target")
            }
            weights = self.entry_weights[:, index]
            return replace(
                self, task="binary", width=1, weights=weights, **columns
            ).select_valid_rows()
        valid_data = self.select_valid_rows()
        target, preds = (valid_data.target == index).astype(int), valid_data.probabilities[:, index]
        binary_settings = {"from_logits": False, "ignore_index": None}
        return replace(
            valid_data, task="binary", width=1, preds=preds, target=target, **binary_settings
        )


def make_data(
    task,
    seed=0,
    row_count=60,
    width=4,
    from_logits=False,
    ignore_index=None,
    weight_type=None,
    *,
    dtype=np.float64,
    has_ties=False,
    has_absent_class=False,
):
    """Generate `row_count` targets and the scores of two moderately accurate models.

    Args:
        width: The number of classes or labels.
        ignore_index: If not None, it replaces about 20% of the targets.
        weight_type: None; "mask", "integer" or "fractional", for one weight per row; or
            "per_target", for one weight per element of the target.
        dtype: The dtype of the scores.
        has_ties: Whether each row copies the scores of a random row. Many scores are then tied, and
            the models are at chance level.
        has_absent_class: Whether the last class never occurs in the target. It applies only to
            multiclass data with more than 2 classes.
    """
    rng = np.random.default_rng(seed)
    width = 1 if task == "binary" else width
    if task == "multiclass":
        target = rng.integers(max(2, width - has_absent_class), size=row_count)
        signal = np.eye(width)[target]
    else:
        target = (
            rng.random((row_count, width) if task == "multilabel" else row_count) < 0.4
        ).astype(int)
        signal = target - 0.5

    def generate_preds():
        """Return noisy scores that favor the target, which `signal` encodes."""
        logits = rng.normal(size=signal.shape) * 1.5 + 2 * signal
        if has_ties:
            # Duplicate whole rows, because equal logits in otherwise different rows would not give
            # equal probabilities after a softmax.
            logits = logits[rng.integers(max(1, row_count // 4), size=row_count)]
            logits = logits if task == "multiclass" else logits.round()
        if not from_logits:
            logits = softmax(logits, axis=1) if task == "multiclass" else expit(logits)
        return logits.astype(dtype)

    preds, second_preds = generate_preds(), generate_preds()
    if ignore_index is not None:
        target = np.where(rng.random(target.shape) < 0.2, ignore_index, target)
    sample_weight = {
        None: None,
        "mask": rng.random(row_count) < 0.8,
        "integer": rng.integers(4, size=row_count),
        "fractional": rng.random(row_count) * 3,
        "per_target": rng.random(target.shape) * (rng.random(target.shape) < 0.9),
    }[weight_type]
    groups = rng.integers(NUM_GROUPS, size=row_count)
    return Data(
        task, width, from_logits, ignore_index, preds, second_preds, target, sample_weight, groups
    )


def make_data_strategy(task, **data_strategies):
    """A strategy for `make_data`. Each keyword replaces the strategy of one argument."""
    strategies = {
        "seed": st.integers(0, 2**32),
        "row_count": st.integers(40, 150),
        "width": st.sampled_from([3, 2, 5, 37] if task == "multiclass" else [3, 1, 18]),
        "from_logits": st.booleans(),
        "ignore_index": st.sampled_from([None, -100, 0] if task == "multiclass" else [None, -1]),
        "weight_type": st.sampled_from([None, "fractional", "per_target"]),
        "dtype": st.sampled_from([np.float32, np.float64]),
        "has_ties": st.booleans(),
        "has_absent_class": st.booleans(),
    }
    return st.builds(make_data, st.just(task), **strategies | data_strategies)
