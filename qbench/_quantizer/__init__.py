"""Whole models into GGUF files: their sources, the mixes of types, and importance."""
