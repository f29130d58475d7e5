"""Partition the cases of each parametrized test into the quick, slow and exhaustive runs.

A slow case gets the marker `slow`, an exhaustive one also `exhaustive`, and a quick one neither.
These markers on a test set the partition:

- `quick_sample(n)`: about one case in n is quick, and at least one. The others are slow.
- `compiled_sample(cpu=(quick, slow), triton=(quick, slow))`: for cases that each compile a kernel.
  For each backend, `quick` cases are quick, `slow` more are slow, and the rest are exhaustive,
  which CI excludes. A backend that the marker does not name follows `quick_sample`.
- Without a marker, a test that is parametrized by `task` or `device`, or that runs Triton, follows
  `quick_sample(3)`, because its cases usually compile kernels. All cases of other tests are quick.
- A test that is marked `slow`, or that runs Triton and is not marked `smoke`, has no quick cases.
  The cases that would be quick are slow instead, and its other cases are exhaustive.

A case runs Triton if it has the marker `triton`. A test's Triton cases are sampled separately from
its other cases, whose backend is called "cpu". A hash of the parameters selects the sample, so that
tests with the same parameters select the same cases and share their compiled kernels.
"""

import zlib

import pytest

# The cases of a test with one of these parameters usually compile different kernels.
COMPILING_PARAMETERS = {"task", "device"}
# The n of the `quick_sample(n)` that applies by default to tests that compile kernels.
COMPILING_SAMPLE_INTERVAL = 3


def mark_slow_cases(items):
    """Add the markers `slow` and `exhaustive` to the collected items outside each sample."""
    cases_by_test = {}
    for item in items:
        if item.get_closest_marker("triton") and not item.get_closest_marker("smoke"):
            item.add_marker(pytest.mark.slow)
        if hasattr(item, "callspec"):
            backend = "triton" if item.get_closest_marker("triton") else "cpu"
            cases_by_test.setdefault((item.path, item.originalname, backend), []).append(item)
    for (*_, backend), cases in cases_by_test.items():
        cases.sort(key=lambda item: zlib.crc32(item.callspec.id.encode()))
        quick_count, slow_count = get_sample_sizes(cases, backend)
        if all(item.get_closest_marker("slow") for item in cases):
            quick_count, slow_count = 0, max(1, quick_count)
        for item in cases[quick_count:]:
            item.add_marker(pytest.mark.slow)
        for item in cases[quick_count + slow_count :]:
            item.add_marker(pytest.mark.exhaustive)


def get_sample_sizes(cases, backend):
    """Return how many of one test's `cases` on `backend` are quick, and at most how many are slow.

    Any remaining cases are exhaustive.
    """
    compiled_sample = cases[0].get_closest_marker("compiled_sample")
    if compiled_sample and backend in compiled_sample.kwargs:
        return compiled_sample.kwargs[backend]
    if quick_sample := cases[0].get_closest_marker("quick_sample"):
        sample_interval = quick_sample.args[0]
    elif backend == "triton" or COMPILING_PARAMETERS & cases[0].callspec.params.keys():
        sample_interval = COMPILING_SAMPLE_INTERVAL
    else:
        sample_interval = 1
    return max(1, round(len(cases) / sample_interval)), len(cases)
