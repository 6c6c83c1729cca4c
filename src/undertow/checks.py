"""Validation of arguments, and of the memory that a job will need, before anything reaches a kernel."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from undertow import machine
from undertow.arrays import Bools, Floats, Ints
from undertow.errors import TooLarge, UndertowError

Seed = int | np.random.Generator | None  # what an `rng=` argument takes
Names = str | Sequence[str]  # one name, or several; not a set, since their order may be that of a table's axes

# Tables typed by hand or exported by other tools are rounded; anything further off is a mistake.
SUM_TOLERANCE = 1e-6


def numbers(name: str, value: Any, logs: bool = False) -> Floats:
    """A finite, read-only, C-ordered float copy of an argument. `logs` may also be -inf."""
    try:
        if (kind := np.asarray(value).dtype.kind) in "cmM":  # a cast would drop the imaginary part, or the unit
            raise TypeError("they are complex" if kind == "c" else "they are times")
        unmasked = value.astype(float).filled(np.nan) if hasattr(value, "filled") else value
        array = np.array(unmasked, dtype=np.float64, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise UndertowError(f"{name} must be real numbers in rows of equal length ({error}).") from None
    require(name, array, array < np.inf if logs else np.isfinite(array), "finite")
    array += 0.0  # -0.0 passes every test of sign here, and fails some of NumPy's
    array.flags.writeable = False
    return array


def as_array(name: str, value: object) -> NDArray[Any]:
    """An argument which may hold anything, but must not be ragged."""
    try:
        return np.asarray(value)
    except ValueError:
        raise UndertowError(f"{name} has entries of different lengths. Make it flat, or give it even rows.") from None


def require(name: str, array: Floats, holds: Bools | np.bool_, rule: str) -> None:
    """Name the first entry of `array` at which `holds` is false."""
    if not holds.all():
        at = tuple(np.argwhere(~holds)[0].tolist())
        raise UndertowError(f"{name}{list(at) or ''} is {array[at]:g}, but it must be {rule}.")


def probabilities(name: str, value: object) -> Floats:
    """A table whose last axis sums to one; rounding in the input is normalised away."""
    array = numbers(name, value)
    if array.ndim == 0 or array.size == 0:
        raise UndertowError(f"{name} must hold a probability for each state, such as [0.5, 0.5].")
    require(name, array, (array >= 0) & (array <= 1 + SUM_TOLERANCE), "a probability between 0 and 1")
    totals = array.sum(axis=-1)
    error = np.abs(totals - 1)
    require(f"The sum of {name}", totals, error <= SUM_TOLERANCE, "1: divide the row by its sum")
    if error.max() > 1e-14:  # leaving exact tables alone makes saving and loading lossless
        array = array / totals[..., None]
        array.flags.writeable = False
    return array


def count(name: str, value: object, least: int = 0) -> int:
    """A whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise UndertowError(f"{name} must be a whole number of at least {least}, not {value!r:.60}.")
    if value >= 2**63:
        raise TooLarge(f"{name} is past the limit of 2**63 - 1. Give a smaller number.")
    return int(value)


def integers(name: str, value: ArrayLike, least: int, most: int) -> Ints:
    """A flat list of integers within these limits."""
    array = as_array(name, value)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise UndertowError(f"{name} must be a flat list of integers, not {array.dtype} of shape {array.shape}.")
    require(name, array, (array >= least) & (array <= most), f"from {least} to {most}")
    return np.ascontiguousarray(array, np.int64)


def flag(name: str, value: object) -> bool:
    """True or False. Anything else, such as "no", would otherwise pass for True."""
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise UndertowError(f"{name} must be True or False, not {value!r:.60}.")
    return bool(value)


def names(what: str, value: Any) -> tuple[str, ...]:
    """One name, or a list of them."""
    listed = [value] if isinstance(value, str) else value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(listed, Sequence) or not all(isinstance(name, str) for name in listed):
        raise UndertowError(f"{what} must be a list of names, not {value!r}.")
    return tuple(listed)


def choice(name: str, value: object, options: Collection[str]) -> str:
    """One of a few named options."""
    if not isinstance(value, str) or value not in options:
        raise UndertowError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")
    return value


def generator(rng: Seed) -> np.random.Generator:
    """The random generator that an `rng=` argument stands for."""
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError):
        raise UndertowError(f"rng must be a non-negative whole number or a NumPy Generator, not {rng!r}.") from None


def extra(module: str, name: str) -> Any:
    """Import a module that comes with the extra `name`."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UndertowError(
            f'This needs {error.name}, which is not installed. In Undertow\'s folder, run: pip install ".[{name}]"'
        ) from None


def setting(name: str, kind: type[int] | type[float]) -> Any:
    """The positive number in an environment variable, or None if that is unset or empty."""
    if not (text := os.environ.get(name)):
        return None
    with suppress(ValueError):
        if 0 < kind(text) < 1e9:
            return kind(text)
    whole = "whole " * (kind is int)
    raise UndertowError(f"{name} must be a positive {whole}number, such as 4, not {text!r}. Change or unset it.")


@cache
def memory_limit() -> int:
    """The bytes that one call may plan to use: `UNDERTOW_MEMORY_GB`, or half of what this process may have."""
    if gigabytes := setting("UNDERTOW_MEMORY_GB", float):
        return int(gigabytes * 1e9)
    return machine.memory() // 2


def fits_in_memory(what: str, floats: float, remedy: str) -> None:
    """Refuse a job that needs this many float64 values, before any of them is allocated."""
    if 8 * floats > memory_limit():
        raise TooLarge(
            f"{what} needs {8e-9 * min(floats, 1e300):.3g} GB of memory, and the limit is "
            f"{memory_limit() / 1e9:.3g} GB (UNDERTOW_MEMORY_GB sets it). {remedy}"
        )
