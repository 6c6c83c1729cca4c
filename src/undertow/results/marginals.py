"""The distribution of one variable on every row."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np

from undertow.arrays import Floats
from undertow.data.names import listing
from undertow.errors import UndertowError


class Discrete:
    """`probs` is (rows, states). A joint posterior has an axis and a tuple of labels for each of `nodes`."""

    __slots__ = ("labels", "nodes", "probs")

    def __init__(self, probs: Floats, labels: tuple[Any, ...], nodes: tuple[str, ...] | None = None) -> None:
        self.probs = probs
        self.labels = labels
        self.nodes = nodes

    def take(self, rows: Any) -> "Discrete":
        """The same variable on some rows."""
        return Discrete(self.probs[rows], self.labels, self.nodes)

    def columns(self, name: str) -> dict[str, Floats]:
        """A column for each state, named like "rain=yes"."""
        axes = zip(self.nodes, self.labels, strict=True) if self.nodes else [(name, self.labels)]
        states = list(product(*([f"{node}={label}" for label in labels] for node, labels in axes)))
        return dict(zip(map(",".join, states), self.probs.reshape(-1, len(states)).T, strict=True))

    def __repr__(self) -> str:
        over = f"nodes {listing(self.nodes)}" if self.nodes else f"labels {listing(self.labels)}"
        return f"Discrete(probs of shape {self.probs.shape}; {over})"


class Continuous:
    """`mean` and `sd` are (rows, dims); `cov` is (rows, dims, dims), or a function that returns it."""

    __slots__ = ("_cov", "_sd", "mean", "names")

    def __init__(
        self,
        mean: Floats,
        cov: Floats | Callable[[], Floats] | None = None,
        *,
        sd: Floats | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        self.mean = mean
        self.names = names
        self._cov = cov
        self._sd = sd

    @property
    def cov(self) -> Floats:
        """The covariance on each row; diagonal if only `sd` was given."""
        if callable(self._cov):
            self._cov = self._cov()
        elif self._cov is None:
            assert self._sd is not None
            self._cov = np.where(np.eye(self._sd.shape[1], dtype=bool), self._sd[:, :, None] ** 2, 0.0)
        return self._cov

    @property
    def sd(self) -> Floats:
        """The standard deviation of each dimension on each row."""
        if self._sd is None:
            self._sd = np.sqrt(np.maximum(self.cov.diagonal(axis1=1, axis2=2), 0))
        return self._sd

    def interval(self, level: float = 0.95) -> tuple[Floats, Floats]:
        """The lower and upper ends of the central interval of a Gaussian with this mean and sd."""
        from statistics import NormalDist

        if not isinstance(level, float | np.floating) or not 0 < level < 1:
            raise UndertowError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")
        half = -NormalDist().inv_cdf((1 - float(level)) / 2) * self.sd
        return self.mean - half, self.mean + half

    def take(self, rows: Any) -> "Continuous":
        """The same variable on some rows."""
        sd = None if self._sd is None else self._sd[rows]
        return Continuous(self.mean[rows], lambda: self.cov[rows], sd=sd, names=self.names)

    def columns(self, name: str) -> dict[str, Floats]:
        """The mean and sd of each dimension, named like "level" and "level_sd"."""
        columns: dict[str, Floats] = {}
        for at, heading in enumerate(self.names or headings(name, self.mean.shape[1])):
            columns |= {heading: self.mean[:, at], f"{heading}_sd": self.sd[:, at]}
        return columns

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        cov = self.cov if callable(self._cov) else self._cov  # functions do not pickle
        return None, {"mean": self.mean, "names": self.names, "_cov": cov, "_sd": self._sd}

    def __repr__(self) -> str:
        names = f"; names {listing(self.names)}" if self.names else ""
        return f"Continuous(mean and sd of shape {self.mean.shape}{names})"


def headings(name: str, dims: int) -> list[str]:
    """Column names for the unnamed dimensions of a variable."""
    return [name] if dims == 1 else [f"{name}_{at}" for at in range(dims)]
