"""The hardware that a model runs on, and how processes share a run."""
