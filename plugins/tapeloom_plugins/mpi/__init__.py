"""The mpi plugin."""
