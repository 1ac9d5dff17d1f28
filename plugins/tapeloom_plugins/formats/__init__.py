"""The files that models and runs are read from and written to."""
