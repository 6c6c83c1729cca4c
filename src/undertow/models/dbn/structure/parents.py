"""`learn_parents`: from data and constraints to each node's parents, by name."""

from collections.abc import Mapping
from graphlib import CycleError
from typing import Any

import numpy as np

from undertow import checks
from undertow.algorithms.discrete.planning.template import Variable
from undertow.arrays import Ints
from undertow.checks import Names
from undertow.data import Data, Index, Sequences, as_sequences, close_match
from undertow.data.covariates import MAX_LAG, parse_parent
from undertow.data.measurements import calendar_columns, refuse_stray_words
from undertow.distributions.categorical import Categorical
from undertow.errors import TooLarge, UndertowError
from undertow.models.dbn.structure.gains import MAX_STATES, Gains
from undertow.models.dbn.structure.search import Search, members
from undertow.models.network.interventions import FORCING
from undertow.models.network.nodes import MAX_PARENTS, spell_parent
from undertow.partitions.subsample import subsampled

MAX_CANDIDATES = 5000  # columns times slices
_FEW_VALUES = 20  # fractions, or values that seldom repeat, can be this many categories
_SETTINGS = ("score", "max_lag", "max_parents", "required", "forbidden", "prior_rows")
Arcs = Mapping[str, Names]  # parents by child


def learn_parents(
    data: Data,
    *,
    static: Names | None = None,
    score: str = "bic",
    max_lag: int = 1,
    max_parents: int = MAX_PARENTS,
    required: Arcs | None = None,
    forbidden: Arcs | None = None,
    prior_rows: float | None = None,
) -> dict[str, tuple[str, ...]]:
    """Find the parents of each column of discrete data, within and across slices, as `DBN.learn` takes them.

    Parameters
    ----------
    data : table with named columns
    static : names of columns
        Those that keep one value along a sequence. By default, those that do so in the data.
    score : "bic" or "bdeu"
        BDeu has an equivalent sample size of `prior_rows`, which is 1 by default.
    max_lag, max_parents : int
        How many rows back a parent may be, and how many parents a node may have.
    required, forbidden : dict
        Parents by child, as in {"y": ["x", "x[t-1]"]}.

    Examples
    --------
    >>> ut.learn_parents({"light": ["red", "green", "amber"] * 20})
    {'light': ('light[t-1]',)}
    """
    nodes = _Nodes(subsampled(as_sequences(data), None).in_steps(), static, required, forbidden)
    return nodes.parents(score, max_lag, max_parents, prior_rows)


def settled(
    data: Any, parents: Any, hidden: Any, static: Any, distributions: Any, search: tuple[Any, ...]
) -> tuple[Any, Any, Any, Any]:
    """`DBN.learn`'s data, parents, static nodes and distributions: as given, or learned as `search` says."""
    given = {name: value for name, value in zip(_SETTINGS, search, strict=True) if value is not None}
    if parents is not None:
        for name in given:
            raise UndertowError(f"{name}= guides the search for arcs, but the parents are given. Leave one out.")
        return data, parents, () if static is None else static, distributions
    if any(each is not None and (not isinstance(each, Mapping) or each) for each in (hidden, distributions)):
        raise UndertowError(
            "Arcs are learned only between discrete columns. With hidden nodes or other distributions, give the "
            'parents, as in parents={"x": ["x[t-1]"], "y": ["x"]}.'
        )
    data = as_sequences(data).in_steps()
    nodes = _Nodes(data, static, given.pop("required", None), given.pop("forbidden", None))
    return data, nodes.parents(**given), nodes.static, dict.fromkeys(nodes.codes, Categorical)


class _Nodes:
    """The columns as discrete nodes. Dates and their parts are left out, unless one of the arguments names them."""

    def __init__(self, data: Sequences, static: Names | None, required: Arcs | None, forbidden: Arcs | None) -> None:
        if data.names is None:
            raise UndertowError("Learning the arcs needs named columns. Pass a data frame or a dict.")
        self.index, self.codes, self.sizes = data.index, dict[str, Ints](), dict[str, int]()
        given = None if static is None else checks.names("static", static)
        needed, banned = _parsed("required", required), _parsed("forbidden", forbidden)
        mentioned = {"static": given or (), "required": _ends(needed), "forbidden": _ends(banned)}
        calendar = calendar_columns(data, data.names).difference(*mentioned.values())
        for name in [name for name in data.names if name not in calendar] or data.names:
            if FORCING.fullmatch(name):
                raise UndertowError(f"Arcs are not learned from interventions. Give the parents, or drop {name!r}.")
            if len(labels := data.labels(name)) > _FEW_VALUES:
                refuse_stray_words(data, name)
            measured = len(labels) > len(data.index) // 2 or any(isinstance(each, float) for each in labels)
            if not labels or len(labels) > (_FEW_VALUES if measured else MAX_STATES):
                raise UndertowError(
                    f"Arcs are learned between discrete columns, but {name!r} has {len(labels):,} distinct values "
                    f"in {len(data.index):,} rows. Leave it out, put it into bins, or give the parents yourself."
                )
            self.codes[name], self.sizes[name] = data.codes(name, labels), len(labels)
        for what, names in mentioned.items():
            for name in (name for name in names if name not in self.codes):
                guess = close_match(str(name), list(self.codes))
                hint = f"Did you mean {guess!r}?" if guess else f"The columns are {', '.join(self.codes)}."
                raise UndertowError(f"{what} names {name!r}, but there is no such column. {hint}")
        self.static = self._spread_static(data.index, given)
        self.required, self.forbidden = self._by_child(needed), self._by_child(banned)

    def _spread_static(self, index: Index, given: tuple[str, ...] | None) -> list[str]:
        """Spread each static node's one value over the rows of its sequence, and return the names of those nodes."""
        lengths, static = index.lengths, []
        for name, codes in self.codes.items():
            if name in given if given is not None else index.count > 1:
                spread = np.repeat(np.maximum.reduceat(codes, index.offsets[:-1]), lengths)
                if not (changes := (codes >= 0) & (codes != spread)).any():
                    static.append(name)
                    self.codes[name] = spread
                elif given is not None:
                    where = index.where(int(changes.argmax()))
                    raise UndertowError(f"{name!r} is not static: {where} differs from another row of its sequence.")
        return static

    def _by_child(self, arcs: Mapping[str, list[Variable]]) -> dict[str, set[Variable]]:
        """The parents listed for every node. A static parent has no lag."""
        return {child: {(p, 0 if p in self.static else lag) for p, lag in arcs.get(child, ())} for child in self.codes}

    def parents(
        self, score: str = "bic", max_lag: int = 1, max_parents: int = MAX_PARENTS, prior_rows: float | None = None
    ) -> dict[str, tuple[str, ...]]:
        prior, lags = _prior(score, prior_rows), checks.count("max_lag", max_lag)
        most = min(checks.count("max_parents", max_parents), MAX_PARENTS)
        if lags > MAX_LAG or len(self.codes) * (lags + 1) > MAX_CANDIDATES:
            raise TooLarge(
                f"The limits are a max_lag of {MAX_LAG}, and {MAX_CANDIDATES:,} for columns times (max_lag + 1). "
                "Use fewer columns or a smaller max_lag."
            )
        if self.index.lengths.max() <= lags:
            raise UndertowError(f"No sequence has more than max_lag={lags} rows. Use a smaller max_lag.")
        for child, parents in self.required.items():
            for name, lag in parents:
                faults = {
                    "it is also forbidden": (name, lag) in self.forbidden[child],
                    f"max_lag={lags} is too small for it": lag > lags,
                    f"max_parents={most} is too small for all that are required": len(parents) > most,
                    "a static node has only static parents": child in self.static and name not in self.static,
                }
                if fault := next((fault for fault, holds in faults.items() if holds), None):
                    raise UndertowError(f"The arc {spell_parent((name, lag))} -> {child} is required, but {fault}.")
        found = {}
        if self.static:  # each sequence is one observation of these
            once = {name: self.codes[name][self.index.offsets[:-1]] for name in self.static}
            single_rows = Index(np.arange(self.index.count + 1), weights=self.index.weights)
            found = self._search(once, self.static, single_rows, 0, prior, most)
        changing = [name for name in self.codes if name not in self.static]
        found |= self._search(self.codes, changing, self.index, lags, prior, most)
        return {name: found[name] for name in self.codes}

    def _search(
        self, codes: Mapping[str, Ints], children: list[str], index: Index, lags: int, prior: float, most: int
    ) -> dict[str, tuple[str, ...]]:
        variables = [(name, lag) for lag in range(lags, -1, -1) for name in codes]
        numbers = {variable: at for at, variable in enumerate(variables)}
        usable = sum(1 << at for (name, lag), at in numbers.items() if not (lag and name in self.static))
        required, permitted = {}, {}
        for name in children:
            child = numbers[name, 0]
            required[child] = sum(1 << numbers[parent] for parent in self.required[name])
            banned = {(name, 0), *self.forbidden[name]} & numbers.keys()
            permitted[child] = usable & ~sum(1 << numbers[parent] for parent in banned)
        gains = Gains(list(codes.values()), [self.sizes[name] for name in codes], index, lags, prior)
        try:
            best = Search(gains, required, permitted, most).best()
        except CycleError as error:
            cycle = " -> ".join(variables[at][0] for at in error.args[1])
            raise UndertowError(f'The required arcs form a cycle: {cycle}. Lag one, as in "x[t-1]".') from None
        found = {}
        for child, parents in best.items():
            by_lag = sorted((variables[parent] for parent in members(parents)), key=lambda variable: variable[1])
            found[variables[child][0]] = tuple(map(spell_parent, by_lag))
        return found


def _parsed(what: str, arcs: Arcs | None) -> dict[str, list[Variable]]:
    if not isinstance(arcs, Mapping | None):
        raise UndertowError(f'{what} must list parents by child, as in {{"y": ["x[t-1]"]}}, not {arcs!r}.')
    listed = {child: checks.names(f"{what}[{child!r}]", parents) for child, parents in (arcs or {}).items()}
    return {child: list(map(parse_parent, parents)) for child, parents in listed.items()}


def _ends(arcs: Mapping[str, list[Variable]]) -> tuple[str, ...]:
    """The names of every child and every parent."""
    return *arcs, *(name for parents in arcs.values() for name, _ in parents)


def _prior(score: str, prior_rows: float | None) -> float:
    """BDeu's equivalent sample size, or 0 for BIC."""
    if checks.choice("score", score, ("bic", "bdeu")) == "bic":
        if prior_rows is not None:
            raise UndertowError('prior_rows applies only to score="bdeu".')
        return 0.0
    prior = checks.numbers("prior_rows", 1 if prior_rows is None else prior_rows)
    if prior.ndim or not 1e-6 <= prior <= 1e6:
        raise UndertowError(f"prior_rows must be a number between 1e-6 and 1e6, not {prior_rows!r}.")
    return float(prior)
