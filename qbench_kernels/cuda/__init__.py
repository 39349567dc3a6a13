"""The CUDA backend. Only `fused` and the kernels that it launches need Triton; the rest runs on any device."""
