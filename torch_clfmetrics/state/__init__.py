"""Between `update` and `compute`: plan a batch, accumulate it, and expose the sums to formulas."""
