"""Quantized matmul."""
