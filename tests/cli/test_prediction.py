"""The commands that predict, check and simulate give the library's numbers, on the right rows."""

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

SLOW = [[0.9, 0.1], [0.2, 0.8]]
COIN = ut.Categorical([0.5, 0.5], ["a", "b"])
MODELS = {
    "hmm": ut.HMM([0.5, 0.5], SLOW, {"y": ut.Gaussian([0, 2], 1)}, labels=["a", "b"]),
    "switching": ut.HMM([0.5, 0.5], SLOW, {"y": ut.Regression([0, 2], [[0.5], [-0.3]], 1, lags=1)}),
    "sum": (ut.local_level() + ut.seasonal(2)).replace(columns="y"),
    "driven": ut.local_level(columns="y", inputs="u", observation_input=100),
    "dbn": ut.DBN({"kind": ut.Node(COIN, static=True), "y": ut.Node(ut.Gaussian([0, 2], 1), "kind")}),
}
PANEL = "id,t,y,u,seen\np,1,0.5,0,a\np,2,,0,\np,3,2.5,0,b\np,4,1,0,\np,5,3,0,\nq,2,2,0,b\nq,3,0,0,\nq,4,1.5,0,a\n"
KEYS = "--by id --time t"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, model in MODELS.items():
        model.save(f"{name}.json")
    Path("panel.csv").write_text(PANEL)
    return ut.read_table("panel.csv", by="id", time="t")


@pytest.fixture
def run(capsys, monkeypatch):
    def run(line, status=0, stdin=PANEL):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        found = main(shlex.split(line))
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status else out if sys.stdout.isatty() else pd.read_csv(io.StringIO(out))

    return run


def same(table, columns):
    pd.testing.assert_frame_equal(table, pd.DataFrame(columns), check_dtype=False, atol=1e-9)


@pytest.mark.parametrize("name", MODELS)
def test_predictions_scores_and_residuals_equal_the_library(run, data, name):
    model, files = MODELS[name], f"{name}.json panel.csv {KEYS}"
    same(run(f"predict {files} --level 0.9"), model.predict(data).with_intervals(0.9).columns())
    same(run(f"residuals {files}"), model.residuals(data).columns())
    scores = run(f"score {files} --per-row")
    assert list(scores) == ["id", "t", "log_score"]
    assert_allclose(scores["log_score"], model.log_likelihood(data, per_row=True))


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.parametrize("name", MODELS)
def test_a_stream_checks_each_row_as_the_batch_does(run, data, name, lag):
    table = run(f"stream {name}.json {KEYS} --lag {lag} --residuals --predict --level 0.9").sort_values(["id", "t"])
    model = MODELS[name]
    assert_allclose(table["log_score"], model.log_likelihood(data, per_row=True), atol=1e-12)
    assert_allclose(table["residual_y"], model.residuals(data)["y"], atol=1e-12)
    predicted = model.predict(data).with_intervals(0.9).columns()
    for column in ("y", "y_sd", "y_low", "y_high"):
        assert_allclose(table[f"predicted_{column}"], predicted[column], atol=1e-9)


def test_a_bad_cell_has_no_residual_and_a_taken_name_is_not_repeated(run):
    table = run("stream hmm.json --residuals --bad-cells missing --time log_score", stdin="log_score,y\n1,wet\n2,1\n")
    assert list(table) == ["log_score", "state=a", "state=b", "log_score_", "residual_y"]
    assert table["residual_y"].isna().tolist() == [True, False]


def test_scores_lie_on_the_rows_that_a_step_inserts(run):
    table = run("score hmm.json - --time t --step 1 --per-row", stdin="t,y\n1,0\n4,2\n")
    assert table["t"].tolist() == [1, 2, 3, 4]
    assert_allclose(table["log_score"], MODELS["hmm"].log_likelihood({"y": [0, None, None, 2]}, per_row=True))


def test_a_lone_column_keeps_its_empty_rows(run):
    assert run("residuals hmm.json panel.csv --columns y")["y"].isna().tolist() == [False, True] + [False] * 6


def test_auxiliary_residuals_date_a_break(run, data, monkeypatch):
    same(run(f"residuals sum.json panel.csv {KEYS} --auxiliary"), MODELS["sum"].auxiliary_residuals(data).columns())
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    rows = "year,y\n" + "".join(f"{1900 + t},{30 * (t >= 17)}\n" for t in range(40))
    said = run("residuals sum.json - --time year --auxiliary", stdin=rows).partition("The largest in level:")[2]
    assert "(time 1917)" in said.split(";")[0]


@pytest.mark.parametrize("verb", ["smooth", "filter", "decode", "predict", "residuals"])
def test_known_states(run, data, verb):
    expected = getattr(MODELS["hmm"], verb)(data, known="seen").columns()
    same(run(f"{verb} hmm.json panel.csv {KEYS} --known seen --columns y"), expected)


def test_known_states_in_the_other_commands(run, data):
    model, options = MODELS["hmm"], f"{KEYS} --known seen --columns y"
    scores = model.log_likelihood(data, per_row=True, known="seen")
    assert_allclose(run(f"score hmm.json panel.csv {options} --per-row")["log_score"], scores, atol=1e-12)
    assert_allclose(run(f"stream hmm.json {options}")["log_score"], scores, atol=1e-12)
    assert run(f"forecast hmm.json panel.csv {options} -n 1")["state=a"][1] == pytest.approx(0.9)
    assert set(run(f"sample hmm.json --given panel.csv {options} --draws 30").query("t == 3 and id == 'p'").state) == {
        "b"
    }


def test_the_choice_of_variables_and_rows(run, data):
    smoothed = MODELS["sum"].smooth(data)
    for word, name in [("observation", "observation"), ("y", "observation"), ("state", "state")]:
        same(run(f"smooth sum.json panel.csv {KEYS} --variables {word}"), smoothed.columns(name))
    assert list(run(f"stream sum.json {KEYS} --variables y")) == ["id", "t", "y", "y_sd", "log_score"]
    same(run(f"smooth dbn.json panel.csv {KEYS} --per-sequence"), MODELS["dbn"].smooth(data).per_sequence().columns())
    last = run(f"filter hmm.json panel.csv {KEYS} --per-sequence --variables state")
    assert_allclose(last["state=a"], MODELS["hmm"].filter(data).probs[[4, 7], 0])


def test_a_long_sequence_still_has_one_last_row(run, monkeypatch):
    monkeypatch.setattr("undertow.cli.commands.states.PART_ROWS", 3)
    assert len(run("filter hmm.json panel.csv --per-sequence --variables state")) == 1


def test_futures_equal_the_library(run, data):
    expected = MODELS["switching"].sample(3, given=data, draws=2, rng=4).columns()
    same(run(f"sample switching.json --given panel.csv {KEYS} -n 3 --draws 2 --seed 4"), expected)


PLANS = {
    "shared rows": ("u\n1\n2\n", [1, 2, 1, 2]),
    "by id": ("id,u\nq,3\nq,4\np,1\np,2\n", [1, 2, 3, 4]),
    "by time": ("t,u,note\n7,7,x\n6,6,x\n5,5,x\n4,4,x\n9,9,x\n", [6, 7, 5, 6]),
    "by id and time": ("id,t,u\nq,6,4\np,7,2\nq,5,3\np,6,1\np,8,9\nr,1,9\n", [1, 2, 3, 4]),
}


@pytest.mark.parametrize("plan", PLANS)
def test_inputs_go_to_their_own_rows(run, data, plan):
    text, inputs = PLANS[plan]
    table = run(f"forecast driven.json panel.csv {KEYS} --columns y -n 2 --inputs -", stdin=text)
    assert_allclose(table["y"] - table["level"], 100 * np.array(inputs))
    assert run(f"sample driven.json --given panel.csv {KEYS} -n 2 --inputs -", stdin=text)["u"].tolist() == inputs


def test_inputs_are_read_with_the_options_of_the_data(run):
    Path("past.csv").write_text("day|y|u\n01/02/2025|1,500|0\n02/02/2025|1,250|0\n")
    line = "forecast driven.json past.csv --time day --separator '|' --decimal , --dates day-first -n 1 --inputs "
    table = run(line + "-", stdin="day|u\n03/02/2025|1,125\n02/03/2025|9,000\n")
    assert_allclose(table["y"] - table["level"], 112.5)
    pd.DataFrame({"u": [1.125]}).to_parquet("plan.parquet")  # which has no separator
    same(run(line + "plan.parquet"), table)


def test_after_uneven_times_the_next_rows_of_the_inputs_serve(run):
    Path("past.csv").write_text("t,y,u\n1,1,0\n2,1,0\n5,1,0\n")
    line = "forecast driven.json past.csv --time t --step row -n 2 --inputs -"
    assert_allclose(run(line, stdin="t,u\n5,9\n6,1\n9,2\n10,9\n")["y"], [101, 201])
    assert "only 1 row(s) after the data" in run(line, 1, "t,u\n5,9\n6,1\n")


def test_a_simulation_follows_its_inputs(run):
    table = run(f"sample driven.json --inputs - {KEYS} --draws 2 --seed 0", stdin=PLANS["by id and time"][0])
    assert table[["id", "draw", "t"]][6:10].to_numpy().tolist() == [["q", 0, 5], ["q", 0, 6], ["q", 1, 5], ["q", 1, 6]]
    assert len(table) == 12 and table["y"].is_unique
    assert_allclose(table["y"], 100 * table["u"], atol=15)


@pytest.mark.parametrize(
    ("line", "stdin", "message"),
    [
        ("forecast driven.json panel.csv {} -n 2", "", "Give --inputs for the new rows"),
        ("forecast driven.json panel.csv {} -n 2 --inputs -", "t,u\n5,1\n6,1\n8,1\n", "no row at the time 7"),
        ("forecast driven.json panel.csv {} -n 1 --inputs -", "id,t,u\np,6,1\n", "no rows for the sequence 'q'"),
        ("forecast driven.json panel.csv {} -n 1 --inputs -", "t,u\n2025-01-01,1\n", "both be dates"),
        ("forecast driven.json panel.csv {} -n 1 --inputs -", "t,v\n6,1\n", "no column 'u'"),
        ("forecast driven.json panel.csv {} -n 1 --inputs -", "t,u\n5,\n6,1\n", "'u' is missing"),
        ("forecast driven.json - {} -n 1 --inputs -", "", "Only one table"),
        ("forecast hmm.json panel.csv {} -n 1 --inputs -", "u\n1\n", "has no inputs"),
        ("sample driven.json --inputs - -n 3", "u\n1\n2\n", "--steps is 3"),
        ("sample driven.json --given panel.csv --inputs -", "u\n1\n", "--given and --steps"),
        ("smooth sum.json panel.csv {} --variables trend", "", "'trend'; this result has 'state', "),
        ("smooth sum.json panel.csv {} --known seen", "", "--known does not apply"),
        ("smooth hmm.json panel.csv {} --per-sequence", "", "--variables"),
        ("residuals hmm.json panel.csv {} --auxiliary", "", "an HMM, which has no auxiliary"),
    ],
)
def test_mistakes_are_named(run, line, stdin, message):
    assert message in run(line.format(KEYS), 1, stdin)
