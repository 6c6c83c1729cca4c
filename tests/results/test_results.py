"""Results as arrays, frames and text."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from undertow import Path, Posterior, Sample, Sequences, UndertowError
from undertow.data import Index, as_sequences, frames
from undertow.results import Continuous, Discrete

PROBS = np.array([[0.1, 0.9], [0.2, 0.8], [0.3, 0.7]])


def posterior(index):
    return Posterior({"rain": Discrete(PROBS, ("yes", "no"))}, index, -1.5)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2024-03-30", periods=3, tz="Europe/Berlin"),
        pd.date_range("2024-03-30", periods=3, unit="ns"),
        pd.date_range("2024-03-30", periods=3, tz="UTC"),
        [0.5, 1, 2],
    ],
)
def test_frames_come_back_in_kind(convert, times):
    table = convert(pd.DataFrame({"site": list("aab"), "unit": [1, 1, 2], "t": times, "y": 0}))
    frame = posterior(Sequences(table, by=["site", "unit"], time="t").index).to_frame()
    assert type(frame) is type(table)
    got, given = pa.table(frame), pa.table(table)
    assert got.column_names == ["site", "unit", "t", "rain=yes", "rain=no"]
    assert got["rain=no"].to_pylist() == [0.9, 0.8, 0.7]
    for key in ("site", "unit", "t"):
        assert list(map(str, got[key].to_pylist())) == list(map(str, given[key].to_pylist()))


@pytest.mark.parametrize(
    "labels",
    [
        pd.date_range("2024-03-30", periods=3, tz="Europe/Berlin", name="day"),
        pd.date_range("2024-03-30", periods=3),
        pd.period_range("2024Q1", periods=3, freq="Q"),
        pd.Index([7, 3, 5]),
    ],
)
def test_a_pandas_index_is_carried_through(labels):
    frame = posterior(as_sequences(pd.Series([1, 2, 3], labels)).index).to_frame()
    pd.testing.assert_frame_equal(frame, pd.DataFrame(PROBS, labels, ["rain=yes", "rain=no"]))


def test_forecasts_continue_a_datetime_index():
    days = pd.date_range("2024-03-28", periods=6, tz="Europe/Berlin", name="day")
    frame = posterior(as_sequences(pd.Series([1, 2, 3], days[:3])).index.future(3)).to_frame()
    assert (frame.index.name, list(map(str, frame.index))) == ("day", list(map(str, days[3:])))


def test_sorted_results_line_up_with_the_callers_rows():
    table = pd.DataFrame({"t": [3, 1, 2], "y": 0})
    for given in (table, table.set_index("t")):
        given["p"] = posterior(Sequences(given, time="t").index).to_frame()["rain=yes"]
        assert given["p"].tolist() == [0.3, 0.1, 0.2]


def test_frames_for_arrays_use_what_is_installed(monkeypatch):
    result = posterior(Index.of_lengths([2, 1]))
    assert result.to_frame()["sequence"].tolist() == [0, 0, 1]
    monkeypatch.setattr(frames, "find_spec", lambda name: name == "polars")
    assert isinstance(result.to_frame(), pl.DataFrame)
    monkeypatch.setattr(frames, "find_spec", lambda name: None)
    with pytest.raises(UndertowError, match="pip install pandas"):
        result.to_frame()


def test_continuous():
    calls = []
    state = Continuous(PROBS, lambda: calls.append(1) or np.tile([[4.0, 1], [1, 9]], (3, 1, 1)), names=["a", "b"])
    result = Posterior({"state": state}, Index.of_lengths([2, 1]), np.array([-1.0, -2.0]))
    first, second = result.split()
    assert not calls
    assert (result.log_likelihood, first.log_likelihood, second.log_likelihood) == (-3, -1, -2)
    assert_array_equal(pickle.loads(pickle.dumps(second)).sd, [[2, 3]])
    assert_allclose(state.interval()[1], PROBS + 1.959963984540054 * np.array([2, 3]))
    assert list(result.columns()) == ["sequence", "a", "a_sd", "b", "b_sd"]
    assert calls == [1]
    assert_allclose(Continuous(PROBS, sd=PROBS).cov[0], np.diag([0.01, 0.81]))
    assert not hasattr(result, "probs")
    with pytest.raises(UndertowError, match="level"):
        state.interval(95)


def test_a_variable_with_its_own_rows():
    index = Sequences([[0, 0], [0]], time=[[1, 2], [2]]).index
    force = Continuous(np.array([[10.0], [20]]), sd=np.ones((2, 1)))
    variables = {"state": Continuous(PROBS, sd=PROBS), "force": force}
    result = Posterior(variables, index, 0.0, indexes={"force": Sequences([0, 0], time=[1, 2]).index})
    assert result.columns()["force"].tolist() == [10, 20, 20]
    assert result.to_frame("force").to_dict("list") == {"time": [1, 2], "force": [10, 20], "force_sd": [1, 1]}
    assert result.split()[1].columns()["force"].tolist() == [20]


def test_joints_and_unknown_names():
    joint = Discrete(np.arange(12.0).reshape(3, 2, 2), (("a", "b"), (0, 1)), ("x[t-1]", "x"))
    result = Posterior({"x": Discrete(PROBS, (0, 1))}, Index.of_lengths([2, 1]), 0.0, joints={"x": joint})
    assert result.split()[1].joint("x").columns("x")["x[t-1]=b,x=0"].tolist() == [10]
    assert result.get("y") is None
    with pytest.raises(UndertowError, match="this result has 'x'"):
        result["y"]
    with pytest.raises(UndertowError, match="joint="):
        result.joint("y")


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_paths(make):
    data = Sequences(make({"state": ["NY", "NY", "CA"], "y": [1, 2, 3]}), by="state")
    codes = np.array([1, 0, 1])
    labels = {"state": ("lo", "hi"), "n": (0, 1), "m": (5, 2.5)}
    path = Path(dict.fromkeys(labels, codes), labels, data.index, -2.0, data=data)
    assert path["n"] is codes
    assert path.states.tolist() == ["hi", "lo", "hi"]
    expected = {"state": ["NY", "NY", "CA"], "state_": ["hi", "lo", "hi"], "n": [1, 0, 1], "m": [2.5, 5, 2.5]}
    assert pa.table(path.to_frame()).to_pydict() == expected
    last = pickle.loads(pickle.dumps(path)).split()[1]
    assert (last.states.tolist(), last.data.numbers().tolist()) == (["hi"], [[3]])


def test_a_sample_is_data():
    index, codes = Index.of_lengths([2, 1]), np.array([1, 0, 1])
    sample = Sample({"state": codes, "observation": PROBS}, index, labels={"state": (0, 1)})
    assert list(sample.columns()) == ["sequence", "state", "observation_0", "observation_1"]
    for data in map(as_sequences, (sample, sample.split())):
        assert (data.names, data.index.count) == (None, 2)
        assert_array_equal(data.numbers(), PROBS)
    data = as_sequences(Sample({"x": codes, "y": codes}, index, labels={"y": ("u", "v")}, observed=["y"]))
    assert (data.names, data.codes("y", ("v", "u")).tolist()) == (("y",), [0, 1, 0])


def test_printing():
    assert repr(posterior(Index.of_lengths([3]))).splitlines()[:3] == [
        "Posterior of 'rain': 3 rows, log-likelihood -1.5",
        "rain=yes  rain=no",
        "     0.1      0.9",
    ]
    wide = Sample({"y": np.zeros((10_000, 30))}, Index.of_lengths([5000, 5000]))
    assert len(repr(wide).splitlines()) == 11
