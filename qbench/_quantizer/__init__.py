"""Whole models into GGUF files: their sources, and importance."""
