"""`run_step`: group the inputs, look up the cache, dispatch the misses and collect the results."""
