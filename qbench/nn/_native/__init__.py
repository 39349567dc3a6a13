"""A transformers model's `forward` and `generate`, on the native step."""
