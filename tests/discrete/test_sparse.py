"""Sparse chains against the dense HMM, and against recursions in logs where floats underflow."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import logsumexp

import undertow as ut
from undertow.algorithms.discrete.sparse import passes
from undertow.models.hmm import sparse_engine as engine
from undertow.models.hmm import sparse_transition
from undertow.models.hmm.sparse_engine import SparseEngine

SHAPES = ("random", "band", "forward", "hub")


def matrix(states, shape, rng):
    sources = np.repeat(np.arange(states), 3)
    targets = sources + np.tile(np.arange(3), states)
    targets = targets.clip(max=states - 1) if shape == "forward" else targets % states
    if shape == "random":
        targets = np.where(targets == (sources + 1) % states, targets, rng.integers(states, size=len(sources)))
    if shape == "hub":
        every, hub = np.arange(states), np.zeros(states, int)
        sources, targets = np.r_[sources, every, hub], np.r_[targets, hub, every]
    weights = sparse.csr_array((rng.uniform(0.1, 1, len(sources)), (sources, targets)), shape=(states, states))
    return sparse.csr_array(weights / weights.sum(axis=1)[:, None])


def emission(kind, states, rng):
    return [
        ut.Gaussian(rng.normal(size=states), rng.uniform(0.5, 2, states)),
        ut.Gaussian(30.0 * np.arange(states), 1),  # neighbours are too far apart for floats
        ut.Categorical(rng.dirichlet(np.ones(4), states), list("abcd")),
        ut.Poisson(rng.uniform(1, 9, states)),
        {"x": ut.StudentT(rng.normal(size=states), 1, 5), "c": ut.Categorical(rng.dirichlet(np.ones(3), states))},
        ut.MultivariateGaussian(rng.normal(size=(states, 2)), np.tile([[1, 0.3], [0.3, 1]], (states, 1, 1))),
    ][kind]


def case(seed):
    """A sparse model, its dense twin, and a ragged panel with gaps and some known states."""
    rng = np.random.default_rng(seed)
    states = int(rng.choice([2, 5, 16, 17, 40]))
    moves, start = matrix(states, SHAPES[seed % 4], rng), rng.dirichlet(np.ones(states))
    start = np.eye(states)[0] if seed % 3 == 0 else start
    model = ut.HMM(start, moves, emission(seed % 6, states, rng))
    dense = model.replace(transition=moves.toarray())
    table = dense.sample(150, draws=4, rng=rng).columns()
    keep = np.concatenate([np.arange(150) < length for length in (150, 1, 37, 2)])
    table = {name.replace("[", "_").replace("]", ""): column[keep] for name, column in table.items()}
    for name in table.keys() - {"sequence"}:
        table[name] = np.ma.array(table[name], mask=rng.random(keep.sum()) < (0.9 if name == "state" else 0.1))
    known = "state" if seed % 5 < 2 else None
    if not known:
        del table["state"]
    return model, dense, ut.Sequences(table, by="sequence"), known


def same(ours, theirs):
    ours, theirs = ours.columns(), theirs.columns()
    assert list(ours) == list(theirs)
    for name in ours:
        assert_allclose(ours[name], theirs[name], rtol=1e-7, atol=1e-10)


@pytest.fixture(params=["whole", "blocks"])
def blocks(request, monkeypatch):
    if request.param == "blocks":
        monkeypatch.setattr(passes, "_BLOCK", 256)
        monkeypatch.setattr(passes, "_EVIDENCE", 1)
        monkeypatch.setattr(engine, "_TWO_ENDED_MOVES", 1)
        monkeypatch.setattr(engine, "_TWO_ENDED_ROWS", 2)


@pytest.mark.parametrize("seed", range(12))
def test_every_verb_equals_the_dense_hmm(seed, blocks):
    model, dense, data, known = case(seed)
    assert type(model._engine) is SparseEngine is not type(dense._engine)
    for options in ({}, {"per_row": True}, {"per_sequence": True}):
        ours, theirs = (each.log_likelihood(data, known=known, **options) for each in (model, dense))
        assert_allclose(ours, theirs, rtol=1e-10, atol=1e-10)
    assert_allclose(*(each.log_likelihood(data.select([0]), known=known) for each in (model, dense)), rtol=1e-10)
    for verb in ("filter", "smooth", "predict", *["residuals"] * (seed % 6 != 2)):
        same(getattr(model, verb)(data, known=known), getattr(dense, verb)(data, known=known))
    same(model.forecast(data, 3, known=known), dense.forecast(data, 3, known=known))
    ours, theirs = (each.smooth(data, joint=True, known=known).joint("state") for each in (model, dense))
    assert_allclose(ours.probs, theirs.probs, atol=1e-10)
    assert ours.nodes == theirs.nodes
    ours, theirs = model.decode(data, known=known), dense.decode(data, known=known)
    assert_allclose(ours.log_probability, theirs.log_probability, rtol=1e-12)
    assert (ours.states == theirs.states).mean() > 0.9  # paths may tie over blank rows
    assert_allclose(model.stationary(), dense.stationary(), rtol=1e-9)
    assert_allclose(model.dwell_times(), dense.dwell_times())


@pytest.mark.parametrize("seed", range(12))
def test_a_step_of_em_equals_the_dense_one(seed, blocks):
    model, dense, data, known = case(seed)
    ours, theirs = (each.fit(data, known=known, max_iter=1, pseudocounts=seed % 2) for each in (model, dense))
    assert_allclose(ours.history, theirs.history, rtol=1e-8)
    assert_allclose(ours.model.transition.toarray(), theirs.model.transition, atol=1e-7)
    assert_array_equal(ours.estimates["transition"], ours.model.transition.data)
    assert ours.free_parameters == theirs.free_parameters


def ring(states=6):
    rng = np.random.default_rng(1)
    model = ut.HMM(np.full(states, 1 / states), matrix(states, "band", rng), ut.Gaussian(3.0 * np.arange(states), 1))
    return model, model.replace(transition=model.transition.toarray()), model.sample(60, draws=8, rng=rng)


@pytest.mark.parametrize("how", ["plain", "fixed", "tied", "stationary", "weighted"])
def test_fits_and_their_errors_equal_the_dense_ones(how):
    model, dense, data = ring()
    steps = (np.arange(6) - np.arange(6)[:, None]) % 6
    options = {"fixed": {"start": True}, "tol": 1e-12}
    if how == "fixed":
        options["fixed"]["transition"] = steps == 0
    if how == "tied":
        model = model.replace(transition=sparse.csr_array((steps < 3) / 3))
        dense, options["tied"] = dense.replace(transition=(steps < 3) / 3), {"transition": (steps + 1) * (steps < 3)}
    if how == "stationary":
        options = {"start": "stationary", "tol": 1e-12}
    if how == "weighted":
        table = {"x": data["observation"], "id": np.arange(8).repeat(60), "w": np.linspace(0.5, 3, 8).repeat(60)}
        data = ut.Sequences(table, by="id", weight="w")
    ours, theirs = model.fit(data, **options), dense.fit(data, **options)
    assert ours.converged
    assert_allclose(ours.log_likelihood, theirs.log_likelihood, atol=1e-5)
    assert ours.parameters == pytest.approx(theirs.parameters, abs=1e-3)
    assert_allclose(ours.standard_errors["transition"], theirs.standard_errors["transition"][steps < 3], rtol=0.01)
    assert "sparse, with 18 moves" in ours.summary()
    if how == "plain":
        assert_allclose(*(fit.interval(lambda m: m.dwell_times()) for fit in (ours, theirs)), rtol=0.03)


def test_a_mask_may_be_sparse_or_follow_the_stored_entries():
    model, _, data = ring()
    stays = sparse.eye_array(6, dtype=bool)
    for mask in (stays, stays.toarray()[model.transition.nonzero()]):
        fitted = model.fit(data, fixed={"transition": mask}, max_iter=2).model.transition
        assert_array_equal(fitted.diagonal(), model.transition.diagonal())
        assert (fitted != model.transition).nnz == 12
    with pytest.raises(ut.UndertowError, match=r"shape of transition, which is \(6, 6\), or"):
        model.fit(data, fixed={"transition": [True, False]})


def in_logs(model, x):
    """The log-likelihood and the posterior."""
    with np.errstate(divide="ignore"):
        moves, alpha = np.log(model.transition.toarray()), [np.log(model.start)]
    logs, beta = model.emission.log_density(x[None]).T, [np.zeros(len(moves))]
    alpha[0] = alpha[0] + logs[0]
    for t in range(1, len(x)):
        alpha.append(np.logaddexp.reduce(alpha[-1][:, None] + moves, axis=0) + logs[t])
        beta.append(np.logaddexp.reduce(moves + beta[-1] + logs[-t], axis=1))
    return logsumexp(alpha[-1]), np.exp(np.array(alpha) + beta[::-1] - logsumexp(alpha[-1]))


@pytest.mark.parametrize("seed", range(4))
def test_a_state_that_sinks_far_below_the_floats_comes_back(seed, blocks):
    rng, states = np.random.default_rng(seed), 35
    model = ut.HMM(
        np.eye(states)[0], matrix(states, "forward", rng), ut.Gaussian(np.arange(states), [1, 0.2][seed % 2])
    )
    # The data first lure the chain to its end, and then show that it never left its beginning.
    x = np.r_[np.linspace(0, 34, 40), np.full(100, 34.0), np.full(400, 1.0), 900, np.linspace(1, 20, 50)]
    x += rng.normal(size=len(x))
    total, probs = in_logs(model, x)
    assert probs[100, :25].sum() > 0.99
    assert_allclose(model.log_likelihood(x), total, rtol=1e-12)
    assert_allclose(model.smooth(x).probs, probs, atol=1e-6)
    assert_allclose(
        model.decode(x).log_probability,
        ut.algorithms.viterbi(
            model.start, model.transition.toarray(), model.emission.log_density(x[None]).T
        ).log_probability,
    )
    assert model.sample(given=x, rng=0).states[100] < 25
    stream = model.stream()
    for value in x[:260]:
        stream.update(value)
    assert_allclose(stream.log_likelihood, in_logs(model, x[:260])[0], rtol=1e-12)


def test_a_chance_near_the_least_float_is_kept():
    moves = sparse.csr_array([[1, 1e-300, 0], [0, 1, 1e-300], [0, 0, 1]])
    model = ut.HMM([1, 0, 0], moves, ut.Categorical([[1, 0], [1, 0], [0, 1]]))
    assert_allclose(model.log_likelihood([0, 0, 0, 1]), np.log(2) - 600 * np.log(10))
    assert_allclose(model.smooth([0, 0, 0, 1]).probs[1], [0.5, 0.5, 0])


def test_impossible_data_are_placed(blocks):
    model = ut.HMM([1, 0], sparse.csr_array([[0.5, 0.5], [0, 1]]), ut.Categorical(np.eye(2)))
    data = [np.zeros(3, int), np.r_[np.zeros(20, int), 1, np.zeros(40, int)], np.array([1])]
    dense = model.replace(transition=model.transition.toarray())
    assert_allclose(*(each.log_likelihood(data, per_sequence=True) for each in (model, dense)))
    assert_allclose(*(each.log_likelihood(data, per_row=True) for each in (model, dense)))
    assert model.log_likelihood(data[1]) == model.log_likelihood(data[1][:42]) == -np.inf
    for verb in (model.filter, model.smooth, model.decode, model.predict, model.fit):
        with pytest.raises(ut.ImpossibleEvidence, match="sequence 1, row 21"):
            verb(data)
    stream = model.stream(lag=1)
    stream.update(0), stream.update(1)
    with pytest.raises(ut.ImpossibleEvidence, match="row 2 of the stream"):
        stream.update(0)
    assert stream.update(1).probs.tolist() == [[0, 1]]


@pytest.mark.parametrize("lag", [0, 3])
@pytest.mark.parametrize("lags", [0, 2])
def test_streams_equal_the_dense_ones(lag, lags):
    model, dense, sample = ring()
    if lags:
        law = ut.Regression(np.arange(6.0), np.full((6, 2), 0.2), 1, lags=2)
        model, dense = model.replace(emission=law), dense.replace(emission=law)
    ours, theirs = model.stream(lag), dense.stream(lag)
    for t, value in enumerate([*sample["observation"][:7], None, 2.0]):
        if t >= 2 and t < 8:
            same(ours.predict(), theirs.predict())
        answer, expected = ours.update(value), theirs.update(value)
        assert answer is expected is None or np.allclose(answer.probs, expected.probs)
        ours = pickle.loads(pickle.dumps(ours))
    assert_allclose(ours.log_likelihood, theirs.log_likelihood)
    if lag:
        same(ours.flush(), theirs.flush())


def test_draws_follow_their_laws(blocks):
    model, dense, _ = ring()
    model, dense = (each.replace(emission=ut.Gaussian(np.arange(6.0), 2)) for each in (model, dense))
    data, draws = [np.arange(20.0) % 6, np.array([3.0, 1.0])], 4000

    def shares(sample):
        return np.vstack(
            [np.eye(6)[[x.states for x in sample.split()[at : at + draws]]].mean(axis=0) for at in (0, draws)]
        )

    assert_allclose(shares(model.sample(given=data, draws=draws, rng=0)), dense.smooth(data).probs, atol=0.035)
    assert_allclose(shares(model.sample(3, given=data, draws=draws, rng=0)), dense.forecast(data, 3).probs, atol=0.035)
    states = model.sample(60_000, rng=0).states
    counts = np.bincount(6 * states[:-1] + states[1:], minlength=36).reshape(6, 6)
    assert_allclose(counts / counts.sum(axis=1, keepdims=True), dense.transition, atol=0.03)
    assert_array_equal(counts > 0, dense.transition > 0)


def test_an_autoregression_is_forecast_by_simulation():
    model, dense, sample = ring()
    law = ut.Regression(np.arange(6.0), np.full((6, 1), 0.5), 1, lags=1)
    ours, theirs = (each.replace(emission=law).forecast(sample.split()[0], 3) for each in (model, dense))
    assert ours.approximate
    assert_allclose(ours["observation"].mean, theirs["observation"].mean, atol=0.1)
    assert_allclose(ours.probs, theirs.probs)


def line(states, up, down):
    moves = sparse.diags_array([np.full(states - 1, down), np.full(states - 1, up)], offsets=[-1, 1])
    return ut.HMM(
        np.full(states, 1 / states), moves + sparse.diags_array(1 - moves.sum(axis=1)), ut.Poisson(np.ones(states))
    )


@pytest.mark.parametrize(("up", "down"), [(0.3, 0.3), (0.1, 0.4), (0.5, 0.499), (2e-13, 1e-13)])
def test_the_stationary_law_of_a_long_line(up, down):
    logs = np.arange(5000) * np.log(up / down)
    assert_allclose(line(5000, up, down).stationary(), np.exp(logs - logsumexp(logs)), rtol=1e-8, atol=1e-200)


def test_parts_that_seldom_or_never_meet():
    def two_rings(link):
        moves = np.kron(np.eye(2), np.roll(np.eye(3), 1, axis=1))
        moves[0, 3], moves[3, 0] = link, 3 * link
        return ut.HMM(np.eye(6)[0], sparse.csr_array(moves / moves.sum(axis=1)[:, None]), ut.Poisson(np.ones(6)))

    assert_allclose(two_rings(1e-12).stationary(), np.repeat([0.25, 1 / 12], 3), rtol=1e-7)
    for link, words in ((1e-30, "too rarely"), (0, "never meet")):
        with pytest.raises(ut.UndertowError, match=words):
            two_rings(link).stationary()


def test_a_dense_matrix_that_is_mostly_zeros_takes_the_sparse_way(monkeypatch):
    rng = np.random.default_rng(0)
    model = ut.HMM(np.full(300, 1 / 300), matrix(300, "band", rng).toarray(), ut.Gaussian(np.arange(300.0), 3))
    sample, options = model.sample(200, rng=0), {"fixed": {"transition": np.eye(300), "sd": True}, "max_iter": 1}
    ours = model.fit(sample, **options), model.fit(sample.columns(), known="state", **options)
    assert type(model._engine) is SparseEngine
    monkeypatch.setattr(sparse_transition, "_FEWEST_STATES", 10**6)
    plain = model.replace()
    assert type(plain._engine) is not SparseEngine
    theirs = plain.fit(sample, **options), plain.fit(sample.columns(), known="state", **options)
    for fit, expected in zip(ours, theirs, strict=True):
        assert_allclose(fit.model.transition, expected.model.transition, atol=1e-7)
        assert_array_equal(fit.estimates["transition"], fit.model.transition)
        assert_array_equal(fit.unreached["transition"], expected.unreached["transition"])
        assert fit.free_parameters == expected.free_parameters
    assert repr(model) == repr(plain)


def test_a_hundred_thousand_states(tmp_path):
    states, rng = 100_000, np.random.default_rng(0)
    law = ut.Gaussian(np.arange(states, dtype=float), 2)
    model = ut.HMM(np.full(states, 1 / states), matrix(states, "random", rng), law)
    model.save(tmp_path / "model.json")
    model = ut.load(tmp_path / "model.json")
    sample = model.sample(12, rng=0)
    assert "sparse, with" in repr(model)
    assert_array_equal(model.decode(sample).states, sample.states)
    assert_array_equal(model.smooth(sample).probs.argmax(axis=1), sample.states)
    assert_allclose(model.stationary() @ model.transition, model.stationary(), rtol=1e-10)
    assert model.stream().update(7.0).probs.argmax() == 7
    fit = model.fit(sample, fixed=["mean", "sd"], max_iter=1)
    assert fit.log_likelihood > model.log_likelihood(sample)
    assert "too many free parameters" in fit.summary()


def test_model_files_and_formats_keep_every_digit(tmp_path):
    model = ring()[0]
    model.save(tmp_path / "model.json")
    forms = [sparse.coo_matrix, sparse.csc_array, sparse.lil_array, sparse.dok_array, sparse.dia_array]
    others = [model.replace(transition=form(model.transition)) for form in forms]
    for other in (ut.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model)), *others):
        assert isinstance(other.transition, sparse.csr_array)
        assert_array_equal(other.transition.data, model.transition.data)
        assert_array_equal(other.transition.indices, model.transition.indices)


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([[1, 0], [0, 0]], r"sum of transition\[1\] is 0.*move to itself"),
        ([[1, 0], [-0.5, 1.5]], r"transition\[1, 0\] is -0.5"),
        ([[1, 0], [np.nan, 1]], r"transition\[1, 0\] is nan"),
        ([[1, 0, 0], [0, 1, 0]], r"shape \(K, K\)"),
        (np.eye(3), r"\(2,\) and \(3, 3\)"),
        (np.eye(2) + 0j, "real numbers"),
    ],
)
def test_bad_matrices_are_refused(rows, words):
    with pytest.raises(ut.UndertowError, match=words):
        ut.HMM([1, 0], sparse.csr_array(np.array(rows)), ut.Poisson([1, 2]))


@pytest.mark.parametrize("shape", ["band", "forward"])
def test_learn_needs_only_the_allowed_moves(shape):
    rng = np.random.default_rng(2)
    moves = 0.2 * matrix(7, shape, rng) + 0.8 * sparse.eye_array(7)
    truth = ut.HMM(np.eye(7)[0], moves, ut.Gaussian(3.0 * rng.permutation(7), 1))
    data = truth.sample(40, draws=15, rng=rng)
    fit = ut.HMM.learn(data, transition=moves != 0, emission=ut.Gaussian, starts=3)
    assert_array_equal(fit.model.transition.indices, truth.transition.indices)
    assert fit.log_likelihood > truth.fit(data).log_likelihood - 2
    counted = ut.HMM.learn(
        ut.Sequences(data.columns(), by="sequence"),
        transition=moves.toarray(),
        known="state",
        emission={"observation": None},
    )
    assert_allclose(counted.model.emission["observation"].mean, truth.emission.mean, atol=0.7)


def test_what_does_not_combine_is_refused_by_name():
    model, _, data = ring()
    table = {"x": data["observation"], "z": np.arange(480.0)}
    for call, words in (
        (lambda: ut.HMM.learn(table, transition=model.transition, covariates="z"), "sparse transition"),
        (lambda: ut.HMM.learn(data, transition=model.transition, groups=2), "Groups cannot be combined with Sparse"),
        (lambda: ut.HMM.learn(data, 4, transition=model.transition), "6 states"),
        (lambda: ut.algorithms.viterbi(model.start, model.transition, np.zeros((2, 6))), "dense array"),
        (lambda: model.stationary(inputs=[1]), "no covariate"),
    ):
        with pytest.raises(ut.UndertowError, match=words):
            call()


def test_pictures_of_many_states():
    plt = pytest.importorskip("matplotlib.pyplot")
    model = line(3000, 0.3, 0.3).replace(emission=ut.Gaussian(np.arange(3000.0), 2))
    data = model.sample(30, rng=0)
    for ax in (model.decode(data).plot(), model.smooth(data).plot(), model.plot("check", data)):
        assert sum(len(each.get_children()) for each in ax.figure.axes) < 200
    assert len(model.plot("transitions").collections[0].get_offsets()) == model.transition.nnz
    assert len(ring()[0].plot("transitions").texts) >= 6
    plt.close("all")


def test_covariates_on_emissions_equal_the_dense_hmm():
    model, dense, sample = ring()
    rng = np.random.default_rng(0)
    table = {"x": sample["observation"], "c": rng.integers(2, size=480), "z": rng.normal(size=480)}
    laws = {
        "x": ut.Gaussian(ut.Linear(3.0 * np.arange(6), rng.normal(size=(6, 1)), ["z"]), 3),
        "c": ut.Categorical(ut.Linear(rng.normal(size=(6, 2)), rng.normal(size=(6, 2, 1)), ["z"])),
    }
    model, dense = model.replace(emission=laws), dense.replace(emission=laws)
    same(model.smooth(table), dense.smooth(table))
    same(*(each.forecast(table, 2, inputs={"z": [0, 1]}) for each in (model, dense)))
    assert_allclose(*(each.fit(table, max_iter=1).history for each in (model, dense)))
    with pytest.raises(ut.UndertowError, match="covariates on the start"):
        model.replace(start=ut.Linear(np.zeros(6), np.ones((6, 1)), ["z"]))
