"""The static runtime's kernels: fused loops, dense and packed matmuls, and the driver that runs them."""
