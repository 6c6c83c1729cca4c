"""A chain in continuous time: its `law`, the `engine` that reads visits, and the `learner` and first guess of a fit."""
