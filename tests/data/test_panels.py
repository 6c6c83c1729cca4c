"""Long and wide panels."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from undertow import Sequences, UndertowError


@pytest.mark.parametrize("make", [dict, pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table])
@pytest.mark.parametrize("seed", range(3))
def test_shuffled_rows_give_the_sorted_panel(make, seed):
    rng = np.random.default_rng(seed)
    rows = [(s, u, t, rng.normal()) for s in "abc" for u in (2, 10**10) for t in range(rng.integers(1, 5))]
    shuffled = zip(*(rows[at] for at in rng.permutation(len(rows))), strict=True)
    table = make(dict(zip(["site", "unit", "t", "y"], map(list, shuffled), strict=True)))
    data = Sequences(table, by=["site", "Unit"], time="t")
    assert data.names == ("y",)
    assert data.numbers()[:, 0].tolist() == [row[3] for row in rows]
    assert data.index.times.tolist() == [row[2] for row in rows]
    assert np.repeat(data.index.ids, data.index.lengths).tolist() == [row[:2] for row in rows]


def test_grouped_rows_keep_their_order_and_memory():
    y = np.arange(4.0)
    data = Sequences({"id": list("zzaa"), "t": [1, 2, 1, 2], "y": y}, by="id", time="t")
    assert data.index.ids.tolist() == ["z", "a"]
    assert np.shares_memory(data.numbers(), y)
    assert data.index.where(3) == "sequence 'a', row 1 (time 2)"


def test_interleaved_rows_without_times_keep_their_order():
    assert Sequences({"id": [2, 1, 2, 1], "y": [4, 3, 2, 1]}, by="id").numbers()[:, 0].tolist() == [3, 1, 4, 2]


def test_pandas_index_levels_serve_as_keys():
    frame = pd.DataFrame({"id": list("aab"), "t": [2, 1, 1], "y": [1, 2, 3]}).set_index(["id", "t"])
    assert Sequences(frame, by="id", time="t").numbers()[:, 0].tolist() == [2, 1, 3]


@pytest.mark.parametrize("time", [[5, 1], [5, 1] * 3, [[5, 1]] * 3, np.array([[5, 1]] * 3), pl.Series([5, 1])])
def test_times_given_as_arrays(time):
    data = Sequences(np.arange(6).reshape(3, 2, 1), time=time)
    assert data.index.elapsed().tolist() == [1, 5] * 3
    assert data.numbers()[:, 0].tolist() == [1, 0, 3, 2, 5, 4]


def test_times_for_each_ragged_sequence():
    assert Sequences([[1, 2], [3]], time=[[0, 0.5], [7]]).index.times.tolist() == [0, 0.5, 7]
    frames = [pd.DataFrame({"t": [2, 1], "y": [1, 2]}), pd.DataFrame({"t": [1], "y": [3]})]
    for data in (Sequences(frames, time="t"), Sequences([Sequences(f, time="t") for f in frames])):
        assert (data.numbers()[:, 0].tolist(), data.index.times.tolist()) == ([2, 1, 3], [1, 2, 1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"by": "nope"}, "by='nope' names no column"),
        ({"by": "gappy"}, "'gappy' has no single id in row 1"),
        ({"time": "t"}, r"Duplicate time.*time 1.*by="),
        ({"time": "gappy"}, "time is missing"),
        ({"time": "id"}, "'a' is not a number or a date"),
        ({"time": [1, 2]}, "time has 2 values, but sequence 0 has 3 rows"),
        ({"time": 3}, "time must be"),
        ({"time": [1, "2020-01-01", 2]}, "mix dates with numbers"),
        ({"step": 1}, "needs times"),
        ({"by": ["id", "gappy2"], "time": "t", "step": "1d"}, "must be a number"),
        *(({"time": [1, 2, 3], "step": step}, "step must be") for step in (0, -1, "0d", "1m", True, np.nan)),
    ],
)
def test_bad_settings(settings, message):
    table = {"id": list("aab"), "t": [1, 2, 1], "gappy": [1, None, 2], "gappy2": [1, 1, 1]}
    with pytest.raises(UndertowError, match=message):
        Sequences(table, **settings).in_steps()


def test_wide_forms():
    table = {"id": [7, 8], "sex": ["f", "m"], "a1": [1, 2], "a2": [3, None], "b1": list("xy"), "b2": list("yz")}
    variables = {"a": slice("a1", "a2"), "b": ["b1", "b2"]}
    data = Sequences.from_wide(pl.DataFrame(table), variables, by="id", static="sex", time=[2000, 2001])
    assert (data.names, data.index.ids.tolist()) == (("a", "b", "sex"), [7, 8])
    assert_array_equal(data.numbers(["a"])[:, 0], [1, 3, 2, np.nan])
    assert data.codes("b", "xyz").tolist() == [0, 1, 1, 2]
    assert data.codes("sex", "fm").tolist() == [0, 0, 1, 1]
    assert data.index.times.tolist() == [2000, 2001] * 2
    for rows in (np.arange(6).reshape(2, 3), [[0, 1, 2], [3, 4, 5]]):
        data = Sequences.from_wide(rows)
        assert (data.index.count, data.numbers()[:, 0].tolist()) == (2, list(range(6)))
    with pytest.raises(UndertowError, match="one column for each step"):
        Sequences.from_wide(table, {"a": ["a1", "a2"], "b": ["b1"]})


@pytest.mark.parametrize(
    ("file", "first", "last", "by", "static"),
    [("mvad.csv", "Jul.93", "Jun.99", "id", "male"), ("biofam.csv", "a15", "a30", "idhous", "sex")],
)
def test_real_wide_panels(shared, file, first, last, by, static):
    frame = pd.read_csv(shared / "data" / file)
    steps = frame.loc[:, first:last]
    data = Sequences.from_wide(frame, slice(first, last), name="y", by=by, static=[static])
    for name, expected in [("y", steps.to_numpy().ravel()), (static, frame[static].repeat(steps.shape[1]))]:
        labels = data.labels(name)
        assert np.array(labels)[data.codes(name, labels)].tolist() == expected.tolist()
