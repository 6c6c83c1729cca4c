"""Pictures, reached through `.plot()` on results, models and fits. They need the `plot` extra.

Each draws on the matplotlib axes that it is given, or on a new figure, and returns the (first) axes.
"""

from undertow import checks

checks.extra("matplotlib", "plot")  # says how to install it, before a module here fails to import it
