"""Laws of one kind as a single law with one more leading axis, and back."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from undertow.errors import UndertowError
from undertow.frozen import Frozen

Law = TypeVar("Law", bound=Frozen)


def _varies_by_state(value: object, shape: tuple[int, ...]) -> bool:
    return isinstance(value, np.ndarray) and value.shape[: len(shape)] == shape


def stacked(laws: Sequence[Law], shape: tuple[int, ...], what: str) -> Law:
    """The laws may differ only in their arrays whose leading axes have this `shape`. Errors call them `what`."""
    first, changes = laws[0], dict[str, object]()
    for other in laws:
        if other.constructor() is not first.constructor() or type(other) is not type(first):
            raise UndertowError(
                f"{what} is a {first.constructor().__name__} in one and a {other.constructor().__name__} in another."
            )
    for name, value in first.arguments().items():
        values = [getattr(law, name) for law in laws]
        if isinstance(value, Frozen):
            changes[name] = stacked(values, shape, what)
        elif _varies_by_state(value, shape) and {np.shape(each) for each in values} == {np.shape(value)}:
            changes[name] = np.stack(values)
        elif not all(np.array_equal(each, value) for each in values):
            raise UndertowError(f"{what} has another form of {name} in one than in another.")
    return first.replace(**changes)


def part(law: Law, shape: tuple[int, ...], at: int) -> Law:
    """Entry `at` along the first axis of a law whose leading axes have this `shape`."""
    changes = dict[str, object]()
    for name, value in law.arguments().items():
        if isinstance(value, Frozen):
            changes[name] = part(value, shape, at)
        elif _varies_by_state(value, shape):
            changes[name] = value[at]
    return law.replace(**changes)
