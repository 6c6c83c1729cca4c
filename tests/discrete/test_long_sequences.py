"""Cutting into lanes, checkpoints, threads and the fall back to logs never change an answer."""

import numpy as np
import pytest
from scipy import stats

import undertow as ut
from tests.discrete.oracle import Enumeration, family, random_data, random_network, random_table, steps_that_fit
from tests.discrete.textbook import path_log_probability, recursions
from undertow.algorithms.discrete import call, lanes
from undertow.algorithms.discrete.e_step import Expectations
from undertow.algorithms.discrete.run import Problem, run
from undertow.core import verbs
from undertow.models.network.methods import EXACT


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)


def check_against_textbook(hmm, sequences):
    smoothed, filtered, paths = (verb(sequences).split() for verb in (hmm.smooth, hmm.filter, hmm.decode))
    scores = hmm.log_likelihood(sequences, per_sequence=True)
    for at, values in enumerate(sequences):
        logs = np.nan_to_num(stats.norm.logpdf(values[:, None], hmm.emission.mean, hmm.emission.sd))
        score, forward, both, best = recursions(hmm, logs)
        close([scores[at], smoothed[at].log_likelihood, filtered[at].log_likelihood], score)
        slack = 1e-9 + 1e-14 * abs(score)  # the textbook's own rounding
        np.testing.assert_allclose(filtered[at].probs, forward, atol=slack)
        np.testing.assert_allclose(smoothed[at].probs, both, atol=slack)
        close([paths[at].log_probability, path_log_probability(hmm, logs, paths[at].states)], best)


def transition(rng, kind, states):
    dense, stay = random_table(rng, (states, states)), np.eye(states)
    shifted = np.roll(stay, 1, axis=1)
    table = {
        "dense": dense,
        "sticky": stay + 1e-3 * dense,
        "banded": stay + 0.1 * (shifted + shifted.T),
        "periodic": shifted,
        "left to right": stay + 0.01 * np.triu(shifted),
    }[kind]
    return table / table.sum(axis=1, keepdims=True)


@pytest.fixture(params=[False, True], ids=["kept", "recomputed"])
def memory(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(call, "KEPT_FLOATS", 2**12)
        monkeypatch.setattr(call, "BLOCK_FLOATS", 2**8)
    call.workspace.cache_clear()
    yield
    call.workspace.cache_clear()


@pytest.mark.parametrize("kind", ["dense", "sticky", "banded", "periodic", "left to right"])
@pytest.mark.parametrize(("states", "spacing"), [(2, 0.3), (3, 2), (5, 45), (18, 1), (37, 3)])
def test_hmms_equal_the_textbook(kind, states, spacing, memory):
    rng = np.random.default_rng(states)
    emission = ut.Gaussian(spacing * np.arange(states), rng.uniform(0.8, 1.2, states))
    hmm = ut.HMM(np.eye(states)[0], transition(rng, kind, states), emission)
    lengths = [1500, 1, 600] + [9] * 20 if states % 2 else [2100]
    sequences = [hmm.sample(length, rng=rng)["observation"] for length in lengths]
    sequences[0][rng.random(lengths[0]) < 0.1] = np.nan
    check_against_textbook(hmm, sequences)
    sequences[0][[300, 1000]] = emission.mean[-1] + 40, -60  # outliers that favour states long left behind
    check_against_textbook(hmm, sequences[:1])


def test_a_long_sequence_really_is_cut_and_a_slow_one_reaches_further(monkeypatch):
    reaches, tried, arrange = [], [], lanes.arrange_one
    monkeypatch.setattr(lanes, "arrange_one", lambda *given: tried.append(given[2]) or arrange(*given))
    for stay in (0.6, 0.99):
        hmm = ut.HMM([0.5, 0.5], [[stay, 1 - stay], [1 - stay, stay]], ut.Gaussian([0, 0.2], 1))
        observations = verbs.shards(hmm._engine, hmm.sample(30_000, rng=0))
        problem = hmm._problem(observations, EXACT["auto"])
        run(problem, "score")
        reaches.append(tried[-1])
        assert len(arrange(30_000, problem.plan, reaches[-1], False).pieces) > 8
    assert lanes.UNCUT < reaches[0] < reaches[1]


@pytest.mark.parametrize("seed", range(40))
def test_cut_networks_equal_uncut_ones(seed, memory, monkeypatch):
    rng = np.random.default_rng(seed)
    dbn = random_network(rng)
    data = random_data(rng, dbn, 2500)

    def answers():
        posteriors = dbn.smooth(data), dbn.filter(data), dbn.forecast(data, 2)
        tables = [posterior[name].probs for posterior in posteriors for name in posteriors[0]]
        return [dbn.log_likelihood(data), dbn.decode(data).log_probability, *tables]

    cut = answers()
    monkeypatch.setattr(lanes, "SHORTEST_CUT", 10**9)
    for ours, plain in zip(cut, answers(), strict=True):
        close(ours, plain)


@pytest.mark.parametrize("seed", range(12))
def test_large_slices_agree_between_methods_and_widths(seed):
    """Tables this large are transposed, and vectorised along their own axes, when they run in one lane."""
    rng = np.random.default_rng(seed)
    names = [f"x{i}" for i in range(5)]
    sizes = dict(zip(names, rng.integers(2, 5, 5).tolist(), strict=True))
    nodes = {}
    for name in names:
        parents = sorted({name, *rng.choice(names, 2).tolist()})
        table = ut.Categorical(random_table(rng, [sizes[other] for other in (*parents, name)]))
        nodes[name] = ut.Node(table, [f"{p}[t-1]" for p in parents], ut.Categorical(random_table(rng, sizes[name])))
    nodes["y"] = ut.Node(ut.Gaussian(rng.normal(size=[sizes[n] for n in names[1:4]]), 0.5), names[1:4])
    dbn, data = ut.DBN(nodes), {"y": rng.normal(size=8)}
    flat = dbn.smooth(data, joint=True, method="flat")
    for copies in (1, 20):
        posterior = dbn.smooth([data] * copies, joint=True, method="interface").split()[0]
        for name in names:
            close(posterior.joint(name).probs, flat.joint(name).probs)
        best = dbn.decode([data] * copies, method="interface").log_probability
        close(best / copies, dbn.decode(data, method="flat").log_probability)


def e_step(model, data, method="auto"):
    observations = verbs.shards(model._engine, data)
    pattern = observations.pattern(model._network.structure)._replace(statistics=True)
    return Expectations(Problem(*model._prepare(pattern, EXACT[method]), observations))(model._network.laws)[1]


@pytest.mark.parametrize("seed", range(100))
def test_expected_statistics_equal_enumeration(seed):
    rng = np.random.default_rng(seed)
    dbn = random_network(rng)
    steps, copies = steps_that_fit(dbn), int(rng.choice([1, 19]))
    data = random_data(rng, dbn, steps)
    exact, expected = Enumeration(dbn, data, steps), {}
    for name, node in dbn.nodes.items():
        summed_out = name not in dbn._network.structure.max_child_lag and np.ndim(data.get(name, [])) == 1
        for t in range(1 if node.static else steps):
            law, parents = family(dbn, name, t)
            value = data[name][t] if name in data else None
            if name in exact.discrete and not (summed_out and value is None):
                expected[id(law)] = expected.get(id(law), 0) + exact.joint([*parents, (name, t)])
            elif name not in exact.discrete and value is not None:
                sums = law.statistics(np.reshape(value, (-1, 1)), exact.joint(parents).reshape(-1, 1))
                expected[id(law)] = expected.get(id(law), 0) + sums
    for method in ("interface", "flat"):
        found = e_step(dbn, [data] * copies, method)
        for key, law in dbn._network.laws.items():
            close(found.get(key, 0) / copies, expected.get(id(law), 0))


@pytest.mark.parametrize("states", [2, 5])
def test_counts_of_a_cut_chain_are_its_summed_joint_posteriors(states, memory):
    rng = np.random.default_rng(states)
    emission = ut.Categorical(random_table(rng, (states, 4)))
    hmm = ut.HMM(random_table(rng, states), transition(rng, "dense", states), emission)
    for length in (77, 5000):
        symbols = hmm.sample(length, rng=rng)["observation"]
        found, posterior = e_step(hmm, symbols), hmm.smooth(symbols, joint=True)
        close(found["state", 0], posterior.probs[0])
        close(found["state", -1], posterior.joint("state").probs.sum(axis=0))
        close(found["observation", -1], posterior.probs.T @ np.eye(4)[symbols])


@pytest.mark.parametrize(("rows", "draws"), [(40, 4000), (3000, 1)])
def test_an_hmms_drawn_paths_move_as_its_joint_posterior_says(rows, draws):
    moves = [[0.8, 0.2, 0], [0.1, 0.6, 0.3], [0.3, 0, 0.7]]
    hmm = ut.HMM([0.2, 0.8, 0], moves, ut.Gaussian([0, 1, 2], 1))
    data = hmm.sample(rows, rng=0)["observation"]
    pairs = hmm.smooth(data, joint=True).joint("state").probs.reshape(rows, 9)[1:]
    samples = [hmm.sample(given=data, draws=draws, rng=seed) for seed in range(max(400 // draws, 1))]
    paths = np.vstack([sample["state"].reshape(draws, -1) for sample in samples])
    counts = np.array([np.bincount(each, minlength=9) for each in (3 * paths[:, :-1] + paths[:, 1:]).T])
    assert not counts[pairs == 0].any()
    scores = ((counts - len(paths) * pairs) / np.sqrt(len(paths) * pairs * (1 - pairs) + 1e-9))[len(paths) * pairs > 20]
    assert np.abs(scores).max() < 5.5 and scores.std() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("apart", [2.0, 0.1])  # only the first forgets in time to be cut
def test_a_long_chain_that_moves_one_way(apart):
    moves = np.eye(4) + 2e-4 * np.eye(4, k=1)
    hmm = ut.HMM([1, 0, 0, 0], moves / moves.sum(axis=1, keepdims=True), ut.Gaussian(apart * np.arange(4), 1))
    values = np.random.default_rng(0).normal(apart * np.repeat([0, 1, 2, 1, 3], [3000, 4000, 500, 4500, 5000]))
    check_against_textbook(hmm, [values])
