"""The methods beyond the interface algorithm, interventions, and the other forms of a DBN."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest

import undertow as ut
from tests.discrete.oracle import Enumeration, family, random_table, variable
from tests.discrete.test_enumeration import case, close
from undertow.cli import main

ONE_CLUSTER = {"method": "boyen_koller", "clusters": 10**9}


def chains(count, steps, seed=0, parents="neighbours"):
    rng, names = np.random.default_rng(seed), [f"x{i}" for i in range(count)]
    lists = {n: names[max(i - 1, 0) : i + 2] for i, n in enumerate(names)} if parents == "neighbours" else parents
    moves = [random_table(rng, (2,) * (len(lists[name]) + 1)) for name in names]
    sensors = [ut.Categorical([[0.85, 0.15], [0.2, 0.8]])] * count
    dbn = ut.coupled_hmm(random_table(rng, (count, 2)), moves, sensors, parents=parents)
    drawn = dbn.sample(steps, rng=rng)
    return dbn, {f"y{i}": drawn[f"y{i}"] for i in range(count)}


def same(found, expected):
    close(found.log_likelihood, expected.log_likelihood)
    for name, each in expected.items():
        for part in ("probs",) if hasattr(each, "probs") else ("mean", "cov"):
            close(getattr(found[name], part), getattr(each, part))
    for name, joint in expected.joints.items():
        close(found.joint(name).probs, joint.probs)


def worst(found, expected):
    return max(
        np.abs(found[name].probs - each.probs).max() for name, each in expected.items() if hasattr(each, "probs")
    )


@pytest.mark.parametrize("seed", range(40))
def test_one_cluster_is_exact_and_unrolling_serves_ragged_data(seed):
    rng, dbn, data, steps = case(seed)
    ragged = [{k: x[:n] for k, x in data.items()} for n in rng.integers(1, steps + 1, rng.choice([2, 20]))]
    same(dbn.filter(ragged, **ONE_CLUSTER), dbn.filter(ragged))
    for options in (ONE_CLUSTER, {"method": "unrolled"}):
        found = dbn.smooth(ragged, joint=True, **options)
        assert found.approximate == (options is ONE_CLUSTER)
        same(found, dbn.smooth(ragged, joint=True))
        same(dbn.forecast(ragged, 2, **options), dbn.forecast(ragged, 2))


def dense_boyen_koller(dbn, data, clusters, factored):
    """Update the whole joint table, then project it. The factored frontier updates each chain alone."""
    count, steps = len(data), len(data["y0"])
    now, nodes = list(range(count, 2 * count)), [dbn.nodes[f"x{i}"] for i in range(count)]

    def total(t, before, after, keep):
        operands, origins = [], {}
        for i, node in enumerate(nodes):
            seen = dbn.nodes[f"y{i}"].distribution.probs[:, data[f"y{i}"][t]]
            parents = [int(p[1]) for p in node.parents] if t else []
            origins.setdefault(tuple(parents) if factored else (), set()).update(parents)
            shift = 2 * count * (list(origins).index(tuple(parents)) if factored else 0)
            operands += [
                (node.distribution if t else node.initial).probs * seen,
                [*(p + shift for p in parents), now[i]],
            ]
        for copy, parents in enumerate(origins.values()):
            for cluster, table in zip(clusters, before, strict=True):
                if parents & set(cluster):
                    operands += [table, [i + 2 * count * copy for i in cluster]]
        for cluster, table in zip(clusters, after, strict=True):
            operands += [table, [now[i] for i in cluster]]
        copies = [0] if keep[0] >= count else [c for c, p in enumerate(origins.values()) if p & set(keep)]
        return [np.einsum(*operands, [i + 2 * count * c for i in keep], optimize=True) for c in copies]

    def normal(table):
        return table / table.sum()

    ones = [np.ones((2,) * len(cluster)) for cluster in clusters]
    beliefs, log_likelihood = [ones], 0.0
    for t in range(steps):
        tables = [total(t, beliefs[-1], ones, [now[i] for i in cluster])[0] for cluster in clusters]
        log_likelihood += np.log(tables[0].sum())
        beliefs.append(list(map(normal, tables)))
    messages, smoothed = ones, []
    for t in reversed(range(steps)):
        smoothed.insert(0, [normal(total(t, beliefs[t], messages, [i])[0]) for i in now])
        pairs = zip(clusters, beliefs[t], strict=True) if t else ()
        messages = [normal(np.prod([x / b for x in total(t, beliefs[t], messages, c)], axis=0)) for c, b in pairs]
    return log_likelihood, np.array(smoothed)


@pytest.mark.parametrize("clusters", [[[0, 1], [2, 3]], [[0, 2, 3], [1]], [[0], [1], [2], [3]], "factored"])
def test_boyen_koller_equals_its_definition(clusters):
    dbn, data = chains(4, 4)
    factored = clusters == "factored"
    groups = [[0], [1], [2], [3]] if factored else clusters
    named = clusters if factored else [[f"x{i}" for i in cluster] for cluster in clusters]
    log_likelihood, expected = dense_boyen_koller(dbn, data, groups, factored)
    found = dbn.smooth([data] * 17, method="boyen_koller", clusters=named).split()[-1]
    assert found.diagnostics == {"clusters": named}
    close(found.log_likelihood, log_likelihood)
    close(np.stack([found[f"x{i}"].probs for i in range(4)], axis=1), expected)
    assert worst(found, dbn.smooth(data)) > 1e-4


@pytest.mark.parametrize("seed", range(40, 70))
def test_approximations_serve_any_network(seed):
    _, dbn, data, _ = case(seed)
    exact = dbn.smooth(data, joint=True)
    for clusters in (1, "factored"):
        found = dbn.smooth(data, joint=True, method="boyen_koller", clusters=clusters)
        for name, joint in exact.joints.items():
            close(*(p.reshape(len(p), -1).sum(axis=1) for p in (found.joint(name).probs, joint.probs)))
            assert (found[name].probs[exact[name].probs > 0] > 0).all()
        assert worst(dbn.forecast(data, 2, method="boyen_koller", clusters=clusters), dbn.forecast(data, 2)) < 0.5
    options = {"method": "particle", "particles": 40_001, "rng": seed}
    found = dbn.filter(data, **options)
    assert worst(found, dbn.filter(data)) < 0.03
    assert found.log_likelihood == pytest.approx(exact.log_likelihood, abs=0.06)
    assert worst(dbn.forecast(data, 2, **options), dbn.forecast(data, 2)) < 0.03


def test_boyen_koller_is_the_same_cut_into_lanes_or_streamed():
    dbn, data = chains(5, 3000)
    options = {"method": "boyen_koller", "clusters": 4}
    same(dbn.smooth(data, **options), dbn.smooth([data] * 33, **options).split()[0])
    stream = pickle.loads(pickle.dumps(dbn.stream(**options)))
    last = [stream.update({name: x[t] for name, x in data.items()}) for t in range(9)][-1]
    assert last.approximate
    close(last["x2"].probs[0], dbn.filter(data, **options)["x2"].probs[8])


def test_fifty_chains_are_refused_exactly_and_served_approximately():
    dbn, data = chains(50, 30)
    for method in ("auto", "interface", "flat", "frontier"):
        assert dbn.cost(list(data), method=method).interface_states == 2**50
        with pytest.raises(ut.TooLarge, match="boyen_koller"):
            dbn.smooth(data, method=method)
    found = dbn.smooth(data, method="boyen_koller")
    assert max(map(len, found.diagnostics["clusters"])) > 1
    short = {name: x[:3] for name, x in data.items()}  # across three rows, the unrolled tree is narrow
    assert worst(dbn.smooth(short, method="boyen_koller"), dbn.smooth(short, method="unrolled")) < 0.1


def test_a_hopeless_triangulation_is_abandoned():
    dbn, data = chains(30, 40)
    with pytest.raises(ut.TooLarge, match="unrolled method needs"):
        dbn.smooth(data, method="unrolled")


def test_barren_nodes_cost_nothing():
    dbn, data = chains(50, 5, parents={f"x{i}": [f"x{i}"] for i in range(50)})
    alone = ut.DBN({name: dbn.nodes[name] for name in ("x7", "y7")})
    same(dbn.smooth({"y7": data["y7"]}, nodes="x7"), alone.smooth({"y7": data["y7"]}, nodes="x7"))


def test_densely_linked_chains_fall_back_to_the_factored_frontier():
    dbn, data = chains(40, 5, parents={f"x{i}": [f"x{(i - j * j) % 40}" for j in range(6)] for i in range(40)})
    assert dbn.smooth(data, method="boyen_koller").diagnostics == {"clusters": "factored"}
    with pytest.raises(ut.TooLarge, match="factored"):
        dbn.smooth(data, method="boyen_koller", clusters=2**20)


@pytest.mark.parametrize("options", [{"method": "unrolled"}, ONE_CLUSTER, {"method": "particle", "rng": 0}])
def test_underflow_and_impossible_rows(options):
    stuck = ut.factorial_hmm([[1, 0]], [[[0.9, 0.1], [0, 1]]], ut.Gaussian([0, 50], 1))
    assert stuck.log_likelihood({"y": [50, 0, 0]}, **options) == pytest.approx(-1252.9675, abs=1e-3)
    if "rng" not in options:
        assert stuck.log_likelihood({"y": [0, 0, 50, 0, 0]}, **options) == pytest.approx(-1255.016, abs=1e-3)
    data = [{"x0": [0, 0]}, {"x0": [0, 1, None, 0, 1]}]
    assert stuck.log_likelihood(data, **options) == -np.inf
    with pytest.raises(ut.ImpossibleEvidence, match="sequence 1, row 3"):
        stuck.filter(data, **options)


def test_particle_error_falls_as_the_root_of_the_count():
    dbn, data = chains(3, 300)
    exact, errors = dbn.filter(data), []
    for count in (50, 5000):
        found = dbn.filter(data, method="particle", particles=count, rng=0)
        errors.append(np.sqrt(np.mean([(found[f"x{i}"].probs - exact[f"x{i}"].probs) ** 2 for i in range(3)])))
        sizes = found.diagnostics["effective_sample_size"]
        assert found.approximate and sizes.shape == (300,) and 1 <= sizes.min() < count / 2 < sizes.max() < count + 1
    assert 8 < errors[0] / errors[1] < 12.5
    assert dbn.log_likelihood(data, method="particle", particles=5000, rng=0) == found.log_likelihood


def test_the_particle_likelihood_is_unbiased():
    dbn, data = chains(3, 6)
    found = dbn.filter([data] * 4000, method="particle", particles=5, rng=0).split()
    ratios = np.exp([each.log_likelihood - dbn.log_likelihood(data) for each in found])
    assert ratios.std() > 0.2 and abs(ratios.mean() - 1) < 4 * ratios.std() / np.sqrt(4000)
    assert found[0].diagnostics["effective_sample_size"].shape == (6,)


def test_em_under_boyen_koller():
    truth, data = chains(3, 1500)
    start, fixed = chains(3, 1, seed=1)[0], [*data, "x0.initial", "x1.initial", "x2.initial"]
    exact = start.fit(data, fixed=fixed, tol=1e-3)
    whole = start.fit(data, fixed=fixed, tol=1e-3, **ONE_CLUSTER)
    assert whole.log_likelihood == pytest.approx(exact.log_likelihood, abs=0.1)
    assert start.log_likelihood(data) < truth.log_likelihood(data) - 50
    for clusters in (1, "factored"):
        fit = start.fit(data, fixed=fixed, tol=1e-3, method="boyen_koller", clusters=clusters)
        assert fit.converged and fit.approximate and not exact.approximate
        assert fit.model.log_likelihood(data) > truth.log_likelihood(data) - 10


class Forced(Enumeration):
    """Enumeration in which a forced variable's table is replaced by certainty."""

    def __init__(self, dbn, data, steps, name, states):
        self.forced = {variable(name, t, dbn): state for t, state in enumerate(states) if state >= 0}
        super().__init__(dbn, data, steps, upto=len(next(iter(data.values()), [])))

    def add(self, table, axes):
        if not axes or axes[-1] not in self.forced:
            return super().add(table, axes)
        own = family(self.dbn, *axes[-1])
        if axes[:-1] == own[1] and np.array_equal(table, np.log(own[0].probs)):
            table, axes = np.log(np.eye(table.shape[-1])[self.forced.pop(axes[-1])]), axes[-1:]
        return super().add(table, axes)


@pytest.mark.parametrize("seed", range(70, 110))
def test_interventions_equal_enumeration(seed):
    rng, dbn, data, steps = case(seed)
    name = str(rng.choice(Enumeration(dbn, {}, 1).discrete))
    labels, static = dbn.nodes[name].distribution.labels, dbn.nodes[name].static
    data.pop(name, None)
    states = rng.integers(-1, len(labels), 1 if static else steps).repeat(steps if static else 1)
    column = [labels[state] if state >= 0 else None for state in states]
    exact, forced = Forced(dbn, data, steps, name, states), data | {f"do({name})": column}
    for options in ({}, {"method": "unrolled"}, ONE_CLUSTER) if exact.possible else ():
        found = dbn.smooth(forced, **options)
        close(found.log_likelihood, exact.log_likelihood)
        for other in exact.discrete:
            close(found[other].probs, [exact.marginal(other, t) for t in range(steps)])
    past = {key: x[:1] for key, x in forced.items()}
    exact = Forced(dbn, past, steps, name, states)
    for options in ({}, ONE_CLUSTER) if exact.possible and steps > 1 and not static else ():
        found = dbn.forecast(past, steps - 1, do={name: column[1:]}, **options)
        for other in exact.discrete:
            close(found[other].probs, [exact.marginal(other, t) for t in range(1, steps)])


def test_forced_rows_teach_a_node_nothing_and_its_children_as_usual():
    coin = ut.Categorical([0.5, 0.5])
    dbn = ut.DBN({"a": ut.Node(coin), "b": ut.Node(ut.Categorical([[0.5, 0.5]] * 2), "a")})
    data = {"a": [0, 0, 0, 1, None, 1], "do(a)": [None] * 4 + [1, 1], "b": [0, 0, 1, 1, 1, 0]}
    for fit in (dbn.fit(data), ut.DBN.learn(data, dbn.parents, **ONE_CLUSTER)):
        close(fit.log_likelihood, np.log(0.75**3 * 0.25 * (4 / 27) ** 2))
    fitted = fit.model.nodes
    close(fitted["a"].distribution.probs, [0.75, 0.25])
    close(fitted["b"].distribution.probs, [[2 / 3, 1 / 3], [1 / 3, 2 / 3]])


@pytest.mark.parametrize("seed", range(110, 160))
def test_to_hmm_keeps_the_likelihood(seed):
    _, dbn, data, steps = case(seed)
    data = {n: x for n, x in data.items() if np.ndim(x) == 1 or dbn.nodes[n].distribution.dims}
    if data and dbn.cost().interface_states <= 64:
        close(dbn.to_hmm(list(data)).log_likelihood(data), Enumeration(dbn, data, steps).log_likelihood)


def test_a_factorial_hmm_flattens_to_the_kronecker_product():
    a, b = np.array([[0.9, 0.1], [0.2, 0.8]]), np.array([[0.6, 0.4], [0.5, 0.5]])
    start, law = {"a": [1, 0], "b": [0.3, 0.7]}, ut.Gaussian([[0, 1], [2, 3]], 1)
    hmm = ut.factorial_hmm(start, {"a": a, "b": b}, law, labels=["off", "on"]).to_hmm()
    close(hmm.transition, np.kron(a, b))
    close(hmm.emission["y"].mean, [0, 1, 2, 3])
    assert hmm.labels[1] == "a=off,b=on"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, d: m.smooth(d, method="particle"), "does not serve smooth.*boyen_koller"),
        (lambda m, d: m.decode(d, method="boyen_koller"), "does not serve decode.*auto"),
        (lambda m, d: m.stream(method="unrolled"), "does not serve stream"),
        (lambda m, d: m.filter(d, particles=10), "applies only to"),
        (lambda m, d: m.filter(d, method="particle", particles=10**12), "fewer particles"),
        (lambda m, d: m.filter(d, method="boyen_koller", clusters=["x0", "x1"]), "lists of nodes"),
        (lambda m, d: m.filter(d, method="boyen_koller", clusters=[["x0"], ["x0"]]), "twice"),
        (lambda m, d: m.filter(d, method="boyen_koller", clusters=[["x7"]]), "no such node"),
        (lambda m, d: m.smooth({"y0": np.zeros(10**5, int)}, method="unrolled"), "limit"),
        (lambda m, d: m.smooth(d | {"do(x7)": [0, 0]}), "no such node"),
        (lambda m, d: m.smooth({"x0": [0, 1], "do(x0)": [0, 0]}), "row 1.*forced to one value"),
        (lambda m, d: m.forecast(d, 3, do={"x0": [0, 1]}), "list of 3"),
        (lambda m, d: m.forecast(d, 3, do={"x0": 5}), "one of the labels"),
        (lambda m, d: ut.learn_parents(d | {"do(y0)": [0, 1]}), "interventions"),
        (lambda m, d: m.stream().update({"do(x0)": 1}), "cannot force"),
        (lambda m, d: ut.coupled_hmm([[1.0]], [[[1.0]]], []), "each of the 1 chains"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(ut.UndertowError, match=message):
        call(*chains(2, 2))


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("smooth --method frontier", {}),
        ("smooth --method unrolled", {}),
        ("smooth --method boyen_koller --clusters x0,x2 x1", {"method": "boyen_koller", "clusters": [["x0", "x2"]]}),
        ("filter --method boyen_koller --clusters factored", {"method": "boyen_koller", "clusters": "factored"}),
        ("filter --method boyen_koller --clusters 4", {"method": "boyen_koller", "clusters": 4}),
        ("filter --method particle --particles 50 --seed 1", {"method": "particle", "particles": 50, "rng": 1}),
        ("forecast -n 3 --do x0=1,,0 --do x2=1", {"steps": 3, "do": {"x0": [1, None, 0], "x2": 1}}),
    ],
)
def test_the_command_line(words, options, tmp_path, capsys):
    (dbn, data), (verb, *flags) = chains(3, 8), words.split()
    dbn.save(model := tmp_path / "model.json")
    pd.DataFrame(data).to_csv(table := tmp_path / "data.csv", index=False)
    assert main([verb, str(model), str(table), *flags]) == 0
    printed = pd.read_csv(io.StringIO(capsys.readouterr().out))
    close(printed["x1=1"], getattr(dbn, verb)(data, **options)["x1"].probs[:, 1])
