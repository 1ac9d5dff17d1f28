"""One training step, the state of a run, and the loop around them."""
