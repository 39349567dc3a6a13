"""The CPU backend: kernels generated for this machine through llvmlite."""
