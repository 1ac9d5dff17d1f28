"""Models as plain data and arrays, and the upgrade of older ones."""
