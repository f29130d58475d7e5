"""Benchmarks of speed and memory against other metric libraries, as ratios measured in one run.

Terms:
    Section: A module that is named on the command line, and produces one table.
    Case: One named measurement of a section.
    Peer: An implementation to compare with, usually another library's.
    Workload: The description of a case's input, such as its task, shape and dtype.
    Trial: One implementation of a case's timed work.
    Target: A case's performance requirement. In a batch, `target` holds the true labels.
    Suite: A collection of six metrics: accuracy, macro precision, macro recall, macro F1,
        cross-entropy and Brier score.
    Read time: The time to read the input once, which is a lower bound on the time of any metric.
"""
