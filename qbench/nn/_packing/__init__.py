"""Choosing a format for each weight of a module, and packing the weights."""
