"""Which row of `inputs=` goes with each new row."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import undertow as ut

MODEL = ut.local_level(columns="y", inputs="x", observation_input=1, fixed="observation_input")
DAYS = pd.date_range("2020-01-01", periods=6)
PAST = pd.DataFrame({"id": list("bbaa"), "t": DAYS[[0, 1, 0, 1]], "y": 0.0, "x": 0.0})
PLAN = pd.DataFrame({"id": list("aabb"), "t": DAYS[[3, 2, 2, 3]], "x": [2.0, 1, 30, 40]})
CASES = {
    "columns": (PLAN, [30, 40, 1, 2]),
    "index": (PLAN.set_index(["id", "t"]), [30, 40, 1, 2]),
    "ids alone": (PLAN.set_index("id")[["x"]], [30, 40, 2, 1]),
    "times that repeat": (PLAN[["t", "x"]], [1, 2, 30, 40]),
    "shared, with rows to spare": (pd.DataFrame({"x": np.arange(6.0)}, DAYS), [2, 3, 2, 3]),
    "shared, as many as all need": (pd.DataFrame({"t": DAYS[:4][::-1], "x": np.arange(4.0)}), [1, 0, 1, 0]),
    "neither": (PLAN[["x"]], [2, 1, 30, 40]),
}


@pytest.mark.parametrize(("inputs", "expected"), CASES.values(), ids=CASES)
def test_ids_and_times_choose_the_rows(inputs, expected):
    panel = ut.Sequences(PAST, by="id", time="t")
    assert_allclose(MODEL.forecast(panel, 2, inputs=inputs)["observation"].mean[:, 0], expected)
    assert_allclose(MODEL.sample(2, given=panel, inputs=inputs)["x"], expected)
    held = MODEL.replace(fixed=["observation_input", "transition_cov", "observation_cov"])
    assert_allclose(ut.fit_each(held, panel).forecast(2, inputs=inputs)["observation"].mean[:, 0], expected)


def test_inputs_of_other_times_are_refused():
    with pytest.raises(ut.UndertowError, match="no row at the time 2020-01-03"):
        MODEL.forecast(PAST[:2].set_index("t"), 2, inputs=pd.DataFrame({"x": [1.0, 2]}, DAYS[4:]))
