"""Perplexity and KL divergence of whole models."""
