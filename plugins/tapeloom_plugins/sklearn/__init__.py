"""The sklearn plugin."""
