"""Count each row once across ranks: collectives, reduction, replicas, padding and `DTensor`.

`coordinator.RankCoordinator` is the entry point for `update` and `compute`.
"""
