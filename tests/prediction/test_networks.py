"""Predictions, scores and futures of HMMs and DBNs, against enumeration."""

import itertools
import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, stats

import undertow as ut
from tests.discrete.oracle import Enumeration, family, random_data, random_network, steps_that_fit

MOVES = np.array([[0.9, 0.1], [0.3, 0.7]])


def network_and_data(seed):
    dbn = random_network(rng := np.random.default_rng(seed))
    data = random_data(rng, dbn, steps := steps_that_fit(dbn, 5000))
    for name, node in dbn.nodes.items():  # a static value counts from row 0, wherever it is written
        if node.static and name in data and isinstance(data[name], list):
            data[name] = [data[name][0]] * steps
    return dbn, data, steps


def agrees(dbn, predicted, row, oracle, t):
    for name in dbn.nodes:
        if name in oracle.discrete:
            assert_allclose(predicted[name].probs[row], oracle.marginal(name, t), atol=1e-10)
        else:
            law, parents = family(dbn, name, t)
            assert_allclose(predicted[name].mean[row], oracle.joint(parents).ravel() @ law.moments()[0], atol=1e-10)


@pytest.mark.parametrize("seed", range(60))
def test_predictions_and_scores_equal_enumeration(seed):
    dbn, data, steps = network_and_data(seed)
    method = {"method": "boyen_koller", "clusters": 10**6} if seed % 4 == 0 else {}  # one cluster is exact
    predicted, scores = dbn.predict([data, data], **method), dbn.log_likelihood([data, data], per_row=True, **method)
    soft = [name for name, cells in data.items() if np.ndim(cells) == 2 and name in Enumeration(dbn, {}, 1).discrete]
    stream = dbn.stream(seed % 3, soft=soft, **method)
    oracles = [Enumeration(dbn, data, steps, upto) for upto in range(steps + 1)]
    assert_allclose(scores, np.tile(np.diff([each.log_likelihood for each in oracles]), 2), atol=1e-9)
    for t in range(steps):
        agrees(dbn, predicted, steps + t, oracles[t], t)
        agrees(dbn, stream.predict(), 0, oracles[t], t)
        stream.update({name: cells[t] for name, cells in data.items()})
        assert_allclose(stream.log_score, scores[t], atol=1e-9)


@pytest.mark.parametrize("seed", range(25))
def test_futures_have_the_chances_of_the_forecast(seed):
    dbn, data, _ = network_and_data(seed)
    panel = [data, {name: cells[:1] for name, cells in data.items()}]
    forecast, drawn = dbn.forecast(panel, 4), dbn.sample(4, given=panel, draws=4000, rng=seed)
    for name, variable in forecast.items():
        paths = np.moveaxis(np.asarray(drawn[name]).reshape(2, 4000, 4, -1), 1, 0).reshape(4000, 8, -1)
        if hasattr(variable, "probs"):
            assert_allclose((paths == np.array(variable.labels)).mean(axis=0), variable.probs, atol=0.035)
        else:
            assert (np.abs(paths.mean(axis=0) - variable.mean) < 0.08 * variable.sd).all()


def test_long_and_cut_sequences_score_each_row():
    hmm = ut.HMM([0.5, 0.5], MOVES, ut.Gaussian([0, 2], [1, 0.5]))
    y = hmm.sample(30_000, rng=0)["observation"]
    y[[5, 20_000]], y[9000] = np.nan, 80
    ahead = np.vstack([hmm.start, hmm.filter(y).probs[:-1] @ MOVES])
    densities = np.nan_to_num(stats.norm.logpdf(y[:, None], [0, 2], [1, 0.5]))
    expected = np.logaddexp.reduce(np.log(ahead) + densities, axis=1)
    assert_allclose(hmm.log_likelihood(y, per_row=True), expected, atol=1e-9)
    assert_allclose(hmm.predict(y).probs, ahead, atol=1e-10)


def test_an_impossible_row_scores_minus_infinity():
    hmm = ut.HMM([1, 0], np.eye(2), ut.Categorical(np.eye(2)))
    assert hmm.log_likelihood([[0, 0, 1, 0], [0]], per_row=True).tolist() == [0, 0, -np.inf, -np.inf, 0]


def test_a_wholly_observed_network_is_predicted_without_its_interface():
    law, first = ut.Categorical([[0.8, 0.1, 0.1]] * 2 + [[0, 0, 1]]), ut.Categorical([0.2, 0.3, 0.5])
    dbn = ut.DBN({f"x{i}": ut.Node(law, f"x{(i + 1) % 30}[t-1]", initial=first) for i in range(30)})
    data = dbn.sample(20, rng=0)
    assert_allclose(dbn.predict(data)["x3"].probs, np.vstack([first.probs, law.probs[data["x4"][:-1]]]))
    assert len(dbn.sample(2, given=data, draws=3, rng=0)["x0"]) == 6


def test_a_forced_node_is_predicted_as_forced_and_tells_nothing_of_its_parents():
    a = ut.Node(ut.Categorical(MOVES), "a[t-1]", initial=ut.Categorical([0.5, 0.5]))
    dbn = ut.DBN({"a": a, "b": ut.Node(ut.Categorical(MOVES), "a"), "y": ut.Node(ut.Gaussian([0, 5], 1), "b")})
    predicted = dbn.predict({"do(b)": [1, None, 0], "y": [5.0, None, 0.0]})
    assert_allclose(predicted["a"].probs, dbn.filter({"y": [np.nan] * 3})["a"].probs)
    assert_allclose(predicted["y"].mean[[0, 2], 0], [5, 0])


def test_particles_predict_and_score():
    dbn, data, _ = network_and_data(3)
    options = {"method": "particle", "particles": 40_000, "rng": 0}
    assert_allclose(
        dbn.log_likelihood(data, per_row=True, **options), dbn.log_likelihood(data, per_row=True), atol=0.05
    )
    rough = dbn.predict(data, **options)
    assert rough.approximate
    for name, exact in dbn.predict(data).items():
        if hasattr(exact, "probs"):
            assert_allclose(rough[name].probs, exact.probs, atol=0.03)


def switching_var(transition=MOVES):
    """x reads its own two lags and an input; y reads x on the same row, and both on the row before."""
    x = ut.Regression([0, 2], [[0.7, 0.2, 1], [-0.4, 0.1, 0]], [0.5, 2], inputs=["u[t-1]"], lags=2)
    y = ut.Regression([1, 0], [[0.5, 1, -0.3], [0.9, 0, 0.2]], [1, 0.3], inputs=["x", "x[t-1]"], lags=1)
    return ut.HMM([0.5, 0.5], transition, {"y": y, "x": x})


PAST = {"x": [0.3, -1.0, 0.5, 2.0], "y": [0.0, 1.0, 2.0, 1.5], "u": [1.0, 0.0, -1.0, 0.5]}


def every_path(model, steps, u):
    """The weight of each path of states, and the mean and sd of the last x and y under it."""
    last, (X, Y), u = model.filter(PAST).probs[-1], (model.emission[name] for name in "xy"), [PAST["u"][-1], *u]
    for path in itertools.product(range(2), repeat=steps):
        unit = np.eye(1 + 2 * steps)  # each value is a constant, and a loading on each noise
        x, y, weight = [v * unit[0] for v in PAST["x"]], [v * unit[0] for v in PAST["y"]], last
        for t, s in enumerate(path):
            moves = model.transition if isinstance(model.transition, np.ndarray) else model.transition.probs([u[t + 1]])
            weight = (weight @ moves) * np.eye(2)[s]
            x.append(
                X.coefficients[s] @ [x[-1], x[-2], u[t] * unit[0]] + X.intercept[s] * unit[0] + X.sd[s] * unit[1 + t]
            )
            y.append(Y.coefficients[s] @ [y[-1], x[-1], x[-2]] + Y.intercept[s] * unit[0] + Y.sd[s] * unit[-1 - t])
        yield weight.sum(), x[-1][0], linalg.norm(x[-1][1:]), y[-1][0], linalg.norm(y[-1][1:])


@pytest.mark.parametrize("steps", [1, 2, 6, 11])
@pytest.mark.parametrize("moves", [MOVES, ut.Logit(np.log(MOVES), [[[0], [1.5]], [[-1], [0]]], "u")])
def test_a_switching_autoregression_is_forecast_as_the_mixture_over_paths(steps, moves):
    model, u = switching_var(moves), np.sin(np.arange(steps))
    forecast = model.forecast([{name: cells[:3] for name, cells in PAST.items()}, PAST], steps, inputs={"u": u})
    weights, *rest = np.transpose(list(every_path(model, steps, u)))
    assert forecast.approximate == (steps > 8)
    for name, (means, sds) in zip("xy", np.reshape(rest, (2, 2, -1)), strict=True):
        mean = weights @ means
        assert_allclose(forecast[name].mean[-1], mean)
        assert_allclose(forecast[name].sd[-1] ** 2, weights @ (sds**2 + (means - mean) ** 2))
        for q in (0.001, 0.3, 0.975):
            reached = weights @ stats.norm.cdf(forecast[name].quantile(q)[-1], means, sds)
            assert_allclose(reached, q, rtol=1e-9, atol=min(0.2 * q, 0.003) * forecast.approximate)


def test_futures_and_simulated_forecasts_agree_with_the_exact_one():
    hmm, future = switching_var(), {"u": [1.0, -2.0, 0.0]}
    exact, drawn = hmm.forecast(PAST, 3, inputs=future), hmm.sample(3, given=PAST, inputs=future, draws=40_000, rng=0)
    assert_array_equal(drawn["u"][:6], future["u"] * 2)
    chain = ut.Node(ut.Categorical(MOVES), "s[t-1]", initial=ut.Categorical([0.5, 0.5]))
    nodes = {"s": chain, "bystander": ut.Node(ut.Categorical([0.5, 0.5]))}
    rough = ut.DBN(nodes | {name: ut.Node(law, "s") for name, law in hmm.emission.items()}).forecast(
        PAST, 3, inputs=future
    )
    assert rough.approximate and not exact.approximate
    for name in "xy":
        quantiles = exact[name].quantile([0.05, 0.5, 0.95])[..., 0]
        assert_allclose(np.quantile(drawn[name].reshape(-1, 3), [0.05, 0.5, 0.95], axis=0), quantiles, atol=0.12)
        assert_allclose(rough[name].quantile([0.05, 0.5, 0.95])[..., 0], quantiles, atol=0.15)


def test_moves_that_depend_on_the_last_value():
    moves = ut.Logit([[0, -1], [-1, 0]], [[[0], [2]], [[-1], [0]]], "y[t-1]")
    hmm = ut.HMM([0.5, 0.5], moves, {"y": ut.Gaussian([-1, 1], [1, 2])})
    past = {"y": [0.2, 1.5]}
    first = hmm.filter(past).probs[-1] @ moves.probs([1.5])
    one, two = hmm.forecast(past, 1), hmm.forecast(past, 2)
    assert not one.approximate and two.approximate
    assert_allclose(one.probs[0], first)
    grid = np.linspace(-12, 12, 2001)
    density = first * stats.norm.pdf(grid[:, None], [-1, 1], [1, 2]) * (grid[1] - grid[0])
    assert_allclose(two.probs[1], np.einsum("gi,gij->j", density, moves.probs(grid[:, None])), atol=0.015)
    assert stats.kstest(hmm.residuals(hmm.sample(3000, rng=0))["y"], "norm").pvalue > 0.01


@pytest.mark.parametrize(
    "model", [switching_var(), switching_var().replace(emission={"x": switching_var().emission["x"]})]
)
def test_a_simulation_with_covariates_has_normal_residuals(model):
    drawn = model.sample(2000, inputs={"u": 3 * np.cos(np.arange(2000))}, draws=2, rng=1)
    residuals = model.residuals(drawn)
    for name in model.emission:
        known = residuals[name][~np.isnan(residuals[name])]
        assert len(known) >= 3996 and stats.kstest(known, "norm").pvalue > 0.01


def test_a_stream_predicts_with_covariates_and_lags():
    model = switching_var(ut.Logit(np.log(MOVES), [[[0], [1.5]], [[-1], [0]]], "u"))
    stream, predicted, residuals = model.stream(), model.predict(PAST), model.residuals(PAST)
    for t in range(4):
        row = {name: cells[t] for name, cells in PAST.items()}
        assert_allclose(stream.predict({"u": row["u"]})["x"].mean, predicted["x"].mean[[t]])
        assert_allclose(stream.predict(row["u"]).probs, predicted.probs[[t]])
        assert_allclose(stream.residuals(row)["y"], residuals["y"][[t]])
        stream.update(row)
    assert pickle.loads(pickle.dumps(predicted))["x"].sd[-1] == predicted["x"].sd[-1]


def test_a_forecast_names_what_it_lacks():
    with pytest.raises(ut.UndertowError, match=r"'x' looks 2 row\(s\) back at 'x'.*sequence 0, row 3"):
        switching_var().forecast(PAST | {"x": [0.3, -1.0, None, 2.0], "y": [0, 1, None, 1.5]}, 1, inputs={"u": [0.0]})
    with pytest.raises(ut.UndertowError, match="'u' is missing at sequence 0, row 1"):
        switching_var().forecast(PAST, 3, inputs={"u": [0.0, None, 1.0]})
    circle = {a: ut.Regression([0], [[1]], 1, inputs=b) for a, b in ("xy", "yx")}
    with pytest.raises(ut.UndertowError, match="in a circle"):
        ut.HMM([1], [[1]], circle).sample(3)


def test_known_states_serve_every_verb():
    hmm = ut.HMM([0.5, 0.5], MOVES, {"y": ut.Gaussian([0, 1], 1)}, labels=["a", "b"])
    chain = ut.Node(ut.Categorical(MOVES, ["a", "b"]), "s[t-1]", initial=ut.Categorical([0.5, 0.5], ["a", "b"]))
    dbn = ut.DBN({"s": chain, "y": ut.Node(hmm.emission["y"], "s")})
    data, stream = {"y": [0.1, 0.9, -0.3, 0.4], "s": [None, "a", None, "b"]}, hmm.stream(known="s")
    for verb in ("predict", "filter", "smooth"):
        assert_allclose(getattr(hmm, verb)(data, known="s").probs, getattr(dbn, verb)(data)["s"].probs)
    assert_allclose(hmm.log_likelihood(data, known="s"), Enumeration(dbn, data, 4).log_likelihood)
    assert_allclose(hmm.residuals(data, known="s")["y"], dbn.residuals(data)["y"])
    assert_array_equal(hmm.decode(data, known="s").states, dbn.decode(data)["s"])
    assert_allclose(hmm.forecast(data, 1, known="s").probs, MOVES[[1]])
    assert set(hmm.sample(given=data, draws=50, rng=0, known="s").states[3::4]) == {"b"}
    for y, s in zip(*data.values(), strict=True):
        stream.update({"y": y, "s": s})
    assert_allclose(stream.log_likelihood, dbn.log_likelihood(data))
    with pytest.raises(ut.UndertowError, match="no column 'label'"):
        hmm.smooth(data, known="label")


def test_an_observed_column_may_be_called_state(tmp_path):
    law = ut.Categorical([[0.9, 0.1], [0.2, 0.8]], ["up", "down"])
    named, other = (ut.HMM([0.5, 0.5], MOVES, {name: law, "y": ut.Poisson([1, 3])}) for name in ("state", "s"))
    drawn = named.sample(300, rng=0)
    table = {"state": drawn["state_"], "y": drawn["y"]}
    expected = other.log_likelihood({"s": drawn["state_"], "y": drawn["y"]})
    named.save(tmp_path / "m.json")
    for data in (table, drawn, drawn.columns()):
        assert_allclose(ut.load(tmp_path / "m.json").log_likelihood(data), expected)
    assert named.forecast(table, 1)["state_"].labels == ("up", "down")
    assert ut.HMM.learn(table, 2, starts=2).log_likelihood > expected
    assert ut.HMM.learn({"state": drawn["y"] + 0.5}, 1).model.forecast({"state": [1.0]}, 1).probs == 1


def test_a_static_node_gives_one_row_for_each_sequence():
    kind = ut.Node(ut.Categorical([0.5, 0.5], ["low", "high"]), static=True)
    dbn = ut.DBN({"kind": kind, "y": ut.Node(ut.Gaussian([0, 3], 1), "kind")})
    panel = ut.Sequences({"id": ["p", "p", "q"], "t": [1, 2, 1], "y": [3.0, 2.5, 0.0]}, by="id", time="t")
    table = dbn.filter(panel).per_sequence().columns()
    assert list(table) == ["id", "kind=low", "kind=high"] and table["id"].tolist() == ["p", "q"]
    assert_allclose(table["kind=high"], dbn.smooth(panel)["kind"].probs[[0, 2], 1])
    assert dbn.decode(panel).per_sequence()["kind"].tolist() == ["high", "low"]


def test_long_run_shares_and_stays():
    emission = ut.Poisson([1, 2, 3])
    moves = np.random.default_rng(0).dirichlet(np.ones(3), 3)
    assert_allclose(ut.HMM([1, 0, 0], moves, emission).stationary(), np.linalg.matrix_power(moves, 200)[0])
    sticky = ut.HMM([1, 0, 0], [[0.5, 0.5, 0], [0, 1, 1e-18], [0, 3e-18, 1]], emission)
    assert_allclose(sticky.stationary(), [0, 0.75, 0.25])
    assert_allclose(sticky.dwell_times(), [2, 1e18, 1e18 / 3])
    rates = ut.HMM([1, 0, 0], ut.Rates([[0, 2, 0], [1, 0, 4], [0, 0, 0]]), emission)
    assert rates.stationary().tolist() == [0, 0, 1] and rates.dwell_times().tolist() == [0.5, 0.2, np.inf]
    logit = ut.Logit(np.log(moves), np.eye(3)[..., None], "z")
    moved = ut.HMM([1, 0, 0], logit, emission)
    expected = [np.linalg.matrix_power(logit.probs([z]), 400)[0] for z in (-1, 2)]
    assert_allclose(moved.stationary({"z": [-1, 2]}), expected)
    assert_allclose(moved.stationary(2), expected[1])
    assert_allclose(moved.dwell_times([2])[0], 1 / (1 - logit.probs([2]).diagonal()))
    for model, message in ((moved, "Give inputs="), (ut.HMM([1, 0, 0], np.eye(3), emission), "never meet")):
        with pytest.raises(ut.UndertowError, match=message):
            model.stationary()


def test_futures_follow_an_intervention():
    rain = ut.Node(ut.Categorical([[0.9, 0.1], [0.2, 0.8]]), ["rain[t-1]"], initial=ut.Categorical([0.5, 0.5]))
    model, do = ut.DBN({"rain": rain}), {"rain": [None, 1, None]}
    drawn = model.sample(3, given={"rain": [0]}, do=do, draws=4000, rng=0)["rain"].reshape(-1, 3)
    np.testing.assert_allclose(drawn.mean(axis=0), [0.1, 1, 0.8], atol=0.02)
    with pytest.raises(ut.UndertowError, match="Give both steps and given"):
        model.sample(3, do=do)


@pytest.mark.parametrize("kind", [np.array, scipy.sparse.csr_array])
def test_a_column_of_labels_is_predicted(kind):
    law = ut.Categorical([[0.9, 0.1], [0.2, 0.8]], ["no", "work"])
    model, stream_rows = ut.HMM([0.5, 0.5], kind([[0.9, 0.1], [0.2, 0.8]]), {"a": law}), ["no", "work", None, "no"]
    found, stream = model.predict({"a": stream_rows}), model.stream()
    np.testing.assert_allclose(found["a"].probs, found.probs @ law.probs)
    for row, cell in zip(found["a"].probs, stream_rows, strict=True):
        np.testing.assert_allclose(stream.predict()["a"].probs[0], row)
        stream.update({"a": cell})


@pytest.mark.parametrize(("times", "step"), [(["2000-01-01", "2001-01-01"], 5), ([0, 1.5], "1mo"), ([0, 1.5], "1d")])
def test_a_forecast_refuses_a_step_of_another_kind_than_the_times(times, step):
    with pytest.raises(ut.UndertowError, match="does not suit these times"):
        ut.constant_velocity(1).forecast(ut.Sequences({"y": [0, 1], "t": times}, time="t", step=step), 1)
