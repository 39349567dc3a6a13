"""What transformers needs in order to load, count, resize and save a packed model."""
