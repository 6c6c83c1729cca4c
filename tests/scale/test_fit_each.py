"""`fit_each` gives what a loop of single fits gives, however the series are ordered and wherever the work is done."""

import os
import pickle
import threading

import numpy as np
import pandas as pd
import polars as pl
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.tsa.statespace.structural import UnobservedComponents

import undertow as ut
from undertow.algorithms.kalman.kernels.fit_variances import QUICKLY
from undertow.core import each
from undertow.core.batch import Single
from undertow.models.linear_gaussian import batch, restarts


def walks(count, width=1, gaps=0.0, seed=0):
    """Of several lengths and scales. Some lack the walk and some the noise, so that variances end at 0."""
    rng, series = np.random.default_rng(seed), []
    for at in range(count):
        steps, noise = rng.normal(size=(2, rng.integers(30, 70), width))
        y = 10.0 ** rng.integers(-3, 5) * (steps.cumsum(axis=0) * (at % 4 != 1) + noise * (at % 4 != 2))
        series.append(np.where(rng.random(y.shape) < gaps, np.nan, y))
    return series


def regimes(count):
    truth = ut.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], ut.Poisson([2, 12]))
    return truth, [truth.sample(50 + at, rng=at)["observation"] for at in range(count)]


def long_frame(series, start="2020-01-01"):
    parts = [
        pd.DataFrame({"shop": name, "month": pd.date_range(start, periods=len(y), freq="MS"), "sold": list(y)})
        for name, y in series.items()
    ]
    return pd.concat(parts, ignore_index=True)


def assert_same_columns(part, alone):
    for name in alone:
        ours, theirs = part[name], alone[name]
        if hasattr(theirs, "probs"):
            assert_allclose(ours.probs, theirs.probs)
        else:
            assert_allclose(ours.interval(), theirs.interval(), rtol=1e-6, atol=1e-6 * np.abs(theirs.interval()).max())
            assert_allclose(ours.cov, theirs.cov, rtol=1e-6, atol=1e-10 * np.nanvar(alone.data.numbers()))


def assert_equals_single_fits(model, series, **options):
    fits = ut.fit_each(model, series, **options)
    table, smoothed, forecasts = fits.columns(), fits.smooth().split(), fits.forecast(3).split()
    for at, y in enumerate(series):
        alone, ours = model.fit(y, **options), fits[at]
        assert table["status"][at] == alone.stop_reason.name.lower() and ours.stop_reason is alone.stop_reason
        assert table["log_likelihood"][at] == ours.log_likelihood == pytest.approx(alone.log_likelihood, abs=1e-7)
        assert ours.model.log_likelihood(y) == pytest.approx(ours.log_likelihood, abs=1e-7)
        assert list(table)[3:-1] == list(alone.parameters)
        assert {name: table[name][at] for name in alone.parameters} == ours.parameters
        assert ours.parameters == pytest.approx(alone.parameters, rel=1e-4, abs=1e-6 * np.nanvar(y))
        assert_same_columns(forecasts[at], ours.model.forecast(y, 3))
        assert_same_columns(smoothed[at], ours.model.smooth(y))
        assert smoothed[at].log_likelihood == pytest.approx(ours.log_likelihood)
    return fits


def one_by_one(fits):
    return sum(isinstance(part, Single) for _, part in fits._batches)


TWO_COLUMNS = ut.LinearGaussian(1, 1, [[1], [1]], [1, 1], fixed=["transition", "observation"])
COMPILED = {
    "level": (ut.local_level(), 1, {}),
    "trend and seasons": (ut.local_trend() + ut.seasonal(12), 1, {}),
    "tied harmonics": (ut.local_level() + ut.seasonal(7, harmonics=2), 1, {}),
    "a variance of 0": (ut.local_trend(slope_variance=0), 1, {}),
    "fixed": (ut.local_trend(), 1, {"fixed": "observation_cov"}),
    "tied in a ratio": (ut.local_trend(1, 0.01), 1, {"tied": "transition_cov", "tol": 1e-8}),
    "diagonal": (TWO_COLUMNS, 2, {"diagonal": "observation_cov"}),
    "scalar": (TWO_COLUMNS, 2, {"scalar": "observation_cov"}),
}


@pytest.mark.parametrize("gaps", [0, 0.15])
@pytest.mark.parametrize("name", COMPILED)
def test_the_compiled_loop_ends_where_fit_does(name, gaps):
    model, width, options = COMPILED[name]
    assert one_by_one(assert_equals_single_fits(model, walks(8, width, gaps), **options)) == 0


@pytest.mark.parametrize(
    ("model", "width", "options"),
    [
        (ut.local_level() + ut.autoregressive([0.5]), 1, {"max_iter": 30}),
        (ut.local_level(observation_cov=0), 1, {}),
        (ut.local_level(continuous=True), 1, {}),
        (TWO_COLUMNS, 2, {}),
        (ut.local_level(), 1, {"max_iter": 2}),
        (ut.local_level(), 1, {"fixed": ["observation_cov", "transition_cov"]}),
    ],
)
def test_other_kalman_fits_go_one_by_one(model, width, options):
    assert one_by_one(assert_equals_single_fits(model, walks(3, width), **options)) == 3


def test_the_likelihood_is_that_of_statsmodels():
    series = [y / y.std() for y in walks(6)]
    for fit, y in zip(ut.fit_each(ut.local_level(), series).values(), series, strict=True):
        rival = UnobservedComponents(y, level="llevel", use_exact_diffuse=True)
        assert fit.log_likelihood == pytest.approx(rival.loglike([*fit.parameters.values()][::-1]))
        assert fit.log_likelihood > rival.loglike(rival.fit(disp=False, return_params=True)) - 1e-7


@pytest.mark.parametrize("seed", [0, 117, 133, 197])
def test_a_short_series_reaches_the_best_of_its_optima(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    y = (0.05 * rng.normal(size=60).cumsum() + 0.5 * rng.normal(size=60)).cumsum() + rng.normal(size=60)
    rival = UnobservedComponents(y, level="lltrend", use_exact_diffuse=True)
    starts = ([1, 1, 1e-6], [1, 1e-6, 0.01], [1, 0.1, 0.001])
    best = max(rival.loglike(rival.fit(start, disp=False, return_params=True, maxiter=200)) for start in starts)
    assert assert_equals_single_fits(ut.local_trend(), [y])[0].log_likelihood > best - 1e-6
    monkeypatch.setattr(restarts, "MOST_ROWS", 0)
    assert ut.local_trend().fit(y).log_likelihood < best - 0.1


def test_the_sparse_filter_serves_only_where_the_full_one_confirms_it(monkeypatch):
    found, fit_all = [], batch._fit_all
    monkeypatch.setattr(batch, "_fit_all", lambda *arguments: found.append(fit_all(*arguments)) or found[-1])
    model, series = ut.local_trend() + ut.seasonal(12), walks(4, gaps=0.1)
    assert_equals_single_fits(model, series)
    assert_equals_single_fits(model.replace(transition_offset=np.eye(13)[1]), series[:1], fixed="transition_offset")
    assert [(each.converged == QUICKLY).tolist() for each in found] == [[True] * 4, [False]]


def test_a_fit_is_kept_without_its_data():
    y = np.random.default_rng(0).normal(size=(2, 3000)).cumsum(axis=1) + np.random.default_rng(1).normal(size=3000)
    for model in (ut.local_level(), lambda one: ut.local_level().fit(one)):
        fit = ut.fit_each(model, list(y))[1]
        kept = pickle.dumps(fit.detached())
        assert len(kept) < y[1].nbytes / 2
        assert_array_equal(pickle.loads(kept).covariance, fit.covariance)


def test_units_do_not_matter():
    model, y = ut.local_trend() + ut.seasonal(4), np.random.default_rng(0).normal(size=40)
    expected = model.fit(y).log_likelihood - (40 - 5) * np.log(1e15)
    assert model.fit(1e15 * y).log_likelihood == pytest.approx(expected, abs=1e-5)
    assert ut.fit_each(model, [y, 1e15 * y])[1].log_likelihood == pytest.approx(expected, abs=1e-5)


def test_a_fit_of_the_compiled_loop_is_a_whole_fit():
    y = walks(1)[0]
    ours, alone = ut.fit_each(ut.local_level(), [y, y[::-1]])[0], ut.local_level().fit(y)
    assert_allclose(ours.history[:5], alone.history[:5])
    assert_allclose(ours.covariance, alone.covariance, rtol=1e-3)
    assert ours.bic == pytest.approx(alone.bic)


def test_neither_order_nor_company_changes_a_result(monkeypatch):
    model, series = ut.local_trend() + ut.seasonal(4), walks(20, gaps=0.1)
    first, order = ut.fit_each(model, series).columns(), np.random.default_rng(0).permutation(20)
    monkeypatch.setattr(batch, "_BATCH", 11_000)  # some series are then too long for a batch
    again = ut.fit_each(model, [series[at] for at in order])
    assert 0 < one_by_one(again) < 20
    assert_allclose(again.columns()["log_likelihood"], first["log_likelihood"][order], rtol=1e-10)
    assert_array_equal(again.smooth().index.lengths, [len(series[at]) for at in order])
    assert_allclose(again.smooth().data.numbers(), np.concatenate([series[at] for at in order]))


@pytest.fixture(scope="module")
def shops():
    a, b = (y[:, 0] / y.std() for y in walks(4)[::3])
    series = {"a": a, "blank": [None] * 20, "constant": [5.0] * 20, "one": [2.0], "text": [1, "?!", *b], "z": b}
    frame = long_frame(series | {"infinite": [*a, np.inf], "outage": a})
    return frame.drop(len(frame) - 5).sample(frac=1, random_state=0)


def test_bad_series_spoil_nothing(shops):
    fits = ut.fit_each(ut.local_level(), ut.Sequences(shops, by="shop", time="month"))
    table = fits.to_frame().set_index("shop")
    assert table["status"].to_dict() == dict.fromkeys(["blank", "infinite", "outage", "text"], "failed") | {
        "a": "converged", "z": "converged", "constant": "exact_fit", "one": "too_short",
    }  # fmt: skip
    assert list(fits) == ["a", "constant", "one", "z"] and not fits.interrupted and "text" not in fits
    assert "sequence 'text', row 1" in fits.failures["text"] == table.loc["text", "message"]
    assert table.loc[list(fits.failures), "log_likelihood"].isna().all()
    assert "Fits of 4 of 8 series" in repr(fits) and "Every value is missing" in fits._repr_html_()
    with pytest.raises(ut.UndertowError, match=r"'blank' has no fit\. Every value"):
        fits["blank"]
    with pytest.raises(KeyError, match="no series 'y'"):
        fits["y"]

    forecast = fits.forecast(2).to_frame("observation")
    last = shops.groupby("shop")["month"].max()
    assert_array_equal(forecast["month"][::2], last + pd.DateOffset(months=1))
    assert_array_equal(forecast["sold"].isna(), forecast["shop"].isin(fits.failures))
    assert_allclose(forecast["sold"][forecast["shop"] == "constant"], 5)

    smoothed, z = fits.smooth().to_frame().loc[shops.index], shops[shops["shop"] == "z"].sort_values("month")
    assert_array_equal(smoothed["month"], shops["month"])
    alone = ut.local_level().fit(y := z["sold"].astype(float)).model.smooth(y)
    assert_allclose(smoothed.loc[z.index, "level"], alone["level"].mean[:, 0], rtol=1e-5)


def test_everything_pickles(shops):
    fits = ut.fit_each(ut.local_level(), ut.Sequences(shops, by="shop", time="month"))
    again = pickle.loads(pickle.dumps(fits))
    pd.testing.assert_frame_equal(again.to_frame(), fits.to_frame())
    assert again["z"].parameters == fits["z"].parameters
    for result, original in ((again.smooth(), fits.smooth()), (again.forecast(2), fits.forecast(2))):
        pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(result)).to_frame(), original.to_frame())


def test_ids_of_several_columns_in_polars():
    y = np.concatenate([series[:30, 0] for series in walks(3)])
    frame = pl.DataFrame({"shop": np.repeat(["a", "a", "b"], 30), "status": np.repeat([1, 2, 1], 30), "y": y})
    fits = ut.fit_each(ut.local_level(), ut.Sequences(frame, by=["shop", "status"]))
    assert fits["a", 2].log_likelihood == pytest.approx(ut.local_level().fit(y[30:60]).log_likelihood)
    assert fits.to_frame().select("shop", "status", "status_").row(2) == ("b", 1, "converged")
    assert fits.forecast(1).to_frame()["status"].to_list() == [1, 2, 1]


def test_hmm_forecasts_keep_their_own_quantiles():
    truth, series = regimes(3)
    forecast = assert_equals_single_fits(truth, series, fixed="start").forecast(2)
    assert (forecast["observation"].quantile(0.9) % 1 == 0).all()


def test_a_function_may_choose_its_own_states_and_data():
    def learn(series, scale):
        return ut.HMM.learn(scale * series.numbers(), int(series.index.ids[0]) + 1, starts=1)

    series = [y / y.std() for y in walks(3)]
    fits = ut.fit_each(learn, series, scale=100)
    smoothed = fits.smooth()
    assert_allclose(smoothed.probs.sum(axis=1), 1)
    assert_allclose(smoothed.split()[1].probs[:, :2], fits[1].model.smooth(100 * series[1]).probs)
    assert not smoothed.split()[1].probs[:, 2].any()
    assert_allclose(smoothed.data.numbers(), 100 * np.concatenate(series))
    assert np.isnan(fits.columns()[[*fits[2].parameters][-1]]).tolist() == [True, True, False]


def test_a_function_may_choose_among_models():
    models, series = [ut.local_level(), ut.local_trend()], walks(2)
    fits = ut.fit_each(lambda one: models[one.index.ids[0]].fit(one), series)
    forecast = fits.forecast(1)
    assert np.isnan(forecast["slope"].mean[:, 0]).tolist() == [True, False]
    assert_allclose(forecast.cov[1], fits[1].model.forecast(series[1], 1).cov[0])


def test_a_network():
    mode = ut.Node(ut.Categorical([[0.9, 0.1], [0.2, 0.8]]), ["mode[t-1]"], initial=ut.Categorical([0.5, 0.5]))
    dbn = ut.DBN({"mode": mode, "calls": ut.Node(ut.Poisson([1, 9]), ["mode"])})
    series = [{"calls": y} for y in regimes(2)[1]]
    fits, alone = ut.fit_each(dbn, series), dbn.fit(series[1]).model
    assert_allclose(fits.smooth().split()[1]["mode"].probs, alone.smooth(series[1])["mode"].probs)
    assert_allclose(fits.forecast(2)["calls"].mean[2:], alone.forecast(series[1], 2)["calls"].mean)


def test_latent_forces():
    model, times = ut.LatentForce(ut.so(2), [[0.5], [0.5]], ut.RBF(2), 0.1), np.linspace(0, 4, 12)
    series = [np.column_stack([np.cos(speed * times), np.sin(speed * times)]) for speed in (0.4, 0.7)]
    fits = ut.fit_each(model, ut.Sequences(series, time=times), fixed=["length_scale", "noise"], max_iter=3)
    second = ut.Sequences(series[1], time=times)
    assert_allclose(fits.smooth()["force"].mean[12:], fits[1].model.smooth(second)["force"].mean)
    assert_allclose(fits.forecast(2).mean[2:], fits[1].model.forecast(second, 2).mean)


@pytest.mark.parametrize("options", [{}, {"fixed": "observation_input"}])
def test_inputs_of_a_forecast_go_to_their_own_series(options):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": np.repeat([*"abc"], 30), "y": rng.normal(size=90).cumsum(), "x": rng.normal(size=90)})
    frame.loc[30, "x"] = None
    model = ut.local_level(observation_input=[[2.0]], inputs=["x"])
    fits = ut.fit_each(model, ut.Sequences(frame, by="id"), **options)
    expected = fits["c"].model.forecast(frame[["y", "x"]][60:], 2, inputs=[5, 6])["observation"].mean
    for inputs in ({"id": [*"ccaa"], "x": [5, 6, 1, 2]}, {"x": [5, 6]}, np.arange(1, 7), [[1, 2], [3, 4], [5, 6]]):
        assert_allclose(fits.forecast(2, inputs=inputs)["observation"].mean[4:], expected)
    for inputs, message in ((None, "Give inputs="), ([1, 2, 3], "2 row"), ({"x": [1, None]}, "missing")):
        with pytest.raises(ut.UndertowError, match=message):
            fits.forecast(2, inputs=inputs)
    with pytest.warns(UserWarning, match="no rows for the sequence 'a'"):
        found = fits.forecast(2, inputs={"id": [*"cc"], "x": [5, 6]})["observation"].mean
    assert_allclose(found, np.vstack([np.full((4, 1), np.nan), expected]))


def test_a_mistake_in_the_call_is_raised():
    level, series = ut.local_level(), walks(3)
    for arguments, options, message in [
        ((level, series), {"fixed": "nothing"}, "No series could be fitted.*nothing"),
        ((level, np.ones((5, 20))), {}, "The panel is one sequence"),
        ((lambda one: level, series), {}, "must return a Fit"),
        ((lambda one: 1 / 0, series), {}, "ZeroDivisionError"),
        ((ut.HMM, series), {}, "takes a model"),
        ((level, series), {"checkpoint": "file"}, "One checkpoint"),
        ((level, series), {"client": 4}, "dask.distributed.Client"),
        ((level, ut.Sequences(series).select([0, 0])), {}, "Several series have the id 0"),
    ]:
        with pytest.raises(ut.UndertowError, match=message):
            ut.fit_each(*arguments, **options)
    with pytest.raises(TypeError, match="max_iterations"):
        ut.fit_each(level, series, max_iterations=3)
    with pytest.raises(ut.UndertowError, match="detach"):
        ut.fit_each(lambda one: level.fit(one).detached(), series).smooth()


@pytest.mark.parametrize("inside_the_fit", [False, True])
def test_ctrl_c_ends_the_lot_and_keeps_what_is_done(inside_the_fit, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def fit(series):
        if series.index.ids[0] == 2:
            monkeypatch.setattr("undertow.learning.optimise.Run.advance", interrupt) if inside_the_fit else interrupt()
        return ut.local_level().fit(series)

    fits = ut.fit_each(fit, walks(4))
    third = "interrupted" if inside_the_fit else "not_reached"
    assert fits.interrupted and fits.columns()["status"].tolist() == ["converged", "converged", third, "not_reached"]
    assert np.isnan(fits.forecast(1).mean[:, 0]).tolist() == [False, False, not inside_the_fit, True]


def test_the_bar_counts_series(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    ut.fit_each(ut.local_level(), walks(3), progress=True)
    assert "of 3 series" in capsys.readouterr().err


def test_other_processes_give_the_same_fits(monkeypatch):
    monkeypatch.setattr(each, "_WORTH_SECONDS", -np.inf)
    monkeypatch.setattr(each, "thread_count", lambda: 2)

    def fit(series):
        found = ut.local_level().fit(series)
        found.remarks = (os.getpid(),)
        return found

    series = [*walks(4), np.full((3, 1), np.nan)]
    fits = ut.fit_each(fit, series)
    assert fits[3].remarks != (os.getpid(),) and list(fits.failures) == [4]
    assert_allclose(fits.forecast(2).mean, ut.fit_each(ut.local_level(), series).forecast(2).mean, rtol=1e-5)
    lock = threading.Lock()
    with pytest.raises(ut.UndertowError, match="UNDERTOW_THREADS=1"):
        ut.fit_each(lambda one: lock and fit(one), series)


def test_a_cluster_gives_the_same_fits(shops):
    panel = ut.Sequences(shops, by="shop", time="month")
    settings = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=1, processes=False, **settings) as cluster, Client(cluster) as client:
        for model in (ut.local_level(), lambda one: ut.local_level().fit(one)):
            there, here = ut.fit_each(model, panel, client=client), ut.fit_each(model, panel)
            pd.testing.assert_frame_equal(there.to_frame(), here.to_frame())
