"""Models and tokenizers from GGUF files, and back into them."""
