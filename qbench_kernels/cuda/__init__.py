"""The CUDA backend. Only `unit` and `kernels` need Triton; the rest runs on any torch device."""
