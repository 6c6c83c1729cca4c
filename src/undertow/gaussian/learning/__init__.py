"""Fitting: which numbers are `free`, the `statistics` of a pass, the `learner` for the driver, and a first `guess`."""
