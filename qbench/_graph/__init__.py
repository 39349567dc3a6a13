"""The typed graph, its passes, and its lowering to CPU tasks. Nothing here needs torch."""
