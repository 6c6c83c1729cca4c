"""Headers, dates and labels as other programs write them."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal, assert_equal

import undertow as ut
from undertow.cli import main

DAYS = pd.date_range("2025-02-03", periods=6, name="Date")
VALUES = np.arange(24).reshape(6, 4) + 0.5
BODY = "".join(f"{day:%F},{a},{b}\n" for day, (a, b, *_) in zip(DAYS, VALUES, strict=True))


def read(text, **options):
    return ut.read_table(io.BytesIO(text.encode()), **options)


@pytest.mark.parametrize(
    ("levels", "names"),
    [
        ([["Close", "Open"], ["AB"]], ["Close", "Open"]),
        ([["AB"], ["Close", "Open"]], ["Close", "Open"]),
        ([["Close"], ["AB"]], ["Close"]),
        ([["Close"], ["AB", "CD"]], ["AB", "CD"]),
        ([["Close"], ["7203.T", "0700.HK"]], ["7203.T", "0700.HK"]),
        ([["Close", "Open"], ["AB", "CD"]], ["Close AB", "Close CD", "Open AB", "Open CD"]),
    ],
)
def test_names_of_two_levels(levels, names):
    frame = pd.DataFrame(VALUES[:, : len(names)], DAYS, pd.MultiIndex.from_product(levels, names=["Price", "Ticker"]))
    data = read(frame.to_csv(), time="Date")
    assert list(data.names) == names
    assert_array_equal(data.numbers(), frame)


@pytest.mark.parametrize(
    "text",
    [
        "Series,Description,Source\nA,Sales of anything,Survey\n,,\nFrequency: Daily,,\nday,a,b\n" + BODY,
        "Station,Upper ford,North\nHeight,120,m\n\nday,a,b\n" + BODY,
        "lat,lon,height,zone,offset,name,source\n1.5,2.5,3,GMT,0,x,y\n\nday,a,b\n" + BODY,
        "day,a,b\nUTC,,\n" + BODY,
        "day,a,b\n,m,m\n" + BODY,
        ",Gauges,Gauges\nday,a,b\n" + BODY,
        "day,a,b\n" + BODY.replace("\n", ",\n"),
        "day,a,b\n" + BODY + "\nSource: the survey\n* provisional\n",
        "day,a,b\n" + BODY + ",,\nSource: the survey,,\n",
        '"day","a","b"\n' + "".join(f'"{i}",{line}\n' for i, line in enumerate(BODY.split())),
        '"day" "a" "b"\n' + "".join(f'"r{i}" {line.replace(",", " ")}\n' for i, line in enumerate(BODY.split())),
    ],
)
def test_the_names_are_above_the_rows_that_agree(text):
    data = read(text, time="day")
    assert_array_equal(data.numbers(["a", "b"]), VALUES[:, :2])
    assert_array_equal(data.index.times, DAYS)


@pytest.mark.parametrize(
    ("text", "header", "first"),
    [
        ("day,a,b\nUTC,m,kg\n" + BODY, 1, 0.5),
        ("Export,of,gauges\nday,a,b\n" + BODY, 2, 0.5),
        ("a,b\n1,0.5,3\n2,1.5,4\n", 1, 0.5),
        ("a\n-\n0.5\n2\n3\n", 1, 0.5),
        ("a\nkg\n0.5\n2\n3\n", 1, 0.5),
    ],
)
def test_a_doubtful_header_is_settled_by_its_line(text, header, first):
    with pytest.raises(ut.UndertowError, match=f"header={header}"):
        read(text)
    assert read(text, header=header)["a"][0] == first


def test_a_sheet_of_notes_is_passed_over():
    file = io.BytesIO()
    with pd.ExcelWriter(file, engine="xlsxwriter") as book:
        pd.DataFrame({"Series": ["Sales of anything"]}).to_excel(book, sheet_name="README", index=False)
        pd.DataFrame({"a": [1.5, 2]}).to_excel(book, sheet_name="Monthly", index=False)
    assert ut.read_table(io.BytesIO(file.getvalue()))["a"].tolist() == [1.5, 2]


def test_cells_lined_up_with_spaces_are_not_one_column():
    with pytest.raises(ut.UndertowError, match="lined up with spaces"):
        read(" t     y\n 9   1.5\n10  12.5\n")


def test_a_first_row_of_data_is_never_taken_for_names():
    text = "ann,1.5\nbob,2.5\ncy,3.5\n"
    with pytest.raises(ut.UndertowError, match="header=0"):
        read(text)
    assert len(read(text, header=0)["column2"]) == 3


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("y\n1\nwet\n2\n3\n4\n", ["1", "wet", "2", "3", "4"]),
        ("y\nNA\nwet\n2\n3\n4\n", [None, "wet", "2", "3", "4"]),
        ("y\n?\n1\n2\n", [np.nan, 1, 2]),
        ("y\n3+\n1\n3+\n1\n2\n1\n2\n", ["3+", "1", "3+", "1", "2", "1", "2"]),
        ("x,y\n1,ca. 5\n2,6\n3,7\n", ["ca. 5", "6", "7"]),
        ("id,y\nann,\nbob,6\ncy,7\n", [np.nan, 6, 7]),
        ("y,2001,2002\nann,5,6\nbob,6,7\n", ["ann", "bob"]),
        ("x y\n1.5 2\n2.5 3\n", [2, 3]),
        ("# x y\n1.5 2\n2.5 3\n", [2, 3]),
        ("y\n1\n:\n3\n", [1, np.nan, 3]),
        ("y\ncafe\u0301\ncafé\n", ["café", "café"]),
    ],
)
def test_no_row_is_lost(text, column):
    assert_equal(read(text)["y"].tolist(), column)


@pytest.mark.parametrize(
    ("cell", "day"), [("2021M03", "2021-03-01"), ("2021M03D09", "2021-03-09"), ("2021-W01", "2021-01-04")]
)
def test_the_periods_of_statistical_offices(cell, day):
    assert read(f"t,y\n{cell},1\n", time="t").index.times[0] == np.datetime64(day)


@pytest.mark.parametrize(("spelling", "dates"), [("%d-%b-%y", None), ("%m/%d/%y", "month-first"), ("%y.%m", "%y.%m")])
@pytest.mark.parametrize(("first", "last"), [(1965, 1972), (1947, 2024), (1955, 1960), (1998, 2003)])
@pytest.mark.parametrize("order", [1, -1])
def test_two_digit_years_keep_their_order(spelling, dates, first, last, order):
    days = pd.date_range(str(first), str(last), freq="YS")
    text = "t,y\n" + "".join(f"{day:{spelling}},{day.year}\n" for day in days[::order])
    data = read(text, time="t", dates=dates)
    assert_array_equal(data.index.times, days)
    assert_array_equal(data.numbers()[:, 0], days.year)


def test_two_digit_years_that_fill_a_century_are_refused():
    with pytest.raises(ut.UndertowError, match="two digits"):
        read("t,y\n" + "".join(f"01-Jan-{year % 100:02},1\n" for year in range(1910, 2010, 10)), time="t")


def test_a_rare_spelling_of_a_label_is_that_label():
    data = ut.Sequences({"sky": ["Dry", "wet.", *["dry", "wet"] * 10], "gene": ["Aa", *["AA"] * 21]})
    assert data.labels("sky") == ("dry", "wet")
    assert data.codes("sky", data.labels("sky")).tolist() == [0, 1] * 11
    assert data.labels("gene") == ("AA", "Aa")


def test_several_columns_tell_sequences_apart(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = "t,site,depth,y\n1,a,1.1,0\n1,a,1.10,1\n1,b,1.1,2\n2,a,1.1,3\n"
    (tmp_path / "in.csv").write_text(text)
    data = read(text, by=["Site", "depth"], time="t")
    assert data.index.ids.tolist() == [("a", "1.1"), ("a", "1.10"), ("b", "1.1")]
    model = ut.HMM([1], [[1]], ut.Gaussian([0], 1))
    model.save("model.json")
    for large in (False, True):
        monkeypatch.setattr("undertow.tables.read.is_large", lambda path, large=large: large)
        assert main(["score", "model.json", "in.csv", "--by", "site", "depth", "--time", "t"]) == 0
        scores = pd.read_csv(io.StringIO(capsys.readouterr().out))
        assert list(scores) == ["site", "depth", "log_likelihood"]
        expected = model.log_likelihood([[0, 3], [1], [2]], per_sequence=True)
        assert scores["log_likelihood"].tolist() == pytest.approx(expected)
