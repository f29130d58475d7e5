"""Exclude directories from pytest's doctest collection."""

from importlib.util import find_spec

# Doctest collection imports every module, and these directories require optional packages.
DIRECTORY_BY_OPTIONAL_PACKAGE = {
    "triton": "torch_clfmetrics/kernels/cuda",
    "matplotlib": "torch_clfmetrics/plots",
}
collect_ignore = [
    directory
    for package, directory in DIRECTORY_BY_OPTIONAL_PACKAGE.items()
    if find_spec(package) is None
]
# This subpackage has no doctests, and takes seconds to import.
collect_ignore.append("torch_clfmetrics/huggingface")
