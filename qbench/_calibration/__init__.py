"""Rounding a model's matrices for the least error on sample inputs."""
