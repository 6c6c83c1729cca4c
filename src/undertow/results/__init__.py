"""What the verbs return: arrays, with the `Index` that says which row is which."""

from undertow.results.best_paths import BestPaths
from undertow.results.marginals import Continuous, Discrete, Mixed
from undertow.results.paths import Path, Sample
from undertow.results.posterior import Posterior

__all__ = ["BestPaths", "Continuous", "Discrete", "Mixed", "Path", "Posterior", "Sample"]
