"""Confidence intervals: the methods, and the policy that selects one or raises."""
