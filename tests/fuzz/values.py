"""Ways to spoil a valid value, and other forms of data that must mean the same."""

import datetime
import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

import undertow as ut

NUMBERS = [0, 1, -1, 2, 3, 7, 0.0, -0.0, 0.5, 1.5, -2.5, 1e-300, 5e-324, 1e-160, 1e-17, 1e17, 1e160, 1e300]
NUMBERS += [-1e300, 1.7e308, math.nan, math.inf, -math.inf, 10**12, 2**63, 10**30, 10**400]
SCALES = [0, -1, 1e-300, 1e-200, 1e-155, 1e-100, 1e-20, 1e-7, 1e7, 1e20, 1e100, 1e155, 1e200, 1e300]
WORDS = ["", " ", "x", "y", "state", "1", "nan", "é\n", "\0", "\ud800", "x[t-1]", "x[t+1]", "x[t-999]", "1d", "row"]
DTYPES = ["f2", "f4", ">f8", "g", "i1", ">i4", "i8", "u8", "?", "c16", "O", "U8", "S8", "M8[D]", "m8[s]"]
OTHERS = [
    None, True, False, 1j, b"x", ..., slice(1), range(3), object(), len, int, ut.Poisson, Decimal("0.5"),
    Fraction(1, 3), datetime.date(2024, 1, 31), datetime.timedelta(0), np.datetime64("NaT", "s"), pd.NA, pd.NaT,
    np.float32(0.5), np.int8(2), np.uint64(3), np.ma.masked, (), [], [[]], {}, set(), [None], [[1], [1, 2]],
    ["x", "x"], ["x", 1], [["x"]], [{}], {"x"}, {"x": None}, {"x": 1}, {"x": ["x"]}, {1: 2}, {None: [1]},
    np.array(1.0), np.empty(0), np.empty((0, 2)), np.empty((2, 0)), np.ones((2, 2)), np.ones((1,) * 5),
    np.array(["x", "y"]), np.zeros(2, "f8,i4"), pd.DataFrame(), pd.Series([1.0, None]), pl.Series([1, 2]),
    ut.Poisson([1, 2]), ut.Categorical([0.5, 0.5]), ut.RBF(), [1, [1, 2]], [[1, [1, 2]], [1, 2]],
    [np.ones((2, 2)), np.ones((2, 3))],
]  # fmt: skip


def junk(random):
    return random.choice(random.choice([NUMBERS, NUMBERS, WORDS, OTHERS, OTHERS]))


def spoil(random, value):
    """`value` with one thing wrong or odd, at any depth."""
    if random.random() < 0.2:
        return junk(random)
    if isinstance(value, np.ndarray):
        with np.errstate(all="ignore"):
            return _array(random, value)
    if isinstance(value, dict) and value:
        key = random.choice(list(value))
        rest = {name: each for name, each in value.items() if name != key}
        if random.random() < 0.75:
            return value | {key: spoil(random, value[key])}
        return random.choice([rest, rest | {random.choice([*WORDS, 1, None, ("x", "y")]): value[key]}])
    if isinstance(value, list) and value:
        at = random.randrange(len(value))
        if random.random() < 0.7:
            return [*value[:at], spoil(random, value[at]), *value[at + 1 :]]
        return random.choice([value[:at], [*value, value[at]], [value], tuple(value), iter(value), value[::-1]])
    if isinstance(value, str):
        return random.choice([*WORDS, value.upper(), value[:-1], [value]])
    return random.choice(NUMBERS) if isinstance(value, int | float) else junk(random)


def _array(random, array):
    if array.dtype.kind not in "fi" or not array.ndim or not array.size:
        return spoil(random, array.tolist())
    kind = random.randrange(8)
    if kind < 2:
        return array * random.choice(SCALES)
    if kind < 4:  # one cell, or a stretch
        array, at = array.astype(float), random.randrange(array.size)
        array.flat[at : at + random.choice([1, 1, 3, 999])] = random.choice([*NUMBERS[:-1], *[math.nan] * 4])
        return array
    if kind == 4:
        return (array if np.isfinite(array).all() else np.ones(array.shape)).astype(random.choice(DTYPES))
    if kind == 5:
        return spoil(random, array.tolist())
    odd = [array[:0], array[:1], array[:2], array[1:], array[None], array[..., None], array[..., :1], array.T]
    return random.choice([*odd, array.ravel(), array[::-1], array + 1e15, np.ma.masked_greater(array, 0)])


def disguise(random, table):
    """The same dict of columns in other dtypes, strides and containers."""
    if random.random() < 0.6:
        return {name: _column(random, column) for name, column in table.items()}
    lists = {name: [None if x != x else x for x in column.tolist()] for name, column in reversed(table.items())}
    container = random.choice([dict, pd.DataFrame, pl.DataFrame, pa.table, ut.Sequences])
    return container(lists)


def _column(random, column):
    """The numbers are quarters, which every float type holds exactly."""
    if column.dtype.kind == "U":
        return random.choice([column.astype("O"), column.astype(">U9"), column.tolist(), np.repeat(column, 2)[::2]])
    whole = (column == column.round()).all() and column.min() >= 0
    typed = column.astype(random.choice(["f2", "f4", ">f4", ">f8", "g", "O", *["u1", ">i2", "i8", ">u8"] * int(whole)]))
    kind = random.randrange(6)
    if kind == 0:
        return np.ma.array(np.nan_to_num(column, nan=9), mask=np.isnan(column))
    if kind == 1:  # read-only, and not aligned
        return np.frombuffer(b"\0" + column.tobytes(), column.dtype, offset=1).reshape(column.shape)
    return [np.repeat(typed, 3, 0)[::3], typed[::-1].copy()[::-1], np.asfortranarray(typed), typed][kind - 2]
