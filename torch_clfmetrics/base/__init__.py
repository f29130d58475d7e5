"""Foundations of the other packages: tasks, argument validation, result types and messages."""
