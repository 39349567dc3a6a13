"""Numba kernels for the operators that the workbench measures beside matmul."""
