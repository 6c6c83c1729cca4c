"""Covariates on any parameter, against SciPy's densities and a plain forward algorithm."""

import itertools
import pickle
from typing import ClassVar

import numpy as np
import pytest
from scipy import optimize, special, stats

import undertow as ut

MOVES, START = np.array([[0.85, 0.15], [0.25, 0.75]]), np.array([0.4, 0.6])
LABELS = ["field", "forest", "marsh"]
INPUTS = ["z", "habitat[forest vs field]", "habitat[marsh vs field]"]


class Exponential(ut.Distribution):
    """A user's law, with no formula for covariates."""

    domains: ClassVar = {"rate": "positive"}

    def __init__(self, rate):
        self.rate = np.asarray(rate, float)

    def log_density(self, x):
        return np.where(x >= 0, np.log(self.rate[:, None]) - self.rate[:, None] * x, -np.inf)

    def cdf(self, x):
        return -np.expm1(-self.rate[:, None] * np.maximum(x, 0))

    def moments(self):
        return 1 / self.rate[:, None], self.rate[:, None, None] ** -2.0

    def sample(self, states, rng):
        return rng.exponential(1 / self.rate[states])


def same(x):
    return x


def gamma(mean, sd):
    return stats.gamma((mean / sd) ** 2, scale=sd**2 / mean)


# For each kind: SciPy's law, and each parameter's inverse link and intercepts.
KINDS = {
    ut.Gaussian: (lambda mean, sd: stats.norm(mean, sd), {"mean": (same, [0, 3]), "sd": (np.exp, [0, -0.5])}),
    ut.Poisson: (lambda rate: stats.poisson(rate), {"rate": (np.exp, [0, 2])}),
    ut.NegativeBinomial: (
        lambda mean, size: stats.nbinom(size, size / (size + mean)),
        {"mean": (np.exp, [0.5, 3]), "size": (np.exp, [1, 1.5])},
    ),
    ut.Gamma: (gamma, {"mean": (np.exp, [0, 2]), "sd": (np.exp, [-0.5, 1])}),
    ut.StudentT: (
        lambda mean, scale, df: stats.t(df, mean, scale),
        {"mean": (same, [0, 6]), "scale": (np.exp, [0, -0.5]), "df": (np.exp, [1.7, 2])},
    ),
    ut.VonMises: (
        lambda mean, concentration: stats.vonmises(concentration, mean),
        {"mean": (same, [0, 2.5]), "concentration": (np.exp, [1, 2])},
    ),
    Exponential: (lambda rate: stats.expon(scale=1 / rate), {"rate": (np.exp, [1, -2])}),
}
CASES = [(kind, (name,)) for kind, (_, names) in KINDS.items() for name in names]
CASES += [(kind, tuple(names)) for kind, (_, names) in KINDS.items() if len(names) > 1]
IDS = [f"{kind.__name__}-{'-'.join(names)}" for kind, names in CASES]


def covariates(rows, rng):
    table = {"z": rng.normal(size=rows), "habitat": rng.choice(LABELS, rows)}
    return table, np.column_stack([table["z"], table["habitat"] == "forest", table["habitat"] == "marsh"])


def random_law(kind, moved, rng):
    """A law, and from a design its SciPy twin with parameters of shape (rows, states)."""
    frozen, parameters = KINDS[kind]
    slopes = {name: rng.uniform(-0.3, 0.3, (2, 3)) * (name in moved) for name in parameters}
    given = {
        name: ut.Linear(level, slopes[name], INPUTS) if name in moved else inverse(np.array(level, float))
        for name, (inverse, level) in parameters.items()
    }
    return kind(**given), lambda x: frozen(**{k: f(level + x @ slopes[k].T) for k, (f, level) in parameters.items()})


def density(frozen, y):
    return np.nan_to_num((frozen.pmf if hasattr(frozen, "pmf") else frozen.pdf)(y[:, None]), nan=1)


def forward(start, moves, likelihoods):
    """The log-likelihood, each row's state given the rows before, and the chances on the next row."""
    belief, total, before = start, 0.0, []
    for row in likelihoods:
        before.append(belief)
        total += np.log(belief @ row)
        belief = belief * row / (belief @ row) @ moves
    return total, np.array(before), belief


def simulated(model, rows, rng, gaps=0.0):
    table, x = covariates(rows, rng)
    y = model.sample(rows, inputs=table, rng=rng)["y"]
    return table | {"y": np.where(rng.random(rows) < gaps, np.nan, y) if gaps else y}, x


@pytest.mark.parametrize(("kind", "moved"), CASES, ids=IDS)
def test_each_verb_equals_the_plain_recursion(kind, moved):
    rng = np.random.default_rng(CASES.index((kind, moved)))
    law, twin = random_law(kind, moved, rng)
    model = ut.HMM(START, MOVES, {"y": law})
    data, x = simulated(model, 30, rng, gaps=0.15)
    total, before, after = forward(START, MOVES, density(twin(x), data["y"]))
    assert model.log_likelihood(data) == pytest.approx(total, rel=1e-10)
    assert pickle.loads(pickle.dumps(model)).log_likelihood(data) == pytest.approx(total, rel=1e-10)
    predicted, residuals = model.predict(data)["y"], model.residuals(data)["y"]
    high = predicted.quantile(0.9)
    if kind is ut.VonMises:
        cut = predicted.mean - np.pi

        def below(y):
            return (before * (twin(x).cdf(cut + (y - cut) % (2 * np.pi)) - twin(x).cdf(cut))).sum(axis=1)

    else:
        np.testing.assert_allclose(predicted.mean[:, 0], (before * twin(x).mean()).sum(axis=1))
        future, ahead = covariates(1, rng)
        assert model.forecast(data, 1, inputs=future)["y"].mean.item() == pytest.approx(twin(ahead).mean()[0] @ after)

        def below(y):
            return (before * twin(x).cdf(y)).sum(axis=1)

    y = data["y"][:, None]
    if law.value_range.whole:
        assert (below(high) >= 0.9).all() and (below(high - 1) < 0.9).all()
        np.testing.assert_allclose(stats.norm.cdf(residuals), (below(y) + below(y - 1)) / 2, atol=1e-9)
    else:
        np.testing.assert_allclose(below(high), 0.9, atol=1e-7)
        np.testing.assert_allclose(stats.norm.cdf(residuals), below(y), atol=1e-7)


def slopes_at(model, data, name):
    """Central differences of the log-likelihood by every number of an emission."""
    law, found = model.emission[name], []
    for argument, value in law.arguments().items():
        parts = ("intercept", "coefficients") if isinstance(value, ut.Linear) else (None,)
        for part in parts:
            array = value if part is None else getattr(value, part)
            for at in np.ndindex(array.shape) if isinstance(array, np.ndarray) else ():
                step = np.zeros(array.shape)
                step[at] = 1e-5 * (abs(array[at]) if part is None and argument != "coefficients" else 1)
                step = step + step.mT if argument in ("cov", "scale") and part is None and array.ndim == 3 else step
                ends = [array + way * step for way in (1, -1)]
                ends = [law.replace(**{argument: x if part is None else value.replace(**{part: x})}) for x in ends]
                high, low = (model.replace(emission={name: x}).log_likelihood(data) for x in ends)
                found.append((high - low) / 2e-5)
    return np.array(found)


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_a_fit_ends_where_the_likelihood_is_flat(kind):
    rng = np.random.default_rng(1)
    model = ut.HMM(START, MOVES, {"y": random_law(kind, list(KINDS[kind][1])[:2], rng)[0]})
    data, _ = simulated(model, 400, rng, gaps=0.05)
    fit = model.fit(data, tol=1e-9)
    assert fit.converged and fit.log_likelihood > model.log_likelihood(data) + 1
    assert fit.model.log_likelihood(data) == pytest.approx(fit.log_likelihood)
    assert np.abs(slopes_at(fit.model, data, "y")).max() < 0.02


def test_one_state_is_a_poisson_regression_with_its_standard_errors():
    rng = np.random.default_rng(2)
    table, x = covariates(300, rng)
    x = np.column_stack([np.ones(300), x])
    y, best = rng.poisson(np.exp(x @ [1, 0.4, -0.5, 0.3])), np.zeros(4)
    for _ in range(50):
        information = x.T * np.exp(x @ best) @ x
        best += np.linalg.solve(information, x.T @ (y - np.exp(x @ best))).clip(-1, 1)
    data = table | {"z": 1.7e9 + 1e4 * table["z"], "y": y}  # such as a time in seconds
    fit = ut.HMM.learn(data, 1, emission=ut.Poisson, covariates={"y": ["z", "habitat"]})
    rate, units = fit.model.emission.rate, [1e4, 1, 1]
    assert rate.inputs == tuple(INPUTS)
    np.testing.assert_allclose(rate.coefficients[0] * units, best[1:], atol=1e-4)
    errors = fit.standard_errors["rate.coefficients"][0] * units
    np.testing.assert_allclose(errors, np.sqrt(np.linalg.inv(information).diagonal())[1:], rtol=1e-2)


def test_a_mass_at_zero_has_a_logit_link():
    rng = np.random.default_rng(3)
    law = ut.Gamma([1, 8], [0.5, 2], zero_mass=ut.Linear([0, -2], [[1], [0.5]], "z"))
    model = ut.HMM(START, MOVES, {"y": law})
    data, x = simulated(model, 400, rng)
    zero, y = special.expit([0, -2] + x[:, :1] * [1, 0.5]), data["y"]
    chances = np.where(y[:, None] == 0, zero, (1 - zero) * density(gamma(np.array([1, 8]), np.array([0.5, 2])), y))
    assert model.log_likelihood(data) == pytest.approx(forward(START, MOVES, chances)[0])
    fit = ut.HMM.learn(data, 2, emission={"y": ut.Gamma}, covariates={"y.zero_mass": "z"}, starts=2)
    assert fit.log_likelihood > model.log_likelihood(data)
    assert np.abs(slopes_at(fit.model, data, "y")).max() < 0.02


def test_the_components_of_a_mixture():
    rng, shares = np.random.default_rng(4), np.array([[0.3, 0.7], [0.5, 0.5]])
    levels, slopes = np.array([[0, 4], [10, 16]]), rng.normal(size=(2, 2, 1))
    model = ut.HMM(START, MOVES, {"y": ut.Mixture(shares, ut.Gaussian(ut.Linear(levels, slopes, "z"), 1))})
    data, x = simulated(model, 300, rng)
    means = levels + x[:, 0, None, None] * slopes[..., 0]
    total, before, _ = forward(START, MOVES, (shares * stats.norm(means).pdf(data["y"][:, None, None])).sum(axis=2))
    assert model.log_likelihood(data) == pytest.approx(total)
    np.testing.assert_allclose(model.predict(data)["y"].mean[:, 0], (before * (shares * means).sum(axis=2)).sum(axis=1))
    fit = ut.HMM.learn(data, 2, emission={"y": ut.Mixture}, covariates={"y.mean": "z"})
    assert fit.log_likelihood >= model.fit(data).log_likelihood - 1e-3
    assert "mean[1]: z" in fit.summary()


@pytest.mark.parametrize("experts", [False, True])
def test_the_weights_of_a_mixture(experts, tmp_path):
    rng = np.random.default_rng(19)
    odds, levels, slopes = np.array([[[0], [1.5]], [[0], [-1]]]), np.array([[0, 4], [10, 16]]), 2.0 * experts
    mean = ut.Linear(levels, [slopes], INPUTS[1]) if experts else levels
    ut.HMM(START, MOVES, {"y": ut.Mixture(ut.Linear(np.zeros((2, 2)), odds, "z"), ut.Gaussian(mean, 1))}).save(
        tmp_path / "model.json"
    )
    model = ut.load(tmp_path / "model.json")
    data, x = covariates(300, rng)
    data["habitat"] = np.where(x[:, 1], "forest", "field")
    data["y"] = model.sample(300, inputs=data, rng=rng)["y"]
    shares, means = special.softmax(odds[..., 0] * x[:, :1, None], axis=2), levels + slopes * x[:, 1, None, None]
    total, before, _ = forward(START, MOVES, (shares * stats.norm(means).pdf(data["y"][:, None, None])).sum(axis=2))
    assert model.log_likelihood(data) == pytest.approx(total)
    np.testing.assert_allclose(model.predict(data)["y"].mean[:, 0], (before * (shares * means).sum(axis=2)).sum(axis=1))
    held = {"z": data["z"][:3]} | ({"habitat": data["habitat"][:3]} if experts else {})
    np.testing.assert_allclose(model.emission["y"].at(held).weights, shares[:3])
    targets = {"y.weights": "z"} | ({"y.mean": "habitat"} if experts else {})
    fit = ut.HMM.learn(data, 2, emission={"y": ut.Mixture}, covariates=targets, starts=4)
    assert fit.log_likelihood == pytest.approx(model.fit(data).log_likelihood, abs=1e-3)
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(data))
    assert np.abs(slopes_at(fit.model, data, "y")).max() < 0.02 and "log-odds[1]" in fit.summary()
    assert len(fit.plot("covariates").figure.axes) >= 2


def choices(rng, inputs=INPUTS, labels=("left", "right", "none")):
    levels, slopes = rng.normal(size=(2, len(labels))), 1.5 * rng.normal(size=(2, len(labels), len(inputs)))
    law = ut.Categorical(ut.Linear(levels, slopes, inputs), labels)
    return law, lambda x: special.softmax(levels + np.einsum("klp,np->nkl", slopes, x), axis=2)


def test_a_categorical_glm_hmm_with_its_last_choice_as_an_input():
    rng = np.random.default_rng(5)
    law, tables = choices(rng, ["z", "y[right vs left][t-1]"], ("left", "right"))
    model, z = ut.HMM(START, MOVES, {"y": law}), rng.normal(size=41)
    y = model.sample(40, inputs={"z": z[:40]}, rng=rng)["y"].tolist()
    y[10] = None
    with pytest.raises(ut.UndertowError, match=r"row 11.*fill a copy"):
        model.log_likelihood({"y": y, "z": z[:40]})
    y[10] = "left"
    codes = np.array([{"left": 0, "right": 1, None: np.nan}[each] for each in y])
    table = tables(np.column_stack([z, np.r_[np.nan, codes]]))
    scored = table[np.arange(40), :, np.nan_to_num(codes).astype(int)] + 0 * codes[:, None]
    total, before, after = forward(START, MOVES, np.nan_to_num(scored, nan=1))
    data = {"y": y, "z": z[:40]}
    assert model.log_likelihood(data) == pytest.approx(total)
    expected = np.einsum("nk,nkl->nl", before, table[:40])
    predicted = model.predict(data)
    assert predicted.log_likelihood == pytest.approx(total)
    np.testing.assert_allclose(predicted["y"].probs, expected)
    next_choice = after @ table[40]
    np.testing.assert_allclose(model.forecast(data, 1, inputs={"z": z[40:]})["y"].probs[0], next_choice)
    second = sum(after * table[40][:, c] @ MOVES @ tables(np.array([[0.5, c]]))[0] for c in range(2))
    ahead = model.forecast(data, 2, inputs={"z": [z[40], 0.5]})
    assert ahead.approximate
    np.testing.assert_allclose(ahead["y"].probs, [next_choice, second], atol=0.02)
    stream = model.stream()
    for row in range(40):
        np.testing.assert_allclose(stream.predict({"z": z[row]})["y"].probs[0], expected[row])
        stream.update({"y": y[row], "z": z[row]})
    assert stream.log_likelihood == pytest.approx(total)


def test_learn_tells_apart_states_that_differ_only_in_their_slopes():
    rng = np.random.default_rng(6)
    law = ut.Categorical(ut.Linear(np.zeros((2, 2)), [[[0], [4]], [[0], [-0.5]]], "z"), ["left", "right"])
    truth = ut.HMM(START, [[0.98, 0.02], [0.03, 0.97]], {"y": law})
    data = truth.sample(1500, inputs={"z": rng.normal(size=1500)}, rng=rng)
    data = {"y": data["y"], "z": data["z"]}
    fit = ut.HMM.learn(data, 2, covariates={"y": "z"})
    assert fit.log_likelihood >= truth.fit(data).log_likelihood - 1e-3
    assert fit.free_parameters == 1 + 2 + 4
    assert np.abs(slopes_at(fit.model.replace(emission={"y": fit.model.emission}), data, "y")).max() < 0.02


def test_covariates_on_the_start():
    rng, slopes = np.random.default_rng(7), np.array([[0, 0, 0], [1, 2, -1]])
    model = ut.HMM(ut.Linear([0, -0.5], slopes, INPUTS), MOVES, {"y": ut.Gaussian([0, 3], 1)})
    people, x = covariates(150, rng)
    starts = special.softmax([0, -0.5] + x @ slopes.T, axis=1)
    y = np.array([ut.HMM(start, MOVES, ut.Gaussian([0, 3], 1)).sample(4, rng=rng)["observation"] for start in starts])
    table = {name: values.repeat(4) for name, values in people.items()} | {"y": y.ravel(), "id": np.arange(600) // 4}
    table["z"][1::4] = np.nan  # only first rows count
    data = ut.Sequences(table, by="id")
    passes = [forward(start, MOVES, density(stats.norm([0, 3]), own)) for start, own in zip(starts, y, strict=True)]
    np.testing.assert_allclose(model.log_likelihood(data, per_sequence=True), [each[0] for each in passes])
    np.testing.assert_allclose(model.predict(data).probs, np.vstack([each[1] for each in passes]))
    np.testing.assert_allclose(model.forecast(data, 1).probs, [each[2] for each in passes])
    assert model.sample(2, given=data, rng=0).index.count == 150
    drawn = model.sample(1, inputs={"z": [0.0], "habitat": ["forest"]}, draws=4000, rng=0)
    assert drawn["state"].mean() == pytest.approx(special.expit(1.5), abs=0.03)
    stream = model.stream()
    stream.update({"y": y[0, 0], "z": people["z"][0], "habitat": people["habitat"][0]})
    for value in y[0, 1:]:
        stream.update({"y": value})
    assert stream.log_likelihood == pytest.approx(passes[0][0])
    np.testing.assert_allclose(stream.predict().probs[0], passes[0][2])

    fit = ut.HMM.learn(data, 2, covariates={"start": ["z", "habitat"]})
    assert fit.log_likelihood == pytest.approx(model.fit(data).log_likelihood, abs=1e-3)
    assert not fit.model.start.coefficients[0].any()
    errors = fit.standard_errors["start.coefficients"][1]
    assert (np.abs(fit.model.start.coefficients[1] - slopes[1]) < 3 * errors).all()
    assert "start, as log-odds" in fit.summary()
    with pytest.raises(ut.UndertowError, match="stationary"):
        model.fit(data, start="stationary")


def network(rng):
    shapes = {"g": (2,), "a": (2, 2, 2), "a0": (2, 2), "b": (2, 3)}
    numbers = {name: (rng.normal(size=shape), rng.normal(size=(*shape, 1))) for name, shape in shapes.items()}
    inputs = {"g": "w", "a": "z", "a0": "w", "b": "z"}
    laws = {name: ut.Categorical(ut.Linear(*numbers[name], inputs[name])) for name in shapes}
    nodes = {
        "g": ut.Node(laws["g"], static=True),
        "a": ut.Node(laws["a"], ["g", "a[t-1]"], initial=laws["a0"]),
        "b": ut.Node(laws["b"], "a"),
        "y": ut.Node(ut.Poisson(ut.Linear([0, 1.5], [0.4], "z")), "a"),
    }
    return ut.DBN(nodes), lambda name, value: special.softmax(numbers[name][0] + numbers[name][1][..., 0] * value, -1)


@pytest.mark.parametrize("method", ["auto", "unrolled"])
@pytest.mark.parametrize("seed", range(2))
def test_a_dbn_equals_enumeration(seed, method):
    model, table = network(rng := np.random.default_rng(seed))
    z, w, b, y = rng.normal(size=5), 0.7, [0, None, 2, 1, None], [1, 4, np.nan, 0, np.nan]
    joint = np.zeros((2,) * 6)
    for g, *a in itertools.product(range(2), repeat=6):
        chance = table("g", w)[g] * table("a0", w)[g, a[0]]
        for t in range(5):
            chance *= table("a", z[t])[g, a[t - 1], a[t]] if t else 1
            chance *= 1 if b[t] is None else table("b", z[t])[a[t], b[t]]
            chance *= 1 if np.isnan(y[t]) else stats.poisson.pmf(y[t], np.exp(1.5 * a[t] + 0.4 * z[t]))
        joint[g, *a] = chance
    data = {"z": z[:4], "w": [w] * 4, "b": b[:4], "y": y[:4]}
    assert model.log_likelihood(data, method=method) == pytest.approx(np.log(joint.sum()))
    marginals = np.array([np.einsum(joint, range(6), [axis]) for axis in range(6)]) / joint.sum()
    smoothed = model.smooth(data, method=method)
    np.testing.assert_allclose(smoothed["g"].probs[0], marginals[0])
    np.testing.assert_allclose(smoothed["a"].probs, marginals[1:5])
    np.testing.assert_allclose(smoothed["b"].probs[1], marginals[2] @ table("b", z[1]))
    ahead = model.forecast(data, 1, inputs={"z": z[4:]}, method=method)
    np.testing.assert_allclose(ahead["b"].probs[0], marginals[5] @ table("b", z[4]))
    assert ahead.log_likelihood == pytest.approx(np.log(joint.sum()))
    best, path = np.unravel_index(joint.sum(axis=-1).argmax(), (2,) * 5), model.decode(data, method=method)
    assert path["a"].tolist() == list(best[1:]) and path["b"][1] == table("b", z[1])[best[2]].argmax()
    if method == "auto":
        longer = {"z": z, "w": [w] * 5, "b": b, "y": y}
        np.testing.assert_allclose(model.predict(longer)["b"].probs[4], ahead["b"].probs[0])
        drawn = model.sample(1, given=data, inputs={"z": z[4:]}, draws=4000, rng=0)
        np.testing.assert_allclose(np.bincount(drawn["b"], minlength=3) / 4000, ahead["b"].probs[0], atol=0.03)


def test_a_dbn_learns_covariates_by_target():
    truth, _ = network(rng := np.random.default_rng(3))
    inputs = [{"z": rng.normal(size=8), "w": np.full(8, rng.normal())} for _ in range(60)]
    data = [{k: truth.sample(8, inputs=each, rng=n)[k] for k in "gabyzw"} for n, each in enumerate(inputs)]
    targets = {"g": "w", "a": "z", "a.initial": "w", "b": "z", "y.rate": "z"}
    fit = ut.DBN.learn(data, truth.parents, static="g", distributions={"y": ut.Poisson}, covariates=targets)
    assert fit.log_likelihood == pytest.approx(truth.fit(data).log_likelihood, abs=1e-2)
    assert fit.free_parameters == 2 + 8 + 4 + 8 + 4 and "as log-odds" in fit.summary()
    with pytest.raises(ut.UndertowError, match='"particle" cannot honour the covariates'):
        truth.filter(data, method="particle")
    with pytest.raises(ut.UndertowError, match="cannot be flattened"):
        truth.to_hmm()


def random_covariances(rng, dims):
    roots = rng.normal(size=(2, dims, dims))
    return roots @ roots.mT / dims + 0.3 * np.eye(dims)


def vector_densities(y, frozen):
    """`frozen(row, state, cells)` is SciPy's law of those cells."""
    return [
        [frozen(t, k, c).pdf(y[t, c]) if (c := ~np.isnan(y[t])).any() else 1 for k in range(2)] for t in range(len(y))
    ]


def with_gaps(model, rows, rng):
    table, x = covariates(rows, rng)
    drawn = model.sample(rows, inputs=table if model.emission["a", "b", "c"].inputs else None, rng=rng)
    y = np.where(rng.random((rows, 3)) < 0.1, np.nan, np.column_stack([drawn[name] for name in "abc"]))
    return table | dict(zip("abc", y.T, strict=True)), x, y


@pytest.mark.parametrize("kind", ["normal", "variances", "t", "plain t"])
def test_vectors_with_missing_cells(kind):
    rng = np.random.default_rng(8)
    levels, cov, df = np.array([[0, 0, 0], [4, 4, -4]]), random_covariances(rng, 3), np.array([4, 7])
    slopes = rng.normal(size=(2, 3, 1)) * (kind != "plain t")
    mean = levels if kind == "plain t" else ut.Linear(levels, slopes, "z")
    if kind.endswith("t"):
        law = ut.MultivariateStudentT(mean, cov, df)
    else:
        law = ut.MultivariateGaussian(mean, cov if kind == "normal" else ut.Linear(0 * levels, 0.3 * slopes, "z"))
    model = ut.HMM(START, MOVES, {("a", "b", "c"): law})
    data, x, y = with_gaps(model, 300, rng)
    means = levels + slopes[..., 0] * x[:, :1, None]

    def frozen(t, k, cells):
        own = (np.diag(np.exp(0.3 * slopes[k, :, 0] * x[t, 0])) if kind == "variances" else cov[k])[
            np.ix_(cells, cells)
        ]
        centre = means[t, k, cells]
        return (
            stats.multivariate_t(centre, own, df[k]) if kind.endswith("t") else stats.multivariate_normal(centre, own)
        )

    few = {name: values[:40] for name, values in data.items()}
    total, before, _ = forward(START, MOVES, np.array(vector_densities(y[:40], frozen)))
    assert model.log_likelihood(few) == pytest.approx(total)
    np.testing.assert_allclose(model.predict(few)["a,b,c"].mean, np.einsum("nk,nkd->nd", before, means[:40]))
    if kind.endswith("t"):
        below = (before * stats.t(df, means[:40, :, 1], np.sqrt(cov[:, 1, 1])).cdf(y[:40, 1:2])).sum(axis=1)
        np.testing.assert_allclose(stats.norm.cdf(model.residuals(few)["b"]), below)
    fit = model.fit(data, tol=1e-9)
    assert fit.converged and np.abs(slopes_at(fit.model, data, ("a", "b", "c"))).max() < 0.02
    recipe = law.constructor().of(diagonal=True) if kind == "variances" else law.constructor()
    targets = dict.fromkeys(law.moved(), "z")
    learned = ut.HMM.learn(data, 2, emission={("a", "b", "c"): recipe}, covariates=targets, starts=2)
    assert learned.log_likelihood == pytest.approx(fit.log_likelihood, abs=1e-2)
    assert ("corr. a" in fit.summary()) == (kind != "variances")


def switching_var(rng, lags=2):
    levels, cov = np.array([[0, 0, 0], [3, 2, -3]]), random_covariances(rng, 3)
    law = ut.Regression(levels, rng.uniform(-0.25, 0.25, (2, 3, 3 * lags + 1)), cov=cov, inputs="z", lags=lags)
    return ut.HMM(START, MOVES, {("a", "b", "c"): law}), law


def test_a_switching_var_scores_and_fits():
    model, law = switching_var(rng := np.random.default_rng(9))
    data, x, y = with_gaps(model, 400, rng)
    design = np.column_stack([np.roll(y, 1, axis=0), np.roll(y, 2, axis=0), x[:, 0]])
    design[:2] = np.nan
    means = law.intercept + np.einsum("kdp,np->nkd", law.coefficients, design)
    scored = np.where(np.isnan(design).any(axis=1, keepdims=True), np.nan, y)[:60]
    densities = vector_densities(scored, lambda t, k, c: stats.multivariate_normal(means[t, k, c], law.cov[k][c][:, c]))
    total, before, _ = forward(START, MOVES, np.array(densities))
    few = {name: values[:60] for name, values in data.items()}
    assert model.log_likelihood(few) == pytest.approx(total)
    below = (before * stats.norm(means[:60, :, 2], np.sqrt(law.cov[:, 2, 2])).cdf(y[:60, 2:])).sum(axis=1)
    np.testing.assert_allclose(stats.norm.cdf(model.residuals(few)["c"]), below)
    stream = model.stream()
    for row in range(60):
        stream.update({name: few[name][row] for name in "abcz"})
    assert stream.log_likelihood == pytest.approx(total)
    fit = ut.HMM.learn(
        {name: data[name] for name in "abcz"}, 2, emission=ut.Regression.of(lags=2, inputs="z"), tol=1e-9
    )
    assert fit.log_likelihood == pytest.approx(model.fit(data).log_likelihood, abs=1e-3)
    assert np.abs(slopes_at(fit.model, data, ("a", "b", "c"))).max() < 0.02
    assert "b lag 2" in fit.summary(full=True)


def test_a_switching_var_forecasts_as_enumeration_does():
    model, law = switching_var(rng := np.random.default_rng(10))
    z = rng.normal(size=23)
    past = model.sample(20, inputs={"z": z[:20]}, rng=rng)
    y = np.column_stack([past[name] for name in "abc"])
    data = {name: past[name] for name in "abcz"}
    first, means, covs, chances = model.filter(data).probs[-1] @ MOVES, [], [], []
    for path in itertools.product(range(2), repeat=3):
        mean, cov = np.r_[y[-1], y[-2]], np.zeros((6, 6))
        for step, k in enumerate(path):
            A = np.vstack([law.coefficients[k, :, :6], np.eye(3, 6)])
            mean = A @ mean + np.r_[law.intercept[k] + law.coefficients[k, :, 6] * z[20 + step], 0, 0, 0]
            cov = A @ cov @ A.T + np.pad(law.cov[k], (0, 3))
        means, covs = [*means, mean[:3]], [*covs, cov[:3, :3]]
        chances.append(first[path[0]] * MOVES[path[:2]] * MOVES[path[1:]])
    means, covs, chances = map(np.array, (means, covs, chances))
    ahead = model.forecast(data, 3, inputs={"z": z[20:]})
    found, mean = ahead["a,b,c"], chances @ means
    assert not ahead.approximate
    np.testing.assert_allclose(found.mean[2], mean)
    cov = np.einsum("p,pij->ij", chances, covs + means[:, :, None] * means[:, None]) - np.outer(mean, mean)
    np.testing.assert_allclose(found.cov[2], cov)
    np.testing.assert_allclose(
        chances @ stats.norm(means, np.sqrt(covs.diagonal(0, 1, 2))).cdf(found.quantile(0.05)[2]), 0.05
    )
    futures = model.sample(3, given=data, inputs={"z": z[20:]}, draws=8000, rng=0)
    drawn = np.array([futures[name][2::3] for name in "abc"])
    np.testing.assert_allclose(drawn.mean(axis=1), mean, atol=0.1)
    np.testing.assert_allclose(np.cov(drawn), cov, atol=0.2)


def test_a_long_simulation_of_a_var_has_normal_residuals():
    model, _ = switching_var(rng := np.random.default_rng(11))
    residuals = model.residuals(model.sample(5000, inputs={"z": rng.normal(size=5000)}, rng=rng))
    assert all(stats.kstest(residuals[name][2:], "norm").pvalue > 1e-3 for name in "abc")


def test_counts_that_depend_on_their_own_past_are_forecast_by_simulation():
    model = ut.HMM([1], [[1]], {"y": ut.Poisson(ut.Linear([1], [0.1], "y[t-1]"))})
    ahead, first = model.forecast({"y": [2, 5]}, 2), stats.poisson(np.exp(1.5))
    second = first.pmf(np.arange(60)) @ np.exp(1 + 0.1 * np.arange(60))
    assert ahead.approximate
    np.testing.assert_allclose(ahead["y"].mean[:, 0], [first.mean(), second], rtol=0.01)
    assert ahead["y"].quantile(0.9)[0, 0] == first.ppf(0.9)


@pytest.mark.parametrize("label", ["forest", "a vs b", 'say "[x]"', " padded", "x[t-1]", "é\n"])
def test_contrasts_are_saved_with_the_model(label, tmp_path):
    rng = np.random.default_rng(12)
    kinds = rng.choice(["!first", label], 80)
    data = {"kind": kinds, "y": 5 * (kinds == label) + rng.normal(size=80)}
    ut.HMM.learn(data, 1, covariates={"y": "kind"}).model.save(tmp_path / "model.json")
    model = ut.load(tmp_path / "model.json")
    assert model.emission.at({"kind": label}).mean.item() == pytest.approx(data["y"][kinds == label].mean())
    assert np.isfinite(model.log_likelihood({"kind": [label], "y": [5.0]}))  # one label alone is read rightly
    with pytest.raises(ut.UndertowError, match="'swamp', but it must be one of the labels"):
        model.smooth({"kind": ["swamp"], "y": [5.0]})


def test_text_moves_the_transitions():
    rng = np.random.default_rng(13)
    slopes = [[[0, 0, 0], [0, 2, 1]], [[0, -1, 0], [0, 0, 0]]]
    model = ut.HMM(START, ut.Logit([[0, -2], [-2, 0]], slopes, INPUTS), {"y": ut.Gaussian([0, 4], 1)})
    data, x = simulated(model, 300, rng)
    coded = ut.HMM.learn({"y": data["y"], "f": x[:, 1], "m": x[:, 2]}, 2, covariates=["f", "m"])
    fit = ut.HMM.learn({"y": data["y"], "habitat": data["habitat"]}, 2, covariates="habitat")
    assert fit.log_likelihood == pytest.approx(coded.log_likelihood)
    np.testing.assert_allclose(
        fit.model.stationary({"habitat": "marsh"}), coded.model.stationary({"f": 0, "m": 1}), 1e-3
    )
    drawn = model.sample(3, inputs={"z": [0, 0, 0], "habitat": LABELS}, rng=0)
    assert drawn["habitat"].tolist() == LABELS and np.isfinite(model.log_likelihood(drawn))


GAPPY = {"id": [1, 1, 1, 1, 2, 2], "t": [0, 1, 3, 4, 0, 1], "z": [1, None, None, 9, None, 3], "y": [0.0] * 6}


@pytest.mark.parametrize(
    ("way", "expected"),
    [
        ("previous", [1, 1, 1, 1, 9, 3, 3]),
        ("linear", [1, 3, 5, 7, 9, 3, 3]),
        ("mean", [1, 5, 5, 5, 9, 3, 3]),
        (0, [1, 0, 0, 0, 9, 0, 3]),
    ],
)
def test_fill_keeps_within_each_sequence_and_reaches_inserted_rows(way, expected):
    model = ut.HMM([1], [[1]], {"y": ut.Gaussian(ut.Linear([0], [1], "z"), 1)})
    data = ut.Sequences(GAPPY, by="id", time="t", step=1, fill={"z": way})
    for same_data in (data, pickle.loads(pickle.dumps(data)), data.select([0, 1])):
        np.testing.assert_allclose(model.predict(same_data)["y"].mean[:, 0], expected)


def test_a_missing_covariate_names_the_ways_to_fill_it():
    with pytest.raises(ut.UndertowError, match=r'row 1.*\'z\' is missing.*fill={"z": "previous"}.*"linear".*"mean"'):
        ut.HMM.learn(ut.Sequences(GAPPY, by="id"), 1, emission={"y": ut.Gaussian}, covariates={"y": "z"})
    labels = {"h": [None, "a", None, "b"]}
    assert ut.Sequences(labels, fill={"h": "previous"}).codes("h", "ab").tolist() == [0, 0, 0, 1]
    assert ut.Sequences(labels, fill={"h": "unknown"}).labels("h") == ("a", "b", "unknown")
    for fill, message in [({"h": "mean"}, "labels"), ({"h": "previos"}, "Did you mean"), ({"g": 0}, "fill names 'g'")]:
        with pytest.raises(ut.UndertowError, match=message):
            ut.Sequences(labels, fill=fill).labels("h")


def test_partitions_fill_and_fit_as_data_in_memory_do(tmp_path):
    pandas, rng = pytest.importorskip("pandas"), np.random.default_rng(16)
    model = ut.HMM(START, MOVES, {"y": random_law(ut.Poisson, ["rate"], rng)[0]})
    table = pandas.DataFrame(simulated(model, 200, rng)[0] | {"id": np.arange(200) // 40, "t": np.arange(200)})
    table.loc[[5, 99, 100], "z"] = np.nan
    for name, part in {"a": table[:100], "b": table[100:]}.items():
        part.to_parquet(tmp_path / f"{name}.parquet")
    options = {"by": "id", "time": "t", "fill": {"z": "linear"}}
    expected = model.fit(ut.Sequences(table, **options)).log_likelihood
    assert model.fit(ut.Partitions(tmp_path, **options)).log_likelihood == pytest.approx(expected)


def test_the_command_line_fits_forecasts_and_draws(tmp_path, capsys):
    from undertow.cli import main

    rng = np.random.default_rng(17)
    data, _ = simulated(ut.HMM(START, MOVES, {"y": random_law(ut.Poisson, ["rate"], rng)[0]}), 100, rng)
    rows = [
        f"{'' if t == 5 else z},{habitat},{y}" for t, (z, habitat, y) in enumerate(zip(*data.values(), strict=True))
    ]
    table, future, model = (str(tmp_path / name) for name in ("data.csv", "future.csv", "model.json"))
    (tmp_path / "data.csv").write_text("\n".join(["z,habitat,y", *rows]))
    (tmp_path / "future.csv").write_text("z,habitat\n0,marsh\n")
    fill = "--fill", "z=0"
    main(["fit", table, "--states", "1", "--emission", "Poisson", "--covariates", "y=z,habitat", *fill, "-o", model])
    assert "log rate: habitat[marsh vs field]" in capsys.readouterr().out
    main(["forecast", model, table, "--steps", "1", "--inputs", future, *fill])
    rate = ut.load(model).emission["y"].at({"z": 0, "habitat": "marsh"}).rate.item()
    assert f"{rate:.10f}"[:8] in capsys.readouterr().out
    main(["plot", model, table, "--show", "covariates", "--at", "habitat=marsh", "-o", str(tmp_path / "effects.svg")])
    assert (tmp_path / "effects.svg").read_text().count("marsh") == 2  # on an axis, and as the label that is held


@pytest.mark.parametrize("kind", ["rates", "durations", "sparse", "groups"])
def test_every_kind_of_chain_takes_covariates_on_its_emissions(kind):
    """Each of these is the plain chain in another form."""
    from scipy import linalg, sparse

    rng = np.random.default_rng(18)
    emission = {"y": random_law(ut.Poisson, ["rate"], rng)[0], "c": choices(rng)[0]}
    plain = ut.HMM(START, MOVES, emission)
    inputs, future = covariates(60, rng)[0], covariates(2, rng)[0]
    drawn = plain.sample(60, inputs=inputs, rng=rng)
    data = ut.Sequences(inputs | {"y": drawn["y"], "c": drawn["c"], "t": np.arange(60)}, time="t", step=1)
    leaving = 1 - MOVES.diagonal()
    other = {
        "rates": lambda: plain.replace(transition=ut.Rates(linalg.logm(MOVES))),
        "durations": lambda: plain.replace(
            transition=ut.Durations(1 - np.eye(2), ut.NegativeBinomial(1 / leaving - 1, 1))
        ),
        "sparse": lambda: plain.replace(transition=sparse.csr_array(MOVES)),
        "groups": lambda: ut.MixtureHMM([0.3, 0.7], [plain, plain]),
    }[kind]()
    assert other.log_likelihood(data) == pytest.approx(plain.log_likelihood(data))
    for verb in (lambda model: model.predict(data), lambda model: model.forecast(data, 2, inputs=future)):
        np.testing.assert_allclose(verb(other)["c"].probs, verb(plain)["c"].probs, atol=1e-7)
        np.testing.assert_allclose(verb(other)["y"].mean, verb(plain)["y"].mean, atol=1e-6)
    if kind != "groups":
        held = {"fixed": ["start", "transition", "c"]}
        assert other.fit(data, **held).log_likelihood == pytest.approx(plain.fit(data, **held).log_likelihood, abs=1e-4)


def test_fixed_and_tied_coefficients():
    rng = np.random.default_rng(14)
    model = ut.HMM(START, MOVES, {"y": ut.Poisson(ut.Linear([0, 2], [0.3, 0, 0], INPUTS))})
    data, x = simulated(model, 200, rng)

    def loss(numbers):
        return -forward(
            START, MOVES, density(stats.poisson(np.exp(numbers[:2] + (x @ numbers[2:])[:, None])), data["y"])
        )[0]

    fit = model.fit(data, tied="y.rate.coefficients", fixed=["start", "transition"])
    assert fit.free_parameters == 5
    assert fit.log_likelihood == pytest.approx(-optimize.minimize(loss, np.array([0, 2, 0.3, 0, 0])).fun, abs=1e-4)
    held = model.fit(data, fixed={"y.rate.coefficients": [True, False, False]}).model.emission["y"].rate
    assert (held.coefficients[:, 0] == 0.3).all() and held.coefficients[:, 1].all()


def test_a_spread_that_collapses_is_no_convergence():
    z = np.arange(60) % 2
    y = np.where(z, 1.0, np.random.default_rng(15).normal(size=60))
    model = ut.HMM([1], [[1]], {"y": ut.Gaussian(ut.Linear([0], [1], "z"), ut.Linear([0], [0], "z"))})
    assert not model.fit({"y": y, "z": z}).converged


LINE = ut.Linear([0, 1], [1], "z")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ut.HMM.learn({"y": [1.0, 2, 4]}, 1, covariates={"y": "y"}), "its own covariate"),
        (lambda: ut.Linear([0, 1], [1, 2], "z"), r"shape \(2, 1\)"),
        (lambda: ut.MultivariateGaussian([0, 0], ut.Linear(np.eye(2), [1], "z")), "full matrix"),
        (lambda: ut.Regression([0, 1], [[1], [1]], LINE, lags=1), "takes no Linear"),
        (lambda: ut.Regression([0], [[1]], sd=1, cov=[[1]], lags=1), "Give one of them"),
        (lambda: ut.HMM(START, ut.Linear(np.eye(2), [1], "z"), ut.Poisson([1, 2])), "ut.Logit"),
        (lambda: ut.HMM.learn({"y": [1.0, 2, 4], "z": [1, 3, 2]}, 1, covariates={"y.maen": "z"}), "'y.maen'.*'start'"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ut.UndertowError, match=message):
        call()


def test_elk_steps_against_a_plain_optimiser(shared):
    """No fit with this covariate is published. Each state that can take the one step of length 0 has an optimum.

    SciPy's BFGS starts near moveHMM's fit, in the better of the two; the other has a log-likelihood of -1880.806.
    """
    table = ut.read_table(shared / "data" / "elk.csv")
    step, angle, z = table["step_km"][:, None], table["angle"][:, None], table["dist_water"][:, None] / 1000
    tracks = [np.flatnonzero(table["id"] == name) for name in np.unique(table["id"])]

    def loss(numbers):
        a, b, c, d, turn, concentration, zero, leave = numbers[:16].reshape(8, 2)
        mean, sd, zero, first = np.exp(a + b * z), np.exp(c + d * z), np.sin(zero) ** 2, special.expit(numbers[16])
        steps = np.where(step == 0, zero, (1 - zero) * stats.gamma.pdf(step, (mean / sd) ** 2, scale=sd**2 / mean))
        rows = np.nan_to_num(steps, nan=1) * np.nan_to_num(
            stats.vonmises.pdf(angle, np.exp(concentration), turn), nan=1
        )
        moves = np.abs(np.eye(2) - special.expit(leave)[:, None])
        return -sum(forward(np.array([first, 1 - first]), moves, rows[own])[0] for own in tracks)

    guess = np.array([-1, 1.2, 0, 0, -1, 1.5, 0, 0, -3, 0.1, -0.5, -1.5, 0, 0.06, -2, -1, -1])
    best = optimize.minimize(loss, guess, options={"gtol": 1e-2})
    kinds, targets = (
        {"step_km": ut.Gamma, "angle": ut.VonMises},
        dict.fromkeys(["step_km.mean", "step_km.sd"], "dist_water"),
    )
    fit = ut.HMM.learn(ut.Sequences(table, by="id"), 2, emission=kinds, covariates=targets)
    assert fit.converged and fit.log_likelihood == pytest.approx(-best.fun, abs=1e-3)
    np.testing.assert_allclose(1000 * fit.model.emission["step_km"].mean.coefficients[:, 0], best.x[2:4], atol=2e-3)


def _site_column(kind, codes):
    pd, pl, pa = map(pytest.importorskip, ("pandas", "polars", "pyarrow"))
    text = np.array(["01", "02", "17"])[codes].tolist()
    return {
        "digits": lambda: pd.Categorical(text),
        "numbers": lambda: pd.Categorical(codes + 1, [9, 3, 1, 2]),
        "fractions": lambda: pd.Categorical(codes / 2),
        "bins": lambda: pd.cut(codes, [-1, 0, 1, 2]),
        "polars": lambda: pl.Series(text, dtype=pl.Categorical),
        "enum": lambda: pl.Series(text, dtype=pl.Enum(["17", "02", "01"])),
        "arrow": lambda: pa.DictionaryArray.from_arrays(2 - codes, [3, 2, 1], ordered=True),
        "text": lambda: (codes + 1).astype(str),
    }[kind]()


@pytest.mark.parametrize(
    ("kind", "reference"),
    [
        ("digits", 0),
        ("numbers", 2),
        ("fractions", 0),
        ("bins", 0),
        ("polars", 0),
        ("enum", 2),
        ("arrow", 2),
        ("text", 0),
    ],
)
def test_categories_become_contrasts_even_if_they_are_numbers(kind, reference):
    rng = np.random.default_rng(0)
    codes = rng.integers(3, size=90)
    y = np.array([0, 5, 1])[codes] + rng.normal(size=90)
    table = {"id": np.arange(90) % 2, "y": y, "site": _site_column(kind, codes)}
    for data in (ut.Sequences(table, by="id"), pickle.loads(pickle.dumps(ut.Sequences([table, table])))):
        mean = ut.HMM.learn(data, 1, emission={"y": ut.Gaussian}, covariates={"y": "site"}).model.emission["y"].mean
        means = np.array([y[codes == k].mean() for k in range(3)])
        np.testing.assert_allclose(mean.intercept, means[reference], atol=1e-4)
        effects = np.delete(means, reference) - means[reference]
        np.testing.assert_allclose(np.sort(mean.coefficients[0]), np.sort(effects), atol=1e-4)


def test_filled_categories_stay_labels_and_many_numbers_in_text_are_a_slope():
    pd = pytest.importorskip("pandas")
    y = np.random.default_rng(0).normal(size=40)

    def inputs(cells, **fill):
        data = ut.Sequences({"y": y, "x": cells}, fill=fill)
        return ut.HMM.learn(data, 1, emission={"y": ut.Gaussian}, covariates={"y": "x"}).model.emission["y"].inputs

    assert inputs(pd.Categorical([1, 2, None, 3] * 10, [2, 1, 3]), x=1) == ("x[1 vs 2]", "x[3 vs 2]")
    assert inputs(["1", "2", None, "3"] * 10, x=1) == ("x[2 vs 1]", "x[3 vs 1]")
    assert inputs([str(k / 2) for k in range(40)]) == inputs([True, None, False, True] * 10, x=0) == ("x",)


@pytest.mark.parametrize("term", ["n", "n[t-1]"])
def test_new_rows_refuse_values_of_a_covariate_that_the_model_describes(term, tmp_path, capsys):
    from undertow.cli import main

    mean = ut.Linear([0, 1], [[1, 1, 0.1], [2, 1, 0.1]], [term, "z", "y[t-1]"])
    model = ut.HMM(START, MOVES, {"n": ut.Poisson([1, 4]), "y": ut.Gaussian(mean, 1)})
    past, later = {"n": [1, 2], "y": [0.5, 1], "z": [0, 1]}, {"z": [0, 1], "n": [None, 3]}
    for call in (
        lambda: model.forecast(past, 2, inputs=later),
        lambda: model.sample(2, inputs=later),
        lambda: model.sample(2, given=past, inputs=later),
        lambda: model.stream().predict({"z": 0, "n": 3}),
    ):
        with pytest.raises(ut.UndertowError, match=r"values of 'n'.*Leave it out"):
            call()
    plain, whole = (
        model.sample(2, given=past, inputs={"z": [0, 1], **more}, rng=0)["y"]
        for more in ({}, {"n": [None, None], "y": [7, 8]})
    )
    np.testing.assert_array_equal(plain, whole)
    model.save(tmp_path / "model.json")
    (tmp_path / "new.csv").write_text("z,n\n0,1\n1,3\n")
    assert main(["sample", str(tmp_path / "model.json"), "--steps", "2", "--inputs", str(tmp_path / "new.csv")])
    assert "values of 'n'" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [ut.Gaussian, ut.Categorical])
def test_a_lagged_covariate_may_be_absent_only_on_the_first_rows(kind):
    rng = np.random.default_rng(0)
    table = {"id": np.arange(60) // 20, "y": rng.integers(2, size=60).astype(float), "z": rng.normal(size=60)}

    def learn(term="z[t-2]", kind=kind):
        return ut.HMM.learn(ut.Sequences(table, by="id"), 1, emission={"y": kind}, covariates={"y": term})

    assert not learn("z").remarks
    assert "6 rows have values left unscored" in learn().summary() and "the same rows" in learn().remarks[-1]
    table["z"][25] = np.nan
    with pytest.raises(ut.UndertowError, match=r"row 7.*'z\[t-2\]' is missing.*fill="):
        learn()
    assert learn(kind=ut.Regression.of(lags=1)).remarks[0].startswith("7 rows")
    table["y"][27] = np.nan
    assert learn().observations == 53 and learn().remarks[0].startswith("6 rows")


def test_covariates_on_a_state_that_is_seen_without_mistakes_are_refused():
    table = {"t": np.arange(40.0), "state": np.arange(40) // 3 % 2, "z": np.arange(40) % 5}
    with pytest.raises(ut.UndertowError, match=r"without mistakes.*\"transition\": \['z'\]"):
        ut.HMM.learn(ut.Sequences(table, time="t"), transition=ut.Rates.of(observed="state"), covariates={"state": "z"})


def test_a_logit_takes_its_inputs_by_column():
    law = ut.Logit([[0, -2], [-1, 0]], np.arange(12).reshape(2, 2, 3) / 9, INPUTS)
    np.testing.assert_allclose(law.probs({"habitat": "marsh", "z": 0.3}), law.probs([0.3, 0, 1]))
    np.testing.assert_allclose(law.probs({"habitat": "field", "z": [1, 2]}), law.probs([[1, 0, 0], [2, 0, 0]]))


@pytest.mark.parametrize(("column", "setting"), [("t", "time"), ("id", "by")])
def test_a_covariate_that_is_the_time_or_the_id_must_be_copied(column, setting):
    data = ut.Sequences({"id": [1, 1, 2, 2], "t": [0, 1, 0, 1], "y": [0.1, 2, 3, 1]}, by="id", time="t")
    with pytest.raises(ut.UndertowError, match=f"used as {setting}=.*copy it under another name"):
        ut.HMM.learn(data, 2, covariates=[column])
