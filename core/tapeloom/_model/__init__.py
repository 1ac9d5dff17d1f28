"""A graph with its weights: prediction, streaming and summaries."""
