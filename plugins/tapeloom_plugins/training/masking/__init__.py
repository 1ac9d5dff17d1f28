"""Keeping what a mask, a weight of 0 or `lengths` leaves out away from the rest of a batch.

`flags` has the arrays that say where a value counts, `following` carries them through a graph, and
`rewriting` hands them to the inputs and the batch norms. `padding` lets ragged rows run padded.
"""
