"""A small SIMD code generator for numba kernels, independent of any metric."""
