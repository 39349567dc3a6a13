"""Tokenizers as llama.cpp runs them: from a file's metadata to the `tokenizers` library, and back."""

from qbench._families.tokens.special import special_ids

__all__ = ["special_ids"]
