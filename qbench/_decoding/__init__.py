"""Running a step's graph on many sequences: the cache, the loop and the sampler. Nothing here needs torch."""
