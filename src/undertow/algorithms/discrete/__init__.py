"""Exact and approximate inference over discrete hidden states.

`arrays` is the way in for plain arrays, and `kernels` has the recursions: forward-backward, Viterbi and the E-step.
A model's call goes through `observations` and `factors` (what is hidden), `planning` (in what order to multiply),
`lanes` (how to share out the rows), `call` (one compiled sweep), all driven by `run` or by `e_step`.
"""
