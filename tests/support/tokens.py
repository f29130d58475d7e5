"""A tiny language model's batch, and metrics grouped by the logits that they need at once."""

import torch

import torch_clfmetrics as cm

SEQUENCE_COUNT, SEQUENCE_LENGTH, HIDDEN_SIZE, VOCABULARY_SIZE = 5, 9, 6, 11
IGNORE_INDEX = -100
TASK_SETTINGS = {
    "task": "multiclass",
    "num_classes": VOCABULARY_SIZE,
    "from_logits": True,
    "ignore_index": IGNORE_INDEX,
}


class TokenBatch:
    """Five sequences of nine tokens, in float64.

    Sequence 1 ends with padding, sequence 3 is all padding, and sequence 4 begins with padding.

    Args:
        seed: The random seed.
        class_count: The number of classes, which is the vocabulary size.

    Attributes:
        hidden: The input of the output layer, of shape (sequences, tokens, hidden size).
        weight: The output layer's weight matrix, of shape (classes, hidden size).
        bias: The output layer's bias.
        target: The label of each token, or `IGNORE_INDEX` for padding.
        sample_weights: The sample weight of each token: 0, 0.5, 1 or 1.5.
        groups: The group index of each sequence.
        documents: The cluster id of each sequence.
    """

    def __init__(self, seed, class_count=VOCABULARY_SIZE):
        generator = torch.Generator().manual_seed(seed)
        target_shape = (SEQUENCE_COUNT, SEQUENCE_LENGTH)
        shapes = ((*target_shape, HIDDEN_SIZE), (class_count, HIDDEN_SIZE), (class_count,))
        self.hidden, self.weight, self.bias = (
            torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes
        )
        # The noise makes some targets differ from the predicted labels.
        noise = torch.randn(*target_shape, class_count, generator=generator)
        self.target = (self.logits + noise).argmax(2)
        self.target[1, 4:] = self.target[3] = self.target[4, :2] = IGNORE_INDEX
        self.sample_weights = torch.randint(4, target_shape, generator=generator) / 2
        self.groups, self.documents = torch.tensor([0, 1, 0, 1, 1]), torch.tensor([7, 7, 3, 9, 3])

    @property
    def logits(self):
        return self.hidden @ self.weight.T + self.bias


def build_per_token_metrics(**options):
    """Build metrics that can process each token separately."""
    task = TASK_SETTINGS | options
    return {
        "perplexity": cm.Perplexity(**task),
        "brier": cm.BrierScore(**task),
        "skill_score": cm.CrossEntropySkillScore(**task),
        "calibration": cm.CalibrationError(**task),
        "hinge": cm.HingeLoss(**task),
        "top_2_accuracy": cm.Accuracy(**task, top_k=2),
        "tie_averaged_accuracy": cm.Accuracy(**task, top_k=2, ties="average", average=None),
        "f1": cm.F1Score(**task | {"from_logits": False}),
        "matrix": cm.ConfusionMatrix(**task),
        "groups": cm.ByGroup(cm.CrossEntropy(**task), num_groups=2),
    }


def build_per_sequence_metrics(**options):
    """Build metrics that need all tokens of a sequence together."""
    task = TASK_SETTINGS | options
    return {
        "exact_match": cm.ExactMatch(**task, top_k=2),
        "samplewise_accuracy": cm.Accuracy(**task, multidim_average="samplewise"),
        "mean_f1": cm.F1Score(**task, multidim_average="mean"),
        "mean_brier_skill": cm.BrierSkillScore(**task, multidim_average="mean"),
        # Each group id is an independent unit of an interval, so this metric needs no clusters.
        "perplexity_by_group_id": cm.ByGroup(
            cm.Perplexity(
                **TASK_SETTINGS | options | {"clustered": False}, multidim_average="mean"
            ),
            reduce="mean",
        ),
    }


def build_full_score_metrics(**options):
    """Build metrics that need all class scores of a token, and not only reductions such as max."""
    task = TASK_SETTINGS | options
    return {
        "auroc": cm.AUROC(**task, thresholds=16),
        "ranked_probability": cm.RankedProbabilityScore(**task),
    }
