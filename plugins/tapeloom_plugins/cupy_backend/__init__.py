"""The cupy_backend plugin."""
