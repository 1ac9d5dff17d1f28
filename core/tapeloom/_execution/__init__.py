"""Running a graph: its memory, its prepared calls, and the batches that feed it."""
