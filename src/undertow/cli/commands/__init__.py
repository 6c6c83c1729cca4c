"""The commands. A function's docstring is its help."""
