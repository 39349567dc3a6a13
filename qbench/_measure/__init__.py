"""Clocks, the comparison of results, and the machine: what the tuner and the workbench both measure with."""
