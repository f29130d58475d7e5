"""Statistics: what to accumulate between resets, and the form in which formulas read it."""
