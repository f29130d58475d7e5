"""Exact ranking on CUDA devices, without sorting or copying the negatives.

A score's sort *key* decreases as the score increases. The keys of each class's positives are
gathered and sorted into *levels*. Every score is then located among its class's levels by binary
search, and counted in a histogram whose prefix sums are the cumulative counts.

A *chunk* is a `ScoreChunk` of consecutive stored rows. `chunk_sets` groups the chunks for one
launch, `counting` runs the `kernels`, `softmax` normalizes multiclass logits, and `verification`
checks each compiled kernel against the reference at its first use. `ChunkCounter` combines these
modules.
"""

from torch_clfmetrics.kernels.cuda.ranking.counter import ChunkCounter
from torch_clfmetrics.kernels.cuda.ranking.softmax import compute_softmax_terms
from torch_clfmetrics.kernels.cuda.ranking.verification import verify_softmax

__all__ = ["ChunkCounter", "compute_softmax_terms", "verify_softmax"]
