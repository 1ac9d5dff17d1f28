"""Building blocks: matrix products, traced element-wise formulas, and threads.

Compiled code sees memory as plain integers. An address counts float32 elements, not bytes, so
`a + i` is element i of `a`, and 0 means "none". Whoever takes an address keeps the array alive.
"""
