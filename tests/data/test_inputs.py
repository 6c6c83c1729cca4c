"""Every form of input gives the same numbers and codes, and bad cells are named."""

import pickle
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from undertow import UndertowError
from undertow.data import Sequences, as_sequences, close_match

NAN = np.nan
GAPPY = [1, None, 3]
WORDS = ["b", None, "a", "b"]


@pytest.mark.parametrize(
    "column",
    [
        GAPPY,
        (1.0, NAN, 3),
        [1, pd.NA, 3],
        [1, np.ma.masked, 3],
        [np.array(1), None, np.float32(3)],
        [Decimal(1), None, Decimal(3)],
        ["1", None, " 3.0"],
        np.array(GAPPY),
        np.array([1, NAN, 3], np.float16),
        np.array([1, NAN, 3], ">f8"),
        np.array([3, 0, NAN, 0, 1])[::-2],
        np.ma.array([1, 99, 3], mask=[0, 1, 0]),
        np.ma.masked_invalid([1, np.inf, 3]),
        *(pd.Series(GAPPY, dtype=t) for t in ("float32", "Int8", "Float64", "category", object, "int64[pyarrow]")),
        pd.array(GAPPY),
        pd.Categorical(GAPPY),
        pl.Series(GAPPY),
        pl.Series([1, NAN, 3], strict=False),
        pl.Series(GAPPY).cast(pl.Decimal(5, 2)),
        pa.array(GAPPY),
        pa.array(GAPPY).dictionary_encode(),
        pa.chunked_array([[1], [None, 3]]),
    ],
    ids=lambda column: type(column).__name__,
)
def test_missing_numbers(column):
    for data in (column, {"y": column}, [column], [{"y": column}]):
        data = as_sequences(data)
        assert_array_equal(data.numbers(), [[1], [NAN], [3]])
        assert data.codes(0, (3, 2, 1)).tolist() == [2, -1, 0]
        assert data.codes(0, ("1", "3")).tolist() == [0, -1, 1]


@pytest.mark.parametrize(
    "column",
    [
        WORDS,
        ["b", NAN, "a", "b"],
        np.array(WORDS),
        np.ma.array(list("bzab"), mask=[0, 1, 0, 0]),
        np.ma.array([b"b", b"z", b"a", b"b"], mask=[0, 1, 0, 0]),
        np.array(WORDS, np.dtypes.StringDType(na_object=None)),
        *(pd.Series(WORDS, dtype=t) for t in ("str", "string[python]", object, pd.CategoricalDtype(list("zba")))),
        *(pl.Series(WORDS, dtype=t) for t in (pl.String, pl.Categorical, pl.Enum(list("zba")))),
        pa.array(WORDS),
        pa.chunked_array([pa.array(WORDS[:2]).dictionary_encode(), pa.array(WORDS[2:]).dictionary_encode()]),
    ],
    ids=lambda column: type(column).__name__,
)
def test_missing_labels(column):
    for data in map(as_sequences, (column, {"y": column}, [column])):
        assert data.labels(0) == ("a", "b")
        assert data.codes(0, ("a", "b")).tolist() == [1, -1, 0, 1]
        assert not data.is_numeric(0)


@pytest.mark.parametrize("make", [list, lambda v: pd.Series(v, dtype="boolean"), pl.Series, pa.array])
@pytest.mark.parametrize("last", [None, True])
def test_booleans(make, last):
    data = as_sequences(make([True, False, last]))
    assert repr(data.labels(0)) == "(False, True)"
    for labels in [(False, True), (0, 1), ("FALSE", "true")]:
        assert data.codes(0, labels).tolist() == [1, 0, 1 if last else -1]
    assert_array_equal(data.numbers()[:, 0], [1, 0, last or NAN])


@pytest.mark.parametrize(
    "column", [[None] * 2, [NAN] * 2, pl.Series([None] * 2), pl.Series([None] * 2, dtype=pl.String), pa.nulls(2)]
)
def test_all_missing(column):
    data = as_sequences(column)
    assert np.isnan(data.numbers()).all()
    assert (data.codes(0, ("a",)).tolist(), data.labels(0)) == ([-1, -1], ())


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "i8", "u8", "f2", "f4", "f8", "U24", object])
@pytest.mark.parametrize("pool", [[0, 1, 2], [-100, 5, 120], [0.5, 1, 1e-20], [1e-20, -1], range(0, 3000, 7)])
def test_codes_equal_a_plain_lookup(dtype, pool):
    pool = np.array(pool)
    pool = np.unique((np.abs(pool) if dtype in ("u1", "u8") else pool).astype(dtype))
    cells = np.random.default_rng(0).choice(pool[1:] if len(pool) > 1 else pool, 2000)
    cells[1001] = pool[0]  # a rare value, which a sample of the rows would miss
    labels = pool.tolist()[::-1]
    data = as_sequences(cells)
    assert data.codes(0, labels).tolist() == [labels.index(cell) for cell in cells.tolist()]
    assert data.labels(0) == tuple(sorted(set(cells.tolist())))


def test_fitting_arrays_are_not_copied():
    values, codes = np.zeros((5, 2)), np.array([0, 1, 1])
    assert np.shares_memory(as_sequences(values).numbers([0, 1]), values)
    assert np.shares_memory(as_sequences(values[None]).numbers(), values)
    assert np.shares_memory(as_sequences({"y": codes}).codes("y", (0, 1)), codes)
    assert as_sequences(np.asfortranarray(values)).numbers().flags.c_contiguous


@pytest.mark.parametrize(
    "make",
    [
        np.asarray,
        np.ma.array,
        np.ndarray.tolist,
        pd.DataFrame,
        lambda a: {"v": a},
        lambda a: pl.DataFrame({"v": a}),
        lambda a: pa.table({"v": a.tolist()}),
        lambda a: np.rec.fromarrays(a.T),
    ],
)
def test_several_sequences(make):
    parts = [np.arange(2.0 * n).reshape(n, 2) for n in (3, 1, 2)]
    data = as_sequences([make(part) for part in parts])
    assert (data.index.offsets.tolist(), data.width) == ([0, 3, 4, 6], 2)
    assert_array_equal(data.numbers(), np.concatenate(parts))
    chosen = pickle.loads(pickle.dumps(data.select([2, 0])))
    assert_array_equal(chosen.numbers(), np.concatenate([parts[2], parts[0]]))
    assert chosen.index.where(1) == "sequence 2, row 1"


def test_sequences_of_unlike_types():
    data = as_sequences([np.array(["a"]), np.array([NAN, NAN]), np.array(["b"])])
    assert data.codes(0, "ab").tolist() == [0, -1, -1, 1]
    assert as_sequences([np.ones(2), np.ones((1, 1)), pd.Series([1], name="y")]).numbers().shape == (4, 1)
    assert as_sequences([{"a": [1], "b": [2]}, {"B": [4], "a": [3]}]).numbers().tolist() == [[1, 2], [3, 4]]


def test_vector_columns():
    data = as_sequences({"soft": [[0.2, 0.8], None], "y": [1, 2]})
    assert (data.column_width("soft"), data.column_width("y"), data.width) == (2, None, 3)
    assert_array_equal(data.numbers(["y", "soft"]), [[1, 0.2, 0.8], [2, NAN, NAN]])


def test_unused_columns_are_left_alone():
    data = as_sequences(pd.DataFrame({"y": [1, 2], "junk": [{}, [1]]}))
    assert data.numbers(["y"]).tolist() == [[1], [2]]
    assert pickle.loads(pickle.dumps(data)).numbers(["y"]).tolist() == [[1], [2]]
    with pytest.raises(UndertowError, match="junk"):
        data.numbers()


def test_labels_spelt_differently():
    assert as_sequences([" Yes", "NO ", "no"]).codes(0, ("yes", "no")).tolist() == [0, 1, 1]
    assert as_sequences(["a", "A"]).codes(0, ("A", "a")).tolist() == [1, 0]
    with pytest.raises(UndertowError, match="' a'"):
        as_sequences([" a"]).codes(0, ("A", "a"))


@pytest.mark.parametrize(
    ("data", "labels", "message"),
    [
        ([np.ones((2, 2)), np.array([[1, 2], [3, -np.inf]])], None, "sequence 1, row 1, column 1 is -inf"),
        ({"x": [1, 2], "y": ["1", "oops"]}, None, "sequence 0, row 1, column 'y' is 'oops'"),
        ({"y": ["1", "inf"]}, None, "row 1, column 'y' is 'inf'"),
        ({"y": np.array([[1, np.inf]])}, None, r"column 'y'\[1\] is inf"),
        ({"y": np.array(["2020"], "M8[ns]")}, None, "must be a number"),
        (np.array([1j]), None, "1j"),
        (np.array([0, 2]), (0, 1), "row 1, column 0 is 2"),
        (np.array([0, -1]), (0, 1), "row 1, column 0 is -1"),
        ([0, 0.5], (0, 1), "is 0.5"),
        ([0, np.inf], (0, 1), "is inf"),
        (pl.DataFrame({"y": ["a", "c"]}), ("a", "b"), "row 1, column 'y' is 'c'.*'a', 'b'"),
        ([{"a": [1]}, {"b": [1]}], None, "Sequence 1 has no column 'a'"),
        ([np.ones((2, 2)), np.ones((2, 3))], None, "Sequence 1 has 3 values"),
        ([[1], []], None, "Sequence 1: The data are empty"),
        ([[[1, 2], [3]]], None, "must hold 2 values"),
        ({"a": [1], "b": [1, 2]}, None, "'b' has 2 rows"),
        ([{"a": [1]}, {"a": np.ones((1, 2, 1))}], None, "Column 'a'"),
        (pa.table([[1], [2]], names=["a", "a"]), None, "same name"),
        ({"a": 1}, None, "must be a list"),
        ([1, [2]], None, "mixes"),
        (np.ones((1, 1, 1, 1)), None, "shape"),
        (np.array(1.0), None, "shape"),
        ("data.csv", None, "read_table"),
        (None, None, "NoneType"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), None, "same name"),
        *((empty, None, "empty") for empty in ([], {}, {"y": []}, np.ones((0, 2)), pd.DataFrame(), pl.Series())),
    ],
)
def test_bad_input_is_named(data, labels, message):
    with pytest.raises(UndertowError, match=message):
        as_sequences(data).codes(0, labels) if labels else as_sequences(data).numbers()


def test_names():
    data = Sequences({" Umbrella": [1], "rian": [1], "t": [1]})
    assert (data.find("umbrella"), data.find("rain")) == (" Umbrella", None)
    assert as_sequences({"a": [1]}).find("A", others=["a", "A"]) is None
    data.check_names(["umbrella"], ["x", "cloud"])
    with pytest.raises(UndertowError, match=r"'rain'.*'rian'"):
        data.check_names(["umbrella"], ["rain"])
    with pytest.raises(UndertowError, match="No column matches"):
        data.check_names([], ["cloud"])
    with pytest.raises(UndertowError, match="Is it 'rian'"):
        data.numbers(["rain"])
    assert all(close_match("rain", [slip]) for slip in ("rai", "rains", "ruin", "arin", "RAIN ", "ra in"))
    assert close_match("rain", ["ra", "iran", "sun"]) is None


def test_arrays_import_no_frame_library():
    code = (
        "import sys, undertow.results, undertow.data as d;"
        "d.Sequences([1, 2], time=[1, 2]).in_steps().numbers();"
        "assert not {'narwhals', 'pandas', 'scipy', 'numba'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
