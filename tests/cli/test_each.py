"""`undertow fit --each` writes what a loop of single fits gives."""

import io
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import undertow as ut
from undertow.cli import main
from undertow.core import each

LEVEL = "--components level --columns sold --each"


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    """Shop b has no figures, and shop c lacks a row."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    price = rng.normal(size=(4, 42))
    sold = rng.normal(size=(4, 42)).cumsum(axis=1) + rng.normal(size=(4, 42)) + [[-2], [0], [0], [3]] * price
    sold[1] = np.nan
    frame = pd.DataFrame({"shop": np.repeat([*"abcd"], 42), "t": np.tile(range(42), 4)})
    frame = frame.assign(sold=sold.ravel(), price=price.ravel()).drop(100)
    frame[frame["t"] < 40].to_csv("sales.csv", index=False)
    frame[frame["shop"] != "b"].drop(columns="sold").to_csv("prices.csv", index=False)
    return frame


def run(options):
    return main(["fit", "sales.csv", "--by", "shop", "--time", "t", *shlex.split(options)])


def test_estimates_forecasts_and_states(table, capsys):
    assert run(f"{LEVEL} --forecast next.csv --steps 2 --level 0.9 --smooth states.csv") == 0
    printed = capsys.readouterr()
    estimates, y = pd.read_csv(io.StringIO(printed.out), index_col="shop"), table["sold"].to_numpy()[-42:-2]
    alone = ut.local_level().fit(y)
    assert estimates["status"].tolist() == ["converged", "failed", "failed", "converged"]
    assert "--step" in estimates.loc["c", "message"] and "Fits of 2 of 4 series" in printed.err
    assert estimates.loc["d", list(alone.parameters)].to_dict() == pytest.approx(alone.parameters, rel=1e-5)

    forecast, expected = pd.read_csv("next.csv"), alone.model.forecast(y, 2)["observation"].interval(0.9)
    assert forecast["t"].tolist() == [40, 41] * 4 and forecast["sold"].isna().tolist() == [0, 0, 1, 1, 1, 1, 0, 0]
    assert_allclose(forecast[["sold_low", "sold_high"]][6:], np.hstack(expected), rtol=1e-5)
    assert_allclose(pd.read_csv("states.csv")["level"][-40:], alone.model.smooth(y)["level"].mean[:, 0], atol=1e-5)


def test_inputs_match_by_id_and_time_and_a_failed_series_needs_none(table, capsys):
    assert run(f"{LEVEL} --covariates price --forecast - --steps 2 --inputs prices.csv") == 0
    rows = table[["sold", "price"]][-42:]
    model = ut.local_level(inputs=["price"], observation_input=[[0.0]]).fit(rows[:40]).model
    expected = model.forecast(rows[:40], 2, inputs=rows[["price"]][40:])["observation"].mean[:, 0]
    assert_allclose(pd.read_csv(io.StringIO(capsys.readouterr().out))["sold"][6:], expected, rtol=1e-5)


def test_a_family_learns_each_sequence(table):
    assert run("--columns sold --states 2 --starts 1 --step 1 --each -o estimates.csv") == 0
    alone = ut.HMM.learn(table["sold"].to_numpy()[:40], 2, starts=1)
    estimates = pd.read_csv("estimates.csv")
    assert estimates["log_likelihood"][0] == pytest.approx(alone.log_likelihood)
    assert (estimates["status"] == "failed").tolist() == [False, True, False, False]


def test_a_terminal_gets_the_estimates_and_the_reasons(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run(LEVEL) == 0
    printed = capsys.readouterr()
    assert "log_likelihood" in printed.out and "'b': Every value is missing" in printed.out and not printed.err


def test_ctrl_c_keeps_what_is_done_and_replaces_nothing(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(each, "_one_by_one", interrupt)
    Path("estimates.csv").write_text("earlier")
    assert run(f"{LEVEL} -o estimates.csv --forecast next.csv --steps 2") == 130
    assert Path("estimates.csv").read_text() == "earlier" and not Path("next.csv").exists()
    statuses = pd.read_csv("estimates.unfinished.csv")["status"].tolist()
    assert statuses == ["converged", "not_reached", "not_reached", "converged"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--components level --forecast next.csv", "--forecast applies only with --each"),
        (f"{LEVEL} --steps 3", "--steps applies only with --forecast"),
        (f"{LEVEL} --level 0.9", "--level applies only with --forecast or --smooth"),
        (f"{LEVEL} --forecast next.csv", "needs --steps"),
        (f"{LEVEL} --smooth next.csv --level 95", "between 0 and 1"),
        (f"{LEVEL} -o model.json", "must end in one of .csv"),
        (f"{LEVEL} --smooth sales.csv", "would be overwritten"),
        (f"{LEVEL} -o next.csv --smooth ./next.csv", "different files"),
        (f"{LEVEL} --checkpoint saved", "--checkpoint does not apply"),
        (f"{LEVEL} --states 2", "--states does not apply"),
        (f"{LEVEL} --covariates price --forecast next.csv --steps 1", "needs --inputs"),
        (f"{LEVEL} --fixed nothing", "No series could be fitted"),
    ],
)
def test_mistakes_are_refused(options, message, capsys):
    assert run(options) == 1
    assert message in capsys.readouterr().err and not Path("next.csv").exists()


def test_it_needs_ids(capsys):
    assert main(["fit", "sales.csv", *LEVEL.split()]) == 1
    assert "needs --by" in capsys.readouterr().err
