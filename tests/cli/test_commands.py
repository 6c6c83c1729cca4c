import io
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import undertow as ut
from undertow.cli import COMMANDS, main

PROGRAM = [sys.executable, "-m", "undertow"]
SMOOTHED = [0.8673, 0.8204, 0.3075, 0.8204, 0.8673]  # Russell and Norvig's umbrella
WEEK = "day,umbrella\n2024-01-01,yes\n2024-01-02,yes\n2024-01-03,no\n2024-01-04,yes\n2024-01-05,yes\n"
posix = pytest.mark.skipif(os.name != "posix", reason="pipes and signals")


def umbrella(states=("yes", "no"), seen=("yes", "no")):
    rain = ut.Categorical([[0.7, 0.3], [0.3, 0.7]], states)
    return ut.DBN(
        {
            "rain": ut.Node(rain, ["rain[t-1]"], initial=ut.Categorical([0.5, 0.5])),
            "umbrella": ut.Node(ut.Categorical([[0.9, 0.1], [0.2, 0.8]], seen), ["rain"]),
        }
    )


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    umbrella().save("dbn.json")
    ut.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], ut.Gaussian([0, 3], [1, 2])).save("hmm.json")
    Path("week.csv").write_text(WEEK)
    Path("panel.csv").write_text("id,t,y\n007,2,0.5\n007,1,3.5\nb,1,-1\nb,4,2\n")


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        assert main(line.split()) == status
        out, err = capsys.readouterr()
        assert not (out if status else err)
        return err if status else out

    return run


def frame(text):
    table, spelled = pd.read_csv(io.StringIO(text)), pd.read_csv(io.StringIO(text), dtype=str)
    exact = {name: spelled[name].astype(float) for name in table.select_dtypes(float)}  # pandas 2 drops digits
    return table.assign(**exact)


def test_smooth_writes_times_then_probabilities(run):
    table = frame(run("smooth dbn.json week.csv --time day --method interface"))
    assert list(table)[:3] == ["day", "rain=yes", "rain=no"]
    assert table["day"][0] == "2024-01-01"
    assert_allclose(table["rain=yes"], SMOOTHED, atol=5e-5)


@pytest.mark.parametrize(("verb", "arguments"), [("smooth", ()), ("filter", ()), ("decode", ()), ("forecast", (2,))])
def test_commands_equal_the_library(run, verb, arguments):
    data = ut.Sequences({"id": ["007", "007", "b", "b"], "t": [2, 1, 1, 4], "y": [0.5, 3.5, -1, 2]}, "id", "t", 1)
    expected = getattr(ut.load("hmm.json"), verb)(data, *arguments).columns()
    table = frame(run(f"{verb} hmm.json panel.csv --by id --time t --step 1" + " --steps 2" * len(arguments)))
    assert list(table) == list(expected)
    for name, column in expected.items():
        assert_array_equal(table[name], column)


def test_score_gives_each_sequence(run):
    table = frame(run("score hmm.json panel.csv --by id --columns y"))
    assert table["id"].tolist() == ["007", "b"]
    assert table["log_likelihood"][1] == pytest.approx(ut.load("hmm.json").log_likelihood([-1, 2]))


def test_a_sample_can_be_piped_back(run, monkeypatch):
    drawn = run("sample hmm.json --steps 9 --seed 3")
    expected = ut.load("hmm.json").sample(9, rng=3)
    assert_array_equal(frame(drawn)["observation"], expected["observation"])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(drawn.encode())))
    assert frame(run("score hmm.json -")).iloc[0, 0] == pytest.approx(ut.load("hmm.json").log_likelihood(expected))


def test_paths_are_drawn_given_data(run):
    table = frame(run("sample dbn.json --given week.csv --time day --draws 400 --seed 0"))
    assert_allclose((table["rain"] == "yes").groupby(table["day"]).mean(), SMOOTHED, atol=0.08)


@pytest.mark.parametrize("name", ["out.csv", "out.TSV", "out.parquet"])
def test_output_files(run, name):
    assert run(f"smooth dbn.json week.csv --time day -o {name}") == ""
    table = ut.read_table(name)
    assert table["day"][0] == np.datetime64("2024-01-01")
    assert_allclose(table["rain=yes"], SMOOTHED, atol=5e-5)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("smoth dbn.json week.csv", 2, "smooth"),
        ("smooth dbn.json", 2, "undertow smooth --help"),
        ("smooth dbn.json absent.csv", 1, "absent.csv: No such file"),
        ("smooth week.csv dbn.json", 1, "not a model file"),
        ("smooth hmm.json panel.csv --by id --time t", 1, '--step "row"'),
        ("smooth hmm.json panel.csv --columns y --method flat", 1, "--method does not apply"),
        ("smooth dbn.json week.csv -o ./week.csv", 1, "is an input"),
        ("smooth dbn.json week.csv -o out.xlsx", 1, ".parquet"),
        ("smooth dbn.json week.csv -o absent/out.csv", 1, "folder"),
        ("smooth dbn.json panel.csv -o week.csv", 1, "No column matches"),
        ("smooth hmm.json panel.csv", 1, "--columns"),
        ("sample dbn.json", 1, "--steps"),
        ("sample dbn.json --steps 3 --by id", 1, "--given"),
    ],
)
def test_mistakes_get_a_message_and_harm_no_file(run, line, status, message):
    assert message in run(line, status)
    assert Path("week.csv").read_text() == WEEK
    assert len(os.listdir()) == 4


@pytest.mark.filterwarnings("default")
def test_a_warning_is_a_plain_message(capsys, monkeypatch):
    monkeypatch.setattr("undertow.cli.commands.files.check_output", lambda *_: warnings.warn("Look.", stacklevel=1))
    assert main(["info", "hmm.json"]) == 0
    assert capsys.readouterr().err == "undertow: Warning: Look.\n"


def test_labels_stay_text_in_a_spreadsheet(run):
    umbrella(states=["=1+1", "-2"]).save("dbn.json")
    run("decode dbn.json week.csv -o path.csv")
    assert pd.read_csv("path.csv")["rain"].tolist()[1:3] == ["'=1+1", "-2"]
    assert ut.read_table("path.csv")["rain"].tolist()[1:3] == ["=1+1", "-2"]


def test_a_label_of_the_model_is_never_read_as_missing(run):
    umbrella(seen=["yes", "NA"]).save("dbn.json")
    Path("week.csv").write_text(WEEK.replace("no", "NA"))
    assert_allclose(frame(run("smooth dbn.json week.csv"))["rain=yes"], SMOOTHED, atol=5e-5)


@pytest.mark.parametrize("verb", ["smooth", "decode"])
def test_a_terminal_gets_a_summary_with_labels_as_text(run, monkeypatch, verb):
    umbrella(states=["[/bold]:cat:", "\x1b[2J"]).save("dbn.json")
    Path("long.csv").write_text("umbrella\n" + "yes\n" * 50 + "no\n" * 50)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = run(f"{verb} dbn.json long.csv")
    assert "100 rows" in shown and "[/bold]:cat:" in shown and r"\x1b[2J" in shown
    assert len(shown.splitlines()) < 30


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(run, command):
    assert f"undertow {command} " in run(f"{command} --help").partition("Usage")[2].split("\n", 1)[1]


def test_help_imports_no_engine():
    script = "import sys, undertow.cli; undertow.cli.main(['--help']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert "cyclopts" in loaded and not {"numba", "duckdb"} & set(loaded)


@posix
@pytest.mark.parametrize(("stop", "status"), [("close", 141), ("interrupt", 130)])
def test_a_closed_pipe_and_ctrl_c_are_quiet(stop, status):
    line = [*PROGRAM, "sample", "hmm.json", "--steps", "100000"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"state,observation\n"
        if stop == "interrupt":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", status)
