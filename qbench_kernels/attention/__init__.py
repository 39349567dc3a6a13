"""Causal attention over a KV cache: a decode kernel for few queries, and a tiled prefill kernel for many."""
