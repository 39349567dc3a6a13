"""The CUDA backend. Only `fused` and its kernels need Triton; the rest runs on any torch device."""
