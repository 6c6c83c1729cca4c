"""The inputs of a model, as numbers on each row.

An input is spelt as text, so that it is saved and printed with its model: "depth" is a column, "depth[t-1]" is that
column a row earlier, and the contrast "habitat[forest vs field]" is 1 where the column says forest, and 0 where it
says field or a label of another such contrast.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from undertow import checks
from undertow.arrays import Bools, Floats
from undertow.data.measurements import holds_numbers, is_free_text
from undertow.data.names import listing
from undertow.data.sequences import Sequences
from undertow.errors import UndertowError

MAX_LAG = 100
_MOST_LABELS = 200
_LABEL = r'"(?:[^"\\\x00-\x1f]|\\["\\bfnrt]|\\u[0-9a-fA-F]{4})*"|[^\[\]"]+?'
_CONTRAST = re.compile(rf"(.+?)\[({_LABEL}) vs ({_LABEL})\]", re.DOTALL)


class Input(NamedTuple):
    """A column, some rows earlier. A contrast has the `labels` for which it is 1 and 0."""

    column: str
    lag: int = 0
    labels: tuple[str, ...] = ()

    def __str__(self) -> str:
        contrast = f"[{' vs '.join(map(_quoted, self.labels))}]" if self.labels else ""
        return self.column + contrast + f"[t-{self.lag}]" * (self.lag > 0)


def _quoted(label: str) -> str:
    plain = label and label == label.strip() and not re.search(r'[\[\]"]|\bvs\b', label)
    return label if plain else json.dumps(label, ensure_ascii=False)


def parse_parent(text: str) -> tuple[str, int]:
    """ "x" and "x[t]" are x in the same row; "x[t-2]" is x two rows ago."""
    match = re.fullmatch(r"(.*?)\s*\[\s*t\s*(?:-\s*(\d{1,9})\s*)?\]", text, re.DOTALL)
    name, lag = (match[1], int(match[2] or 0)) if match else (text, 0)
    if lag > MAX_LAG:
        raise UndertowError(f"The parent {text!r} is more than {MAX_LAG} rows back, which is the limit.")
    return name, lag


def parse_input(text: str) -> Input:
    name, lag = parse_parent(text)
    if (match := _CONTRAST.fullmatch(name)) is None:
        return Input(name, lag)
    return Input(match[1], lag, tuple(json.loads(x) if x.startswith('"') else x for x in match.groups()[1:]))


def columns_of(inputs: Iterable[str]) -> tuple[str, ...]:
    """The columns that these inputs read, each once."""
    return tuple(dict.fromkeys(parse_input(text).column for text in inputs))


def labels_in(inputs: Iterable[str], column: str) -> tuple[str, ...]:
    """The labels of a column that the contrasts among these inputs know, the reference first."""
    own = [each for each in map(parse_input, inputs) if each.column == column]
    return tuple(dict.fromkeys(label for each in own for label in each.labels[::-1]))


def with_contrasts(data: Sequences, names: Sequence[str]) -> tuple[str, ...]:
    """These inputs, with each column of text replaced by the contrast of each of its labels with the first."""
    inputs = []
    for name in names:
        given = parse_input(name)
        if given.labels or _is_numeric(data, given.column):
            inputs.append(name)
        else:
            reference, *others = _labels(data, given.column)
            inputs += [str(given._replace(labels=(label, reference))) for label in others]
    return tuple(dict.fromkeys(inputs))


def _is_numeric(data: Sequences, column: str) -> bool:
    """True and False count as 1 and 0, and a categorical type always holds labels."""
    if data.categories(column) is not None:
        return False
    return holds_numbers(data, column) or all(isinstance(label, Real) for label in data.labels(column))


def _labels(data: Sequences, column: str) -> list[str]:
    """Those that occur, in the order of the column's categories, or else sorted."""
    categories = data.categories(column)
    places = {label: at for at, label in enumerate(categories or ())}
    labels = sorted(data.labels(column), key=lambda label: places.get(label, len(places)))
    if len(labels) < 2:
        always = repr(labels[0]) if labels else "missing"
        raise UndertowError(f"The covariate {column!r} is always {always}, so it can have no effect. Leave it out.")
    plain = categories is not None or all(isinstance(label, str | int) for label in labels)
    if len(labels) > _MOST_LABELS or is_free_text(data, column) or not plain:
        raise UndertowError(
            f"The covariate {column!r} has {len(labels):,} values such as {labels[0]!r}, which are neither numbers "
            "nor a few labels. Write it as numbers, or group its values."
        )
    return list(map(str, labels))


def design(
    data: Sequences,
    inputs: Sequence[str],
    needed: Bools | None = None,
    early: bool = True,
    optional: Collection[str] = (),
) -> Floats:
    """The (rows, inputs) values of the inputs, NaN where one is missing or looks back past its sequence's start.

    That is an error on the rows that are `needed`. Without `early`, looking back past the start is none. Nor is a
    gap in a lagged input that is `optional`.
    """
    rows = len(data.index)
    table = np.full((rows, len(inputs)), np.nan)
    for at, (column, lag, labels) in enumerate(map(parse_input, inputs)):
        if labels:
            codes = data.codes(column, known := labels_in(inputs, column))
            values = np.where(codes < 0, np.nan, codes == known.index(labels[0]))[:, None]
        elif (values := data.numbers([column])).shape[1] != 1:
            raise UndertowError(f"The input {column!r} has {values.shape[1]} values a row, but must have one.")
        table[lag:, at] = values[: max(rows - lag, 0), 0]
        if lag:
            table[data.index.ages() < lag, at] = np.nan
        if needed is None or (lag and inputs[at] in optional):
            continue
        gaps = needed & np.isnan(table[:, at])
        if lag and not early:
            gaps &= data.index.ages() >= lag
        if gaps.any():
            raise _missing(data, Input(column, lag), int(gaps.argmax()), bool(labels))
    return table


def unlagged(inputs: Iterable[str]) -> list[str]:
    return [str(parse_input(text)._replace(lag=0)) for text in inputs]


def held_at(inputs: Sequence[str], values: Mapping[str, ArrayLike]) -> Floats:
    """The inputs on a last axis, while each column holds still at its number or label, or at each of several."""
    columns = columns_of(inputs)
    if set(values) != set(columns):
        raise UndertowError(f"inputs must have the keys {listing(columns)}, not {listing(values)}.")
    given = {
        name: (checks.as_array if labels_in(inputs, name) else checks.numbers)(f"inputs[{name!r}]", values[name])
        for name in columns
    }
    if len(shapes := {each.shape for each in given.values()} - {()}) > 1:
        raise UndertowError("Each of inputs must be one number, or a list as long as the others.")
    shape = next(iter(shapes), ())
    if 0 in shape:
        return np.empty((*shape, len(inputs)))
    rows = Sequences({name: np.broadcast_to(each, shape).ravel() for name, each in given.items()})
    return checks.numbers("inputs", design(rows, unlagged(inputs)).reshape(*shape, -1))


def _missing(data: Sequences, term: Input, row: int, text: bool) -> UndertowError:
    problem = f"At {data.index.where(row)}, the input {str(term)!r} is missing, but the model needs it there."
    if data.index.ages()[row] < term.lag:
        return UndertowError(f"{problem} It looks back past the first row: make the lag a column of its own.")
    if data.index.fill and data.find(term.column) in data.index.fill:
        return UndertowError(f"{problem} That sequence has no value to fill it from: give fill= a value of your own.")
    ways = "a label of your own" if text else '"linear" (interpolated), "mean" (of its sequence) or a number'
    return UndertowError(
        f'{problem} Fill it in with ut.Sequences(table, fill={{"{term.column}": "previous"}}), or --fill on the '
        f'command line. The ways are "previous" (the last value seen), {ways}.'
        + " If the model also describes that column, fill a copy of it and make that the covariate."
        * (term.lag > 0)
    )
