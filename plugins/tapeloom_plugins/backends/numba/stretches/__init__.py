"""Stretches: neighbouring sites that are compiled as one formula, with batch and time left free.

A recurrence takes in the maths before and after it, as far as the loss, so that a vector of rows
stays in cache from its input to its result. In float64 every stretch is compiled so. `finding`
decides where one begins and ends, and `stretch` gathers its formula.
"""
