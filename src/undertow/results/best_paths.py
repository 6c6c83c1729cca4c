"""The answer of `decode` with `best=`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self, overload

import numpy as np

from undertow.arrays import Floats
from undertow.data import Index
from undertow.data.columns import Array
from undertow.data.index import unused_name
from undertow.results.paths import Path
from undertow.results.report import Report, Table

if TYPE_CHECKING:
    from narwhals.typing import IntoDataFrame

_PATHS, _LETTERS = 10, 70  # that are printed


class BestPaths(Sequence[Path]):
    """The most probable paths, best first, as `decode(data, best=n)` returns them.

    `paths[r]` is a `Path` that holds each sequence's path of rank r + 1. A sequence with fewer possible paths has
    None for its states there, and tables leave it out. There are fewer than n entries if no sequence has n.

    Attributes
    ----------
    probabilities : array of shape (sequences, paths)
        That of each path, given the data.
    log_probabilities : array of shape (sequences, paths)
        The natural log of the probability of each path and the data together.

    Examples
    --------
    >>> hmm = ut.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], ut.Gaussian([0, 2], 1), labels=["low", "high"])
    >>> paths = hmm.decode([0.2, 1.9, 2.1], best=2)
    >>> paths[1].states.tolist(), paths.probabilities.round(2)
    (['low', 'high', 'high'], array([[0.57, 0.31]]))
    """

    def __init__(self, paths: Sequence[Path], log_likelihoods: Floats) -> None:
        self._paths, self._log_likelihoods, self.index = list(paths), log_likelihoods, paths[0].index  # type: ignore[assignment]
        self.log_probabilities: Floats = np.column_stack([path._terms for path in paths])
        self.probabilities: Floats = np.exp(np.minimum(self.log_probabilities - log_likelihoods[:, None], 0))

    @overload
    def __getitem__(self, rank: int) -> Path: ...

    @overload
    def __getitem__(self, rank: slice) -> list[Path]: ...

    def __getitem__(self, rank: int | slice) -> Path | list[Path]:
        return self._paths[rank]

    def __len__(self) -> int:
        return len(self._paths)

    def split(self) -> list[Self]:
        """The best paths of each sequence."""
        own = zip(zip(*(path.split() for path in self), strict=True), self._log_likelihoods[:, None], strict=True)
        return [type(self)([path for path in paths if path.log_probability > -np.inf], total) for paths, total in own]

    def _stacked(self) -> Path:
        """One path after another, each as a sequence whose id ends in its rank."""
        whole: Index = self._paths[0].index
        sequences, ranks = np.nonzero(self.log_probabilities > -np.inf)
        index, rows = whole.select(sequences)
        keys = {} if index.ids is None else index.keys()
        index, rank = index.with_keys({**keys, unused_name("rank", keys): ranks + 1}), ranks.repeat(index.lengths)
        index.row_labels = index.weights = None
        values: dict[str, Array] = {
            name: np.stack([path.codes[name] for path in self])[rank, rows] for name in self._paths[0]
        }
        values["probability"] = self.probabilities[sequences, ranks].repeat(index.lengths)
        values["log_probability"] = self.log_probabilities[sequences, ranks].repeat(index.lengths)
        return Path(values, self._paths[0].labels, index, self._paths[0].log_probability)

    def columns(self, *names: str) -> dict[str, Array]:
        """1-D arrays with a row for each row of each path: ids, rank, times, state and both probabilities."""
        return self._stacked().columns(*names)

    def to_frame(self, *names: str) -> "IntoDataFrame":
        """The same columns as a data frame of the kind that the data came in."""
        frame: IntoDataFrame = self._stacked().to_frame(*names)
        return frame

    def _report(self) -> Report:
        index, found = self._paths[0].index, np.argwhere(self.log_probabilities > -np.inf)
        rows = [["sequence", "rank", "probability", "log-probability", "states"]]
        for sequence, rank in found[:_PATHS].tolist():
            path, begin = self._paths[rank], index.offsets[sequence]
            codes = path.codes["state"][begin : min(index.offsets[sequence + 1], begin + _LETTERS)]
            states = " ".join(str(path.labels["state"][code]) for code in codes.tolist())
            chances = f"{self.probabilities[sequence, rank]:.4g}", f"{self.log_probabilities[sequence, rank]:.8g}"
            shown = states if len(states) <= _LETTERS else states[: _LETTERS - 3] + "..."
            rows.append([index.name(sequence).removeprefix("sequence "), str(rank + 1), *chances, shown])
        table = Table(
            [row[index.count == 1 :] for row in rows], f"The {len(self):,} most probable path(s): {index}", keys=0
        )
        return Report.of([table, *[f"and {len(found) - _PATHS:,} more"] * (len(found) > _PATHS)])

    def __repr__(self) -> str:
        return str(self._report())

    def _repr_html_(self) -> str:
        return self._report()._repr_html_()
