"""The one driver that fits every family.

A family subclasses `Learner` and calls `maximise`, which takes each start up the likelihood by the steps in
`optimise`, sums statistics over `shards`, and returns a `Fit`.
"""

from undertow.learning.driver import MAX_ITER, TOL, Options, checked, maximise
from undertow.learning.fit import Fit
from undertow.learning.learner import Learner
from undertow.learning.shards import Executor, Local

__all__ = ["MAX_ITER", "TOL", "Executor", "Fit", "Learner", "Local", "Options", "checked", "maximise"]
