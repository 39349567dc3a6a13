"""The formats and kernels behind qbench: arrays in, arrays out. Nothing here is public API."""
