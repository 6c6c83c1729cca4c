"""The fits of some series of a panel, as `fit_each` keeps them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

from undertow.arrays import Floats, Ints
from undertow.core.columns import INPUT
from undertow.data import Data, Sequences
from undertow.errors import UndertowError
from undertow.learning import Fit
from undertow.learning.stop_reason import StopReason
from undertow.results import Posterior


class Batch(ABC):
    """A family that can fit many series at once returns one of these from `Model._fit_batch`."""

    positions: Ints  # of its series, among those that it was given
    stop_reasons: Sequence[StopReason]
    log_likelihoods: Floats
    takes_inputs: bool

    @abstractmethod
    def fit(self, at: int) -> Fit:
        """That of one of its series."""

    @abstractmethod
    def parameters(self) -> Mapping[str, Floats]:
        """As in `Fit.parameters`, with an entry for each series."""

    @abstractmethod
    def smooth(self) -> Posterior:
        """Each series under its own model."""

    @abstractmethod
    def forecast(self, steps: int, inputs: Data | None) -> Posterior:
        """Each series under its own model. Any `inputs` are one set that all share, or one for each."""


class Single(Batch):
    """One fit, with the data that it was given. A user's function may have made those from the series."""

    def __init__(self, fit: Fit) -> None:
        self._fit, self.positions = fit, np.zeros(1, np.int64)
        self.stop_reasons, self.log_likelihoods = [fit.stop_reason], np.array([fit.log_likelihood])
        self.takes_inputs = any(role.name == INPUT for role in fit.model._roles(fit.data))

    def fit(self, at: int) -> Fit:
        return self._fit

    def parameters(self) -> Mapping[str, Floats]:
        return {name: np.array([value]) for name, value in self._fit.parameters.items()}

    def _data(self) -> Sequences:
        if (data := self._fit.data) is None or data.index.count != 1:
            raise UndertowError("This needs fits that each hold one sequence, so do not split it or detach the fit.")
        return data

    def smooth(self) -> Posterior:
        posterior: Posterior = self._fit.model.smooth(self._data(), **self._fit.reading)
        return posterior

    def forecast(self, steps: int, inputs: Data | None) -> Posterior:
        posterior: Posterior = self._fit.model.forecast(self._data(), steps, inputs=inputs, **self._fit.reading)
        return posterior
