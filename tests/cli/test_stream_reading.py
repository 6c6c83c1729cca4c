"""`undertow stream` reads what `undertow filter` reads, whether it comes at once or a line at a time."""

import io
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import undertow as ut
from undertow.cli import main

SLOW = [[0.9, 0.1], [0.2, 0.8]]
SKY = ut.Categorical([[0.7, 0.3], [0.4, 0.6]], labels=["grêle", "=dry"])
MODEL = ut.HMM([0.5, 0.5], SLOW, {"y": ut.Gaussian([0, 1500], 900), "sky": SKY}, labels=["α", "β"])
CLEAN = "t,y,sky\n2025-01-30,-2.5,grêle\n2025-01-31,,=dry\n2025-02-01,1234,=dry\n2025-02-02,7.25,grêle\n"
ROWS = {"y": [-2.5, None, 1234, 7.25], "sky": ["grêle", "=dry", "=dry", "grêle"]}


class Trickle(io.BytesIO):
    def read1(self, size=-1):
        return self.readline()


@pytest.fixture(params=[io.BytesIO, Trickle])
def stream(request, tmp_path, monkeypatch, capsys):
    def run(text, *options, model=MODEL, command=("stream",)):
        model.save(tmp_path / "model.json")
        content = request.param(text.encode(errors="surrogateescape"))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(content, "cp1252"))
        status = main([command[0], str(tmp_path / "model.json"), *command[1:], *options])
        out, run.error = capsys.readouterr()
        return pd.read_csv(io.StringIO(out)).drop(columns="log_score", errors="ignore") if status == 0 else None

    return run


FORMS = {
    "clean": CLEAN,
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n").rstrip(),
    "apostrophes": CLEAN.replace("=", "'="),
    "separate accents": CLEAN.replace("ê", "e\u0302"),
    "European": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234").replace("-2,", "−2,"),
    "thousands": CLEAN.replace("1234", '"1,234"'),
    "tabs": CLEAN.replace(",", "\t"),
    "title and notes": "Weather log\n\n" + CLEAN + "\nSource: the roof\n",
    "joined": CLEAN.replace("2025-02-01", ",,\n  \nt,y,sky\n2025-02-01"),
    "dash": CLEAN.replace(",,", ", - ,"),
    "day first": CLEAN.replace("2025-01-30", "30/01/2025")
    .replace("2025-01-31", "31/01/2025")
    .replace("2025-02-01", "01/02/2025")
    .replace("2025-02-02", "02/02/2025"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_answer(stream, form):
    answer = stream(FORMS[form], "--time", "t")
    assert list(answer) == ["t", "state=α", "state=β"]
    assert_allclose(answer.iloc[:, 1:], MODEL.filter(ROWS).probs)


@pytest.mark.parametrize(
    ("times", "step"),
    [([1, 2, 5, 6], "1"), ([0.5, 1, 2.5, 3], "0.5"), (["2024-12", "2025-01", "2025-04", "2025-05"], "1mo")],
)
def test_a_gap_is_counted_as_in_a_file(stream, times, step):
    text = pd.DataFrame({"t": times} | ROWS).to_csv(index=False)
    assert stream(text, "--time", "t") is None
    assert "Line 4: The times are unevenly spaced" in stream.error
    options = "--time", "t", "--step", step
    live, whole = stream(text, *options), stream(text, *options, command=("filter", "-"))
    assert len(live) == 6
    assert live["t"][2:4].tolist() == whole["t"][2:4].tolist()
    assert_allclose(live.iloc[:, 1:], whole.iloc[:, 1:])
    assert_allclose(stream(text, "--time", "t", "--step", "row").iloc[:, 1:], MODEL.filter(ROWS).probs)


def test_no_row_waits_for_the_next(tmp_path, monkeypatch, capsys):
    answered = []

    class Watched(Trickle):
        def read1(self, size=-1):
            answered.append(capsys.readouterr().out.count("\n"))
            return super().read1()

    ut.local_level(1.0, 1.0).save(tmp_path / "model.json")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Watched(b"Log\n\nt,y\n1,\n2,5\n3,6\n")))
    assert main(["stream", str(tmp_path / "model.json"), "--time", "t"]) == 0
    assert answered == [0, 0, 0, 0, 2, 1, 1]


def test_missing_words_can_be_given(stream):
    answer = stream(CLEAN.replace(",,", ",-999,"), "--missing=-999")
    assert_allclose(answer, MODEL.filter(ROWS).probs)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("t,y,sky\n2,1,grêle\n1,1,grêle\n", ["--time", "t", "--step", "row"], "Line 3: The time 1 is not after 2"),
        ("t,y,sky\n01/02/2025,1,grêle\n", ["--time", "t", "--bad-cells", "missing"], "--dates"),
        ("y;sky\n1.234;grêle\n", [], "--decimal"),
        ("y,sky\n1,grêle\n,\n2,grêle\n", [], "--empty-rows"),
        (CLEAN + "Total,1238.75,\n", [], "Line 6 is a total"),
        ("y,sky\n1,gr\udceale\n", [], "UTF-8"),
        ('{"y": 1}\n', [], "must be CSV"),
        (CLEAN, ["--step", "1d"], "needs times"),
    ],
)
def test_doubts_stop_the_stream(stream, text, options, message):
    assert stream(text, *options) is None
    assert message in stream.error


def test_bad_cells_can_count_as_missing(stream):
    text = 't,y,sky\n1,5,grêle\n2,ERR,sleet\n3,inf,=dry\n4,"1\nfive,1,=dry\n6,9,gr\udcffle\n'
    options = "--time", "t", "--step", "1"
    assert stream(text, *options) is None
    assert "Line 3: column 'y' is 'ERR'" in stream.error
    answer = stream(text, *options, "--bad-cells", "missing")
    rows = {"y": [5, None, None, None, None, 9], "sky": ["grêle", None, "=dry", None, None, None]}
    assert_allclose(answer.iloc[:, 1:], MODEL.filter(rows).probs)
    assert [line.split()[2].rstrip(":") for line in stream.error.splitlines()] == list("334567")


@pytest.mark.parametrize(
    ("model", "bad"), [(ut.local_level(1.0, 1.0), "x"), (ut.HMM([0.5, 0.5], SLOW, ut.Poisson([1, 5])), "-3")]
)
def test_a_value_that_the_model_refuses_is_a_bad_cell(stream, model, bad):
    answer = stream(f"y\n2\n{bad}\n4\n", "--bad-cells", "missing", model=model)
    assert_allclose(answer, model.filter(np.array([2, np.nan, 4])).to_frame())
    assert "Line 3" in stream.error


def test_a_continuous_model_reads_dates(stream):
    model = ut.constant_velocity(1, 0.1)
    text = "car,lane,t,x\na,1,13/01/2025 10:00:00,0\na,2,13/01/2025 10:00:01,5\na,1,13/01/2025 10:00:07,14\n"
    answer = stream(text, "--by", "car", "lane", "--time", "t", model=model)
    assert answer.iloc[2, 5] == pytest.approx(2)
