"""The tables plugin."""
