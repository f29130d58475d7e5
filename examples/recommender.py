"""Evaluate a click model: AUROC for each of 100,000 users, normalized entropy and calibration.

The users, items and clicks are simulated. An impression is one display of an item to a user.

python examples/recommender.py
"""

import math

import torch
from torch import nn

import torch_clfmetrics as cm

USER_COUNT, ITEM_COUNT, EMBEDDING_SIZE, IMPRESSIONS_PER_USER = 100_000, 5_000, 8, 10
# The fraction of the impressions without a click that are used for training.
NEGATIVE_SAMPLING_RATE = 0.25


def simulate_impressions():
    """Yield (features, clicks, user ids) for a training day and a test day, in random order.

    The click logit is the sum of a user bias, an item bias and the dot product of their embeddings.
    The features are those three terms with added noise.
    """
    torch.manual_seed(0)
    user_ids = torch.randint(2**62, (USER_COUNT,))  # Like hashed account ids.
    user_bias, user_embeddings = torch.randn(USER_COUNT), torch.randn(USER_COUNT, EMBEDDING_SIZE)
    item_bias = torch.randn(ITEM_COUNT) / 2
    item_embeddings = torch.randn(ITEM_COUNT, EMBEDDING_SIZE) / 4
    for _ in range(2):
        user_indices = torch.randperm(USER_COUNT * IMPRESSIONS_PER_USER) % USER_COUNT
        item_indices = torch.randint(ITEM_COUNT, user_indices.shape)
        affinity = (user_embeddings[user_indices] * item_embeddings[item_indices]).sum(1)
        logit_terms = torch.stack([user_bias[user_indices], item_bias[item_indices], affinity], 1)
        # The offset of -2.5 makes clicks rare.
        clicks = torch.bernoulli(torch.sigmoid(logit_terms.sum(1) - 2.5))
        yield logit_terms + torch.randn_like(logit_terms) / 2, clicks, user_ids[user_indices]


def train_model(features, clicks):
    """Fit a logistic regression on all clicks and a downsampled fraction of the negatives."""
    sampled_indices = (
        (clicks == 1) | (torch.rand_like(clicks) < NEGATIVE_SAMPLING_RATE)
    ).nonzero()[:, 0]
    model = nn.Sequential(nn.Linear(features.shape[1], 1), nn.Flatten(0))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for indices in sampled_indices.split(4096):
        optimizer.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(
            model(features[indices]), clicks[indices]
        )
        loss.backward()
        optimizer.step()
    return model.requires_grad_(False)


def main():
    (training_features, training_clicks, _), (features, clicks, user_ids) = simulate_impressions()
    model = train_model(training_features, training_clicks)

    task_arguments = {"task": "binary", "from_logits": True}
    metrics = cm.MetricCollection(
        {
            # Global AUROC also rewards ranking users by their click rate.
            "auroc": cm.AUROC(**task_arguments),
            "auroc_per_user": cm.ByGroup(cm.AUROC(**task_arguments), reduce="mean"),
            "normalized_entropy": cm.NormalizedEntropy(**task_arguments),
            "calibration_ratio": cm.CalibrationRatio(**task_arguments),
        }
    )
    # Downsampling the negatives divides the odds of a click by `NEGATIVE_SAMPLING_RATE`. Adding
    # the logarithm of that rate to the logits restores the odds.
    logit_offsets = {
        "As trained": 0,
        "Corrected for negative downsampling": math.log(NEGATIVE_SAMPLING_RATE),
    }
    for title, logit_offset in logit_offsets.items():
        metrics.reset()
        for indices in torch.arange(len(clicks)).split(8192):
            metrics.update(
                model(features[indices]) + logit_offset, clicks[indices], groups=user_ids[indices]
            )
        print(title)
        for key, value in cm.as_numbers(metrics).items():
            print(f"  {key:<20}{value:.4f}")
    low, high = metrics["auroc_per_user"].interval()
    print(f"95% interval of the AUROC per user: {low:.4f} to {high:.4f}")


if __name__ == "__main__":
    main()
