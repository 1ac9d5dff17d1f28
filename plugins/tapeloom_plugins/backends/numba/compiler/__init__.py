"""The compiler of traced formulas whose rows are independent.

A row is one sample, or one time step of one sample. The formula becomes a program for a single
row, of vector loops with matrix products between them. A kernel runs that over all the rows.

| Modules, in reading order | Job |
|---|---|
| `lines` | the terms of such a program: lines, stores and products |
| `lowering` | from a formula on whole arrays to one on the lines of a row |
| `saving` | what the forward pass keeps for the backward pass |
| `planning` | both passes, and the place of everything in memory |
| `scheduling` | the fewest loops that do a pass |
| `machine_code` | those loops as vector instructions |
| `binding` | a plan on the arrays of one call |
"""
