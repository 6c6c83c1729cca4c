"""What `.plot()` draws and what models print."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

import undertow as ut
from undertow.cli import main

EXAMPLES = Path(__file__).parents[1] / "examples"
HMM = ut.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], ut.Gaussian([0, 5], 1), labels=["_calm", "$5 <b>$"])
VALUES = np.array([0.1, -0.3, 5.2, 4.9, np.nan, 5.5, 0.2])


@pytest.fixture(autouse=True)
def _close_figures():
    plt.switch_backend("agg")
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


def covers(shading, x, y):
    return any(path.contains_point((x, y)) for path in shading.get_paths())


def test_data_are_shaded_by_the_decoded_state():
    ax = HMM.decode(VALUES).plot()
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), VALUES)
    assert [covers(ax.collections[1], row, 0.5) for row in range(7)] == [0, 0, 1, 1, 1, 1, 0]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["_calm", r"\$5 <b>\$"]


def test_probabilities_are_stacked_on_the_callers_axes():
    _, ax = plt.subplots()
    posterior = HMM.smooth(VALUES)
    assert posterior.plot(ax=ax) is ax
    height = posterior.probs[4, 0]
    assert covers(ax.collections[0], 4, 0.9 * height) and covers(ax.collections[1], 4, 1.1 * height)
    assert len(posterior.plot().figure.axes) == 2


def test_a_forecast_band_follows_the_data():
    forecast = HMM.forecast([VALUES[:2], VALUES], 3)
    ax = forecast.plot("observation", sequence=1, level=0.5)
    assert ax.lines[0].get_xdata().tolist() == [7, 8, 9]
    top = forecast["observation"].interval(0.5)[1][4, 0]
    assert covers(ax.collections[0], 8, top - 0.01) and not covers(ax.collections[0], 8, top + 0.01)
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), VALUES)


@pytest.mark.parametrize("times", [None, np.arange(7) * 0.5, np.arange("2020-01", "2020-08", dtype="M8[M]")])
@pytest.mark.parametrize("rows", [1, 7])
def test_every_result_draws_on_every_kind_of_time(times, rows):
    data = ut.Sequences(VALUES[:rows], time=None if times is None else times[:rows])
    for result in (HMM.filter(data), HMM.decode(data), HMM.forecast(data, 2), HMM.sample(given=data), HMM.sample(rows)):
        assert all(ax.collections or ax.lines for ax in result.plot().figure.axes)


def test_the_graph_has_every_arc_and_the_history_every_pass():
    dbn = ut.load(EXAMPLES / "seattle-dbn.json")
    arrows = [text for text in dbn.plot().texts if getattr(text, "arrow_patch", None)]
    assert len(arrows) == sum(map(len, dbn.parents.values()))
    fit = HMM.fit(HMM.sample(200, rng=0))
    np.testing.assert_array_equal(fit.plot().lines[0].get_ydata(), fit.history)


def test_mistakes_and_a_missing_extra_are_explained(monkeypatch):
    with pytest.raises(ut.UndertowError, match="no sequence 1"):
        HMM.smooth(VALUES).plot(sequence=1)
    with pytest.raises(ut.UndertowError, match="2 panel"):
        HMM.smooth(VALUES).plot(ax=plt.subplots(3)[1])
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ut.UndertowError, match=r'pip install "\.\[plot\]"'):
        HMM.plot()


def test_the_plot_command(tmp_path, capsys):
    files = [str(EXAMPLES / name) for name in ("seattle-dbn.json", "seattle-weather.csv")]
    assert main(["plot", *files, "--time", "date", "--show", "decode", "-o", str(tmp_path / "a.svg")]) == 0
    assert "unsettled" in (tmp_path / "a.svg").read_text()
    assert main(["plot", files[0], "-o", str(tmp_path / "b.png")]) == 0
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")
    assert main(["plot", *files, "--show", "forecast", "-o", str(tmp_path / "c.png")]) == 1
    assert "--steps" in capsys.readouterr().err


def test_models_print_as_tables_and_labels_stay_text():
    assert repr(HMM).splitlines()[-3:] == ["state    mean  sd", "_calm       0   1", "$5 <b>$     5   1"]
    fit = HMM.fit(VALUES, max_iter=1)
    for shown in (HMM, HMM.smooth(VALUES), fit, fit.summary()):
        assert "<table>" in shown._repr_html_() and "<b>" not in shown._repr_html_()
    assert repr(ut.local_level()).endswith("labels: level\n\nfixed: transition, observation")
    large = ut.HMM(np.full(300, 1 / 300), np.eye(300), ut.Poisson(np.arange(300)))
    assert len(repr(large)) < 4000
