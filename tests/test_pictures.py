"""What `.plot()` draws and what models print."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from matplotlib.dates import date2num
from scipy import stats

import undertow as ut
from undertow.cli import main

EXAMPLES = Path(__file__).parents[1] / "examples"
HMM = ut.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], ut.Gaussian([0, 5], 1), labels=["_calm", "$5 <b>$"])
VALUES = np.array([0.1, -0.3, 5.2, 4.9, np.nan, 5.5, 0.2])


@pytest.fixture(autouse=True)
def _close_figures():
    plt.switch_backend("agg")
    yield
    for number in plt.get_fignums()[-2:]:
        plt.figure(number).canvas.draw()
    plt.close("all")


def covers(shading, x, y):
    return any(path.contains_point((x, y)) for path in shading.get_paths())


def names(ax):
    return [each.get_ylabel() for each in ax.figure.axes]


def words(ax):
    return " ".join(text.get_text() for each in ax.figure.axes for text in each.texts).replace("\n", " ")


def arcs(ax):
    """Each arrow of a graph, as the names at its ends and the heading of the column that it leaves."""
    texts = {tuple(text.get_position()): text.get_text() for text in ax.texts if text.get_text()}
    arrows = [text for text in ax.texts if getattr(text, "arrow_patch", None)]
    return {(texts[tuple(each.xyann)], texts.get((each.xyann[0], 0.7)), texts[tuple(each.xy)]) for each in arrows}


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


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo", "America/New_York"])
def test_a_forecast_goes_on_by_working_days(zone):
    days = pd.bdate_range("2024-03-04", periods=33, tz=zone)
    series = pd.Series(np.arange(30.0), days[:30]).drop(days[7])  # a holiday
    ax = ut.local_level().forecast(series, 3).plot()
    np.testing.assert_allclose(date2num(ax.lines[0].get_xdata()), date2num(days[30:]), rtol=0, atol=0.05)
    assert ax.get_xlim()[0] == pytest.approx(date2num(days[0]), abs=1) and "approximate" in words(ax)


def test_a_forecast_after_uneven_rows_goes_on_at_their_pace():
    ax = HMM.forecast(ut.Sequences(VALUES[:4], time=[100, 101, 107, 109], step="row"), 2).plot()
    assert ax.lines[0].get_xdata().tolist() == [112, 115]


def test_a_structural_model_shows_its_signal_its_components_and_its_forecast():
    model, data = ut.local_trend() + ut.seasonal(4), {"sales": np.arange(24.0) + np.tile([3, 0, -1, -2], 6)}
    posterior = model.smooth(data)
    ax = posterior.plot()
    assert names(ax) == ["sales", "level", "slope", "season"]
    for each, name in zip(ax.figure.axes, ["observation", "level", "slope", "season"], strict=True):
        np.testing.assert_array_equal(each.lines[0].get_ydata(), posterior[name].mean[:, 0])
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), data["sales"])
    ax = model.forecast(data, 4).plot()
    assert names(ax) == ["sales"] and "Not shown: level, slope, season." in words(ax)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [27, 25, 25, 25])
    ax = ut.local_level().smooth(data).plot()
    assert names(ax) == ["sales"] and "Not shown: level (the same as above)." in words(ax)


def test_predictions_lie_over_the_data_once_the_diffuse_start_is_past():
    ax = ut.local_level(1, 1).predict([4.0, 7.0, 5.0]).plot()
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [np.nan, 4, 6])
    assert covers(ax.collections[0], 1.001, 4 + 1.95 * 3**0.5) and not covers(ax.collections[0], 1.001, 4 + 2 * 3**0.5)
    assert ax.lines[1].get_ydata().tolist() == [4, 7, 5]


def test_simulated_futures_are_those_of_the_chosen_sequence():
    futures = HMM.sample(3, given=[VALUES, VALUES[:4]], draws=200, rng=0)
    paths = futures["observation"].reshape(2, 200, 3)[1]
    top, bottom = futures.plot(sequence=1, level=0.5).figure.axes
    assert top.lines[0].get_xdata().tolist() == [4, 5, 6]
    np.testing.assert_allclose([line.get_ydata() for line in top.lines[:3]], [paths.mean(axis=0), *paths[:2]])
    high = np.quantile(paths[:, 1], 0.75)
    assert covers(top.collections[0], 5, high - 0.01) and not covers(top.collections[0], 5, high + 0.01)
    calm = (futures["state"].reshape(2, 200, 3)[1, :, 1] == "_calm").mean()
    assert covers(bottom.collections[0], 5, calm - 0.01) and covers(bottom.collections[1], 5, calm + 0.01)


def test_a_picture_does_not_depend_on_what_else_read_the_data():
    data = ut.Sequences({"other": VALUES + 1, "y": VALUES})
    HMM.replace(column="other").smooth(data)
    assert names(HMM.replace(column="y").smooth(data).plot()) == ["y", "P(state)"]


def test_panels_that_are_left_out_are_named():
    wide = ut.LinearGaussian(0.5 * np.eye(10), 1, np.ones((1, 10)), 1).smooth(VALUES)
    ax = wide.plot()
    assert len(ax.figure.axes) == 8 and "Not shown: state_7, state_8, state_9." in words(ax)
    assert len(wide.plot("state", data=False).figure.axes) == 10
    columns = ut.HMM([1], [[1]], dict.fromkeys("abcde", ut.Gaussian([0], 1)))
    assert "Not shown: d, e." in words(columns.decode(dict.fromkeys("abcde", VALUES)).plot())


def test_numbers_that_stand_for_labels_or_angles_are_not_joined_by_lines():
    model = ut.HMM([1], [[1]], {"grade": ut.Categorical([[0.5, 0.5]], [3, 7]), "turn": ut.VonMises([0], 1)})
    grade, turn = model.decode({"grade": [7, 3], "turn": [3.0, -3.0]}).plot().figure.axes
    assert [label.get_text() for label in grade.get_yticklabels()] == ["3", "7"]
    assert grade.lines[0].get_linestyle() == turn.lines[0].get_linestyle() == "None"


def test_in_continuous_time_nothing_is_drawn_across_a_gap():
    data = ut.Sequences([0.0, 0.1, 0.2, 0.1, 5.0], time=[0, 1, 2, 3, 100])
    chain = HMM.replace(transition=ut.Rates([[0, 0.1], [0.1, 0]]))
    for ax in (chain.smooth(data).plot("state", data=False), chain.decode(data).plot()):
        drawn = [[covers(area, time, 0.5) for area in ax.collections] for time in (1.4, 10, 90, 100)]
        assert drawn == [[True, False], [False, False], [False, False], [False, True]]
    posterior = ut.local_level(continuous=True).smooth(data)
    band, lone = posterior.plot().collections
    assert covers(band, 1.5, 0.1) and not any(covers(band, 50, height) for height in range(6))
    np.testing.assert_allclose(
        lone.get_segments()[0][:, 1], np.ravel([end[4] for end in posterior["level"].interval()])
    )


def panel(ids):
    """Sequence k stays in the first state for k + 1 rows, and then moves to the second."""
    rows = len(ids) + 1
    values = 5.0 * (np.arange(rows) > np.arange(len(ids))[:, None])
    return HMM.decode(ut.Sequences({"who": np.repeat(ids, rows), "y": values.ravel()}, by="who"))


@pytest.mark.parametrize(
    ("ids", "sequence", "position"),
    [
        (["a", "b", "c"], "b", 1),
        ([1, 2, 3], 2, 2),
        ([1, 2, 3], "2", 1),
        ([70, 80, 90], 90, 2),
        (["a", "all"], "all", 1),
    ],
)
def test_a_sequence_is_chosen_by_position_or_by_id(ids, sequence, position):
    ax = panel(ids).plot(sequence=sequence)
    assert (ax.lines[0].get_ydata() == 0).sum() == position + 1
    assert ax.get_title("left").endswith(str(ids[position])) and f"1 of {len(ids)} sequences" in words(ax)


@pytest.mark.parametrize("sequence", [3, -1, "d", True, 0.5, [], None])
def test_a_sequence_that_is_not_there_or_not_clear_is_refused(sequence):
    with pytest.raises(ut.UndertowError, match="sequence"):
        panel([1, 2, 3]).plot(sequence=sequence)


def test_a_few_sequences_stand_apart_and_many_make_a_carpet():
    few = panel(["a", "b", "c"]).plot(sequence="all").figure.axes
    assert [(ax.get_title("left"), (ax.lines[0].get_ydata() == 0).sum()) for ax in few] == [
        ("a", 1),
        ("b", 2),
        ("c", 3),
    ]
    lines, carpet, shares = panel(list("abcdefghi")).plot(sequence="all").figure.axes
    assert len(lines.collections[0].get_segments()) == 9
    assert [label.get_text() for label in carpet.get_yticklabels()] == list("abcdefghi")
    image = carpet.images[0].get_array()
    np.testing.assert_allclose((image == image[0, 0]).all(axis=2).mean(axis=1), np.arange(1, 10) / 10)
    assert covers(shares.collections[0], 3.003, 6 / 9 - 0.01) and covers(shares.collections[1], 3.003, 6 / 9 + 0.01)


def test_a_state_that_is_known_on_some_rows_is_still_drawn():
    model, data = HMM.replace(column="y"), {"y": VALUES, "truth": ["_calm"] + [None] * 6}
    assert names(model.smooth(data, known="truth").plot()) == ["y", "truth", "P(truth)"]
    assert covers(model.decode(data, known="truth").plot().collections[1], 3, 0.5)


def test_a_column_called_state_does_not_hide_the_hidden_state():
    model = HMM.replace(emission={"state": ut.Categorical([[0.9, 0.1], [0.1, 0.9]], ["low", "high"])})
    data = ut.Sequences({"who": np.arange(20) // 2, "state": ["low", "high"] * 10}, by="who")
    assert names(model.smooth(data).plot(sequence="all")) == ["state", "likeliest state", "share of state"]


def test_a_long_line_and_its_band_keep_their_extremes_and_their_gaps():
    values = np.random.default_rng(0).normal(size=100_000)
    values[[777, 54_321]], values[::10], values[20_000:21_000] = (9, -8), np.nan, np.nan
    rows, drawn = HMM.decode(values).plot().lines[0].get_data()
    assert len(rows) < 10_000 and {777, 54_321} < set(rows)
    np.testing.assert_array_equal(drawn, values[rows])
    assert np.isnan(drawn[(rows >= 20_000) & (rows < 21_000)]).all() and np.isfinite(drawn[rows > 21_100]).all()
    posterior = ut.local_level(0.01, 1).smooth(values)
    ax, (_, high) = posterior.plot(), posterior["observation"].interval()
    assert covers(ax.collections[0], 20_500, high[20_500, 0] - 0.01)
    assert not covers(ax.collections[0], 20_500, high[20_500, 0] + 0.01)
    assert len(ax.lines[1].get_xdata()) == len(values)


def test_a_decoded_structural_model_shows_its_components():
    model, data = ut.local_trend(1, 0) + ut.seasonal(12), {"sales": np.random.default_rng(0).normal(size=40)}
    ax = model.decode(data).plot()
    assert names(ax) == ["sales", "level", "slope", "season"]
    np.testing.assert_allclose(ax.figure.axes[3].lines[0].get_ydata(), model.smooth(data)["season"].mean[:, 0])


def test_residuals_lie_over_their_band():
    for residuals in (HMM.residuals({"y": VALUES}), ut.local_level().auxiliary_residuals({"y": VALUES})):
        ax = residuals.plot()
        assert ax.get_ylabel() == "residual of y" and ax.patches[0].get_y() == -1.96
        np.testing.assert_array_equal(ax.lines[0].get_ydata(), next(iter(residuals.values())))


def test_a_state_that_is_named_after_a_column_lies_over_it():
    model = ut.LatentForce(ut.so(2), [[0.5], [1.0]], [ut.RBF(2.0)], 0.05, columns=["x", "y"])
    times = np.linspace(0, 2, 8)
    ax = model.smooth(ut.Sequences({"x": np.cos(times), "y": np.sin(times)}, time=times)).plot("state")
    assert names(ax) == ["x", "y"]
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), np.cos(times))


def test_each_simulated_future_follows_its_own_sequence():
    futures = HMM.sample(2, given=[VALUES, VALUES[:4]], draws=3, rng=0).split()
    assert [future.plot().lines[0].get_xdata()[0] for future in futures] == [7, 7, 7, 4, 4, 4]


def test_long_names_and_many_states_stay_inside_the_picture():
    name, count = "Revenue in $ (millions, $ of 2020), seasonally adjusted at annual rates, north", 20
    model = ut.HMM(np.full(count, 1 / count), np.eye(count), {name: ut.Gaussian(np.arange(count), 1)})
    ax = model.decode({name: VALUES}).plot()
    ax.figure.draw_without_rendering()
    assert ax.yaxis.label.get_window_extent().height < ax.bbox.height and ax.get_ylabel().endswith("north")
    assert ax.get_legend().get_title().get_text() == "state, 6 of 20"


def test_a_node_gets_a_diagram_for_each_state_of_its_other_parents():
    network = ut.load(EXAMPLES / "seattle-dbn.json")
    _, warm = network.plot("transitions", columns="sky").figure.axes
    assert warm.get_title("left").endswith("season = warm")
    table = np.moveaxis(network.nodes["sky"].distribution.probs, network.nodes["sky"].parents.index("season"), 0)
    assert {f"{table[1, 0, 1]:.2g}", f"{table[1, 1, 0]:.2g}"} < {text.get_text() for text in warm.texts}
    coin = ut.Categorical([0.5, 0.5])
    five = ut.DBN({name: ut.Node(ut.Categorical(np.eye(2)), f"{name}[t-1]", coin) for name in "abcde"})
    assert "Not shown: e." in words(five.plot("transitions"))


def test_a_track_is_coloured_by_state():
    data = {"y": VALUES, "east": np.arange(7.0), "north": np.arange(7.0) ** 2}
    path = HMM.replace(column="y").decode(data)
    dots = path.plot(track=["east", "north"]).collections[1]
    np.testing.assert_array_equal(dots.get_offsets(), np.column_stack([data["east"], data["north"]]))
    assert [to_hex(colour) == "#e69f00" for colour in dots.get_facecolors()] == [0, 0, 1, 1, 1, 1, 0]
    with pytest.raises(ut.UndertowError, match="two coordinates"):
        path.plot(track=True)


def test_the_ellipses_of_a_track_hold_the_level():
    points = np.random.default_rng(0).normal(size=(5, 2)).cumsum(axis=0)
    posterior = ut.constant_velocity(2, 1, [[2, 1.2], [1.2, 1]]).smooth(points)
    ax, position = posterior.plot(track=True, level=0.9), posterior["position"]
    np.testing.assert_allclose([line.get_xydata() for line in ax.lines[:2]], [points, position.mean])
    rim = ax.patches[2].get_patch_transform().transform([[1, 0], [0, 1], [0.6, 0.8]]) - position.mean[2]
    np.testing.assert_allclose(np.vecdot(rim, rim @ np.linalg.inv(position.cov[2])), stats.chi2.ppf(0.9, 2))


def test_the_check_shows_densities_quantiles_and_autocorrelation():
    data = ut.Sequences({"id": np.repeat([0, 1], 100), "y": HMM.sample(200, rng=0)["observation"]}, by="id")
    fit = HMM.fit(data)
    density, course, quantiles, memory = fit.plot("check").figure.axes
    law, shares = fit.model.emission, fit.model.smooth(data).probs.mean(axis=0)
    for state in range(2):
        x, height = density.lines[state].get_data()
        np.testing.assert_allclose(height, shares[state] * stats.norm.pdf(x, law.mean[state], law.sd[state]))
    heights, edges, _ = density.patches[0].get_data()
    assert heights @ np.diff(edges) == pytest.approx(1) and density.get_xlabel() == "y"
    (scores,) = fit.model.residuals(data).values()
    np.testing.assert_array_equal(course.lines[0].get_ydata(), scores)
    np.testing.assert_allclose(quantiles.lines[0].get_data(), stats.probplot(scores, fit=False), atol=0.01)
    halves = (scores - scores.mean()).reshape(2, 100)
    expected = [(halves[:, lag:] * halves[:, :-lag]).sum() / (halves**2).sum() for lag in range(1, 26)]
    np.testing.assert_allclose([bar.get_height() for bar in memory.patches], expected)


@pytest.mark.parametrize(
    "law",
    [
        ut.Poisson([2, 9]),
        ut.Poisson([200, 900]),
        ut.Gamma([0.1, 9], [0.1, 9]),
        ut.VonMises([0, 3], [1, 4]),
        ut.MultivariateGaussian([[0, 1], [4, 3]], [np.eye(2), [[1, 0.5], [0.5, 1]]]),
    ],
    ids=["counts", "large counts", "skewed", "angles", "vectors"],
)
def test_the_densities_of_a_right_model_follow_its_histogram(law):
    model = HMM.replace(emission=law)
    ax = model.plot("check", model.sample(5000, rng=0))
    heights, edges, _ = ax.patches[0].get_data()
    curve = np.interp((edges[1:] + edges[:-1]) / 2, *ax.lines[2].get_data())
    assert np.abs(curve - heights).sum() < 0.15 * heights.sum()


def test_every_family_with_residuals_is_checked():
    values = np.random.default_rng(0).normal(size=40)
    for model in (ut.local_level(), HMM.replace(emission=ut.Regression([0, 1], [[0.5], [0]], 1, lags=1))):
        ax = model.plot("check", {"y": values})
        assert ax.get_xlabel() == "residual of y" and len(ax.figure.axes[2].lines[0].get_xdata()) == 39
    days = ut.read_table(EXAMPLES / "seattle-weather.csv", time="date")
    assert "temp_max" in ut.load(EXAMPLES / "seattle-dbn.json").plot("check", days).get_xlabel()
    circle = ut.LatentForce(ut.so(2), [[0.5], [1.0]], [ut.RBF(2.0)], 0.05, ["x", "y"])
    assert circle.plot("check", circle.sample(times=np.arange(30) / 4, rng=0)).get_xlabel().startswith("residual of")


MOVES = ut.Logit([[0, -1], [-1, 0]], [[[0, 0], [2, 1]], [[-1, 0], [0, 0]]], inputs=["depth", "heat"])


def test_covariate_curves_and_their_bands():
    inputs = dict(zip(MOVES.inputs, np.random.default_rng(0).random((2, 400)), strict=True))
    model = ut.HMM([0.5, 0.5], MOVES, {"y": ut.Gaussian([0, 5], 1)})
    data = model.sample(400, inputs=inputs, rng=0)
    settled, first, _ = model.plot("covariates", data, columns="depth", at={"heat": 0.25}).figure.axes
    depth = settled.lines[0].get_xdata()
    assert (depth[0], depth[-1]) == (inputs["depth"].min(), inputs["depth"].max()) and "heat = 0.25" in words(first)
    leaves, returns = stats.logistic.cdf([2 * depth - 0.75, -1 - depth])
    np.testing.assert_allclose(first.lines[1].get_ydata(), leaves)
    np.testing.assert_allclose(settled.lines[1].get_ydata(), leaves / (leaves + returns))
    fit = model.fit(data)
    ax, point = fit.plot("covariates", level=0.8), [[depth[30], inputs["heat"].mean()]]
    high = fit.interval(lambda model: model.stationary(inputs=np.array(point)), 0.8)[2][0, 1]
    assert len(ax.figure.axes) == 6
    assert covers(ax.collections[1], depth[30], high - 0.005) and not covers(ax.collections[1], depth[30], high + 0.005)


def test_the_diagram_has_an_arrow_and_a_number_for_each_move():
    chain = ut.HMM([1, 0, 0], [[0.699, 0.3, 0.001], [0, 0.9999, 0.0001], [0, 0, 1]], ut.Poisson([1, 2, 3]), [*"abc"])
    ax = chain.plot("transitions")
    assert {(start[0], end[0]) for start, _, end in arcs(ax)} == {("a", "b"), ("b", "c")}
    assert all(text in words(ax) for text in ("0.3", "0.0001", "stays 0.9999", "c never left", "Not shown: 1 rare"))
    assert "mean stay 4" in words(HMM.replace(transition=ut.Rates([[0, 0.25], [2, 0]])).plot("transitions"))
    assert "stays 0.50" in words(HMM.replace(transition=MOVES).plot("transitions", at={"depth": 0, "heat": 1}))
    large = ut.HMM(np.full(12, 1 / 12), np.roll(np.eye(12), 1, axis=1), ut.Poisson(np.arange(12)))
    np.testing.assert_array_equal(large.plot("transitions").images[0].get_array(), large.transition)


def test_the_graph_shows_covariates_and_lags():
    sales = ut.Regression([0, 1], np.zeros((2, 3)), 1, inputs=["price[t-1]"], lags=2)
    own = {("state", "t − 1", "state"), ("state", "t", "y"), ("y", "t − 1", "y"), ("y", "t − 2", "y")}
    read = {("depth", "t", "state"), ("heat", "t", "state"), ("price", "t − 1", "y")}
    assert arcs(ut.HMM([0.5, 0.5], MOVES, sales, column="y").plot()) == own | read
    structural = ut.local_level(columns="y", inputs="law", observation_input=[[0]]) + ut.seasonal(12)
    past = {("level", "t − 1", "level"), ("season", "t − 1", "season"), ("season", "t − 11 … t − 2", "season")}
    assert arcs(structural.plot()) == past | {(name, "t", "y") for name in ("level", "season", "law")}
    static = ut.StaticNetwork({"a": ut.Node(ut.Categorical([0.5, 0.5])), "b": ut.Node(ut.Categorical(np.eye(2)), "a")})
    assert words(static.plot()).split() == ["a", "b"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: HMM.plot("history"), "kind must be one of"),
        (lambda: HMM.plot("check"), "needs data"),
        (lambda: HMM.plot("check", VALUES, columns="z"), "no residuals of 'z'"),
        (lambda: HMM.plot("graph", VALUES), "data does not apply"),
        (lambda: HMM.plot("covariates", VALUES), "has none"),
        (lambda: HMM.plot("transitions", at={"x": 1}), "at names 'x'"),
        (lambda: HMM.replace(transition=MOVES).plot("transitions"), "depend on 'depth'"),
        (lambda: ut.local_level().plot("transitions"), "needs a discrete variable"),
        (lambda: HMM.smooth(VALUES).plot(level=95), "level must be"),
        (lambda: HMM.smooth(VALUES).plot(ax="left"), "ax must be"),
        (lambda: HMM.smooth(VALUES).plot(data="z"), "no column 'z'"),
    ],
)
def test_a_picture_that_cannot_be_drawn_is_explained(call, message):
    with pytest.raises(ut.UndertowError, match=message):
        call()


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ("--show predict --level 0.5 --id 8", "50% band"),
        ("--show sample --steps 3 --seed 0 --sequence 1", "10 of 1,000 draws"),
        ("--show forecast --steps 3 --sequence all", "who 8"),
        ("--show decode --track depth heat", "start"),
        ("--show residuals", "residual of y"),
        ("--show check", "autocorrelation"),
        ("--show transitions --at heat=2", "heat = 2"),
        ("--show covariates --variables depth --fit --level 0.8", "80% intervals"),
    ],
)
def test_the_command_reaches_every_picture(options, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, inputs = ut.HMM([0.5, 0.5], MOVES, {"y": HMM.emission}), np.random.default_rng(0).random((100, 2))
    model.save("model.json")
    table = pd.DataFrame(model.sample(100, inputs=inputs, rng=0).columns("y", "depth", "heat"))
    table.assign(who=np.repeat([7, 8], 50)).to_csv("data.csv", index=False)
    table[["depth", "heat"]][:3].to_csv("ahead.csv", index=False)
    options += " --inputs ahead.csv" * ("--steps" in options)
    assert main(f"plot model.json data.csv --by who -o a.svg {options}".split()) == 0
    assert text in Path("a.svg").read_text()


def test_the_command_draws_known_states(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    HMM.replace(labels=["low", "high"], column="y").save("model.json")
    Path("data.csv").write_text("y,truth\n0,high\n0,\n")
    assert main(["plot", "model.json", "data.csv", "--known", "truth", "-o", "a.png"]) == 0
    assert covers(plt.gcf().axes[-1].collections[1], 0, 0.01)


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
    assert main(["plot", *files, "--show", "check", "--track", "x", "y", "-o", str(tmp_path / "c.png")]) == 1
    assert "--track does not apply" in capsys.readouterr().err


def test_models_print_as_tables_and_labels_stay_text():
    assert [line[:7] for line in repr(HMM).splitlines()[-3:]] == ["state  ", "_calm  ", "$5 <b>$"]
    fit = HMM.fit(VALUES, max_iter=1)
    for shown in (HMM, HMM.smooth(VALUES), fit, fit.summary()):
        assert "<table>" in shown._repr_html_() and "<b>" not in shown._repr_html_()
    assert "level variance 1 observation variance 1" in " ".join(repr(ut.local_level()).split())
    large = ut.HMM(np.full(300, 1 / 300), np.eye(300), ut.Poisson(np.arange(300)))
    assert len(repr(large)) < 4000


def test_the_carpets_of_a_picture_share_one_order():
    a = np.random.default_rng(0).integers(2, size=40)
    coin = ut.Node(ut.Categorical([0.5, 0.5]), static=True)
    model = ut.DBN({"a": coin, "b": ut.Node(ut.Categorical([[0, 1], [1, 0]]), ["a"], static=True)})
    figure = model.smooth([{"a": [each] * 3} for each in a]).plot("a", "b", sequence="all", data=False).figure
    first, second = (ax.images[0].get_array()[:, 500, :3] for ax in figure.axes if ax.images)
    assert (first != second).any(axis=1).all()


def test_moves_that_no_row_informs_are_not_shown_as_results():
    rows = [{"y": [0.1, 0.3, 5.0], "known": [0, 0, 1]}, {"y": [-0.2, 6.0], "known": [0, 1]}]
    fit = ut.HMM([0.5, 0.5], np.full((2, 2), 0.5), {"y": ut.Gaussian([0, 5], 1)}).fit(rows, known="known")
    assert "1\nno data" in [text.get_text() for text in fit.plot("transitions").texts]
    assert "40.0%    no data" in fit.summary()
