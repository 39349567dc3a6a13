"""Vectors and scores for texts: tokenizing, packing into steps, and pooling. No torch."""
