"""The base classes of the model families."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, Unpack

from numpy.typing import ArrayLike

from undertow.arrays import Floats
from undertow.checks import Names, Seed
from undertow.core import printing, verbs
from undertow.core.batch import Batch
from undertow.core.columns import OBSERVATION, Role
from undertow.core.engine import Engine, SequentialEngine
from undertow.core.stream import Stream
from undertow.data import Data, Sequences
from undertow.errors import UndertowError
from undertow.frozen import Frozen, refusing_overflow
from undertow.learning import Fit, Options, checked
from undertow.learning.constraints import Constraints, Entries
from undertow.partitions.subsample import subsampled
from undertow.results import Path, Posterior, Sample
from undertow.results.report import Report, Table
from undertow.results.result import Scales

if TYPE_CHECKING:
    from matplotlib.axes import Axes

STATE = "state"


class Graph(NamedTuple):
    """Each variable's parents, as pairs of a name and a lag. Parents come before their children."""

    parents: Mapping[str, Sequence[tuple[str, int]]]
    labels: Mapping[str, Sequence[object]] = {}  # the states of each discrete variable
    static: frozenset[str] = frozenset()
    inputs: frozenset[str] = frozenset()  # given to the model, and not described by it
    titles: Mapping[str, str] = {}  # what to call a variable, if not by its name
    # A variable's distribution, if it has one of its own, and the parents that its leading axes run over.
    laws: Mapping[str, tuple[Any, Sequence[tuple[str, int]]]] = {}


class GraphicalModel(Frozen):
    """Anything that is saved, drawn and printed as a model, from the graph and the tables that it declares."""

    continuous = False  # whether rows may lie at any times
    _seconds = 1.0  # in one unit of that time, where times are dates
    independent_sequences: ClassVar[bool] = False  # whether sequences can be worked through one by one

    def _graph(self) -> Graph:
        return Graph({STATE: [(STATE, 1)], OBSERVATION: [(STATE, 0)]})

    @cached_property
    def _scales(self) -> Scales:
        return Scales(self.continuous)

    def _tables(self) -> Iterator[str | Table]:
        """A heading, and then the numbers. By default those are the constructor's arguments."""
        yield type(self).__name__
        yield from printing.argument_tables(self.arguments())

    def _outline(self) -> Report:
        """What `undertow info` prints."""
        return printing.report(self._tables())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a model file that `undertow.load` reads back."""
        from undertow.io import save

        save(self, path)

    def plot(
        self,
        kind: str = "graph",
        data: Data | None = None,
        *,
        ax: "Axes | Sequence[Axes] | None" = None,
        columns: Names | None = None,
        at: Mapping[str, float | str] | None = None,
    ) -> "Axes":
        """Draw the model, and return the first matplotlib axes.

        Parameters
        ----------
        kind : "graph", "transitions", "covariates" or "check"
            What depends on what; how a chain moves; what covariates change; or how well the model fits `data`.
        data : table
            The rows to check on, or those that give the covariates their ranges and means.
        ax : Axes, or one for each panel, default a new figure
        columns : names
            The columns to check, the covariates to draw against, or the nodes whose transitions to draw.
        at : dict of numbers
            The values at which to hold covariates, in place of their means or commonest labels.
        """
        from undertow.plot.models import plot_model

        return plot_model(self, None, kind, data, ax, columns, at)

    def __repr__(self) -> str:
        return str(printing.report(self._tables()))

    def _repr_html_(self) -> str:
        return printing.report(self._tables())._repr_html_()


class Model(GraphicalModel, ABC):
    """A model of time series. Its verbs take an array, a dict of columns, a frame, a list of those, or `Sequences`."""

    independent_sequences: ClassVar[bool] = True

    @abstractmethod
    def _roles(self, data: Sequences | None) -> Sequence[Role]:
        """What the model reads from each row of these data, or of any."""

    @cached_property
    @abstractmethod
    def _engine(self) -> Engine[Any]:
        """The default method of inference."""

    def _choices(self) -> list[str]:
        """What `learn` chose that the fit's summary does not show, for `undertow fit` to print."""
        return []

    def _with_named_columns(self) -> Self:
        """The same model for a file, whose samples and forecasts name the columns that it was learned from."""
        return self

    def _only_read(self, data: Sequences, reading: Mapping[str, object]) -> Sequences:
        """The data without the columns that this model does not read."""
        rows = verbs.bound(self._engine, data)
        if rows.data.names is None:
            return rows.data
        read = [*(key for keys in rows.columns.values() for key in keys), reading.get("known")]
        names = {rows.data.find(str(key)) for key in read if key is not None}
        return Sequences.of_columns(rows.index, {x: rows.data._load(x) for x in rows.data.names if x in names})

    def _maximise(self, data: Any, constraints: Constraints, options: Options) -> Fit:
        """Climb from this model's numbers, on the arrays of its engine."""
        raise UndertowError(f"A {type(self).__name__} cannot be fitted.")

    def _batch_rows(self) -> int:
        """If the family has a `_fit_batch` for this model, the rows that one thread should be given at a time."""
        return 0

    def _fit_batch(self, data: Sequences, options: dict[str, Any]) -> Batch | None:
        """What `fit` gives on each of these series, or on those that the family has a quicker way for."""
        return None

    def log_likelihood(self, data: Data, *, per_sequence: bool = False) -> float | Floats:
        """The natural log of the probability of the data; with `per_sequence`, an array of each sequence's."""
        return verbs.log_likelihood(self._engine, data, per_sequence)

    def smooth(self, data: Data) -> Posterior:
        """The hidden variables on each row, given all rows."""
        return verbs.smooth(self._engine, data)

    def forecast(self, data: Data, steps: int, *, inputs: Data | None = None) -> Posterior:
        """The hidden and the observed variables on the rows after each sequence.

        Parameters
        ----------
        steps : int
            How many rows. In continuous time they lie one `step` of the data apart.
        inputs : table of shape (steps, inputs) or (sequences * steps, inputs)
            Those of the new rows, if the model has inputs. If it has the data's column of ids, rows match by id.
        """
        return verbs.forecast(self._engine, data, steps, inputs)

    def sample(
        self,
        steps: int | None = None,
        *,
        times: ArrayLike | None = None,
        inputs: Data | None = None,
        given: Data | None = None,
        draws: int = 1,
        rng: Seed = None,
    ) -> Sample:
        """Simulate new sequences or the futures of some data, or draw the hidden paths behind those data.

        Parameters
        ----------
        steps, times : int, array of shape (steps,)
            The length of a simulation, or the times of its rows.
        inputs : table of shape (steps, inputs)
            Those of a simulation, if the model has inputs.
        given : table
            The data that the new `steps` follow. Without `steps`, the data to draw hidden paths for.
        draws : int
            How many sequences to simulate, or futures or paths to draw for each sequence.
        rng : int or numpy.random.Generator
            Makes the draws repeatable.
        """
        return verbs.sample(self._engine, steps, times, inputs, given, draws, rng)

    @refusing_overflow
    def fit(self, data: Data, *, fixed: Entries = (), tied: Entries = (), **options: Unpack[Options]) -> Fit:
        """Climb from this model's numbers to the nearest maximum of the likelihood.

        Parameters
        ----------
        fixed : names, or a dict of masks by name
            The parameters, or the entries of them, to hold.
        tied : names, or a dict of group numbers by name
            The parameters that all states share, or the entries that keep their ratios.
        **options
            `max_iter`, `tol`, `checkpoint` and `progress`.
        """
        data = subsampled(data, None, stepped=not self.continuous)
        return self._maximise(verbs.shards(self._engine, data), Constraints(fixed, tied), checked(options)).to(data)


class SequentialModel(Model):
    """A model that can be filtered row by row."""

    @cached_property
    @abstractmethod
    def _engine(self) -> SequentialEngine[Any, Any]: ...

    def log_likelihood(self, data: Data, *, per_sequence: bool = False, per_row: bool = False) -> float | Floats:
        """The natural log of the probability of the data; or an array, of each sequence's or of each row's.

        A row's is its log score: that of the row given the rows before it, and 0 if it is blank.
        """
        return verbs.log_likelihood(self._engine, data, per_sequence, per_row)

    def predict(self, data: Data) -> Posterior:
        """The hidden and the observed variables on each row, given the rows before it."""
        return verbs.predict(self._engine, data)

    def residuals(self, data: Data) -> Sample:
        """Where each numeric cell lies in its prediction, as a normal score.

        If the model is right, each column is independent standard normal; for counts, roughly so.
        """
        return verbs.residuals(self._engine, data)

    def filter(self, data: Data) -> Posterior:
        """The hidden variables on each row, given the rows up to it."""
        return verbs.filter(self._engine, data)

    def decode(self, data: Data) -> Path:
        """The most probable path of the hidden variables."""
        return verbs.decode(self._engine, data)

    def stream(self, lag: int = 0) -> Stream:
        """An online filter. With `lag`, each row is answered that many rows later, with that much hindsight."""
        return Stream(self._engine, lag)
