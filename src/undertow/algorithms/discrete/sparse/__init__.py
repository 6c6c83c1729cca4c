"""Inference in a chain whose transition matrix is mostly zeros, at a cost in proportion to the rest.

`moves` lays the matrix out for vectors, and `packed` holds probabilities that are too small for floats. The kernels
of `forward_backward` and `viterbi` take one block of rows, and `passes` takes them through all the data.
"""
