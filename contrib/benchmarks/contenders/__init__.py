"""Each module's `prepare(row, weights, threads)` returns a function from a batch to its loss."""
