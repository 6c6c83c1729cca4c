"""DBN smoothing of every hidden node, against pyAgrum's `ktbn` and against flattening by hand into hmmlearn."""

import itertools
from pathlib import Path

import numpy as np
import pyagrum as gum
from hmmlearn.base import BaseHMM
from pyagrum import ktbn

import undertow as ut
from benchmarks.harness import Case, assert_close
from benchmarks.networks import coupled, factorial, umbrella
from undertow.data.covariates import parse_parent

WATER = Path(__file__).parents[3] / "shared" / "networks" / "water.bif"


def water():
    network = gum.loadBN(str(WATER))
    nodes = {}
    for name in sorted(name[:-6] for name in network.names() if name.endswith("_12_00")):
        later = network.cpt(f"{name}_12_15")
        parents = [f"{parent[:-6]}[t-1]" for parent in later.names[:0:-1]]
        first = ut.Categorical(network.cpt(f"{name}_12_00").toarray())
        nodes[name] = ut.Node(ut.Categorical(later.toarray()), parents, first)
    return ut.DBN(nodes)


def pyagrum_job(dbn, data, hidden):
    network = ktbn.KTBN(2)
    for name, node in dbn.nodes.items():
        network.addTemporal(name, len(node.distribution.labels))
    for (name, node), time in itertools.product(dbn.nodes.items(), (0, 1)):
        parents = [(p, time - lag) for p, lag in map(parse_parent, node.parents) if lag <= time]
        for parent in parents:
            network.addArc(*parent, name, time)
        cpt = network.cpt(name, time)
        law = node.initial if time == 0 and node.initial else node.distribution
        order = [cpt.names.index(network.variable(*axis).name()) for axis in (*parents, (name, time))]
        cpt.fillWith(law.probs.transpose(np.argsort(order)[::-1]).ravel().tolist())
    columns = {name: column.tolist() for name, column in data.items()}

    def job():
        inference = ktbn.KTBNInference(network)
        for name in hidden:
            inference.addTarget(name)
        for name, column in columns.items():
            for time, state in enumerate(column):
                inference.addObservation(name, time, state)
        inference.makeInference(len(column))
        return inference, {name: inference.posteriors(name) for name in hidden}

    return job


def flattened_job(dbn, data, hidden):
    """The joint state of the chains as one hmmlearn model. Building its tables is not timed."""
    sizes = [len(dbn.nodes[name].distribution.labels) for name in hidden]
    states = dict(zip(hidden, np.indices(sizes).reshape(len(sizes), -1), strict=True))
    start, transition, sensors = 1.0, 1.0, []
    for name, node in dbn.nodes.items():
        rows = node.distribution.probs[tuple(states[parse_parent(parent)[0]] for parent in node.parents)]
        if name in hidden:
            start, transition = start * node.initial.probs[states[name]], transition * rows[:, states[name]]
        else:
            sensors.append(rows.T.copy())

    class Flattened(BaseHMM):
        def _compute_likelihood(self, symbols):
            product = sensors[0][symbols[:, 0]]
            for sensor, column in zip(sensors[1:], symbols.T[1:], strict=True):
                product *= sensor[column]
            return product

    rival = Flattened(len(start), implementation="scaling")
    rival.startprob_, rival.transmat_ = start, transition
    symbols = np.column_stack(list(data.values()))
    indicators = {name: np.eye(size)[states[name]] for name, size in zip(hidden, sizes, strict=True)}

    def job():
        joint = rival.predict_proba(symbols)
        return {name: joint @ indicator for name, indicator in indicators.items()}

    return job


def check(ours, name, theirs):
    for node, probs in (theirs[1] if name == "pyAgrum" else theirs).items():
        assert_close(ours[node].probs, [p.toarray() for p in probs] if name == "pyAgrum" else probs)


def cases():
    rng = np.random.default_rng(0)
    networks = [("umbrella", umbrella(), (100, 5000), None)]
    networks += [(f"{n} coupled chains", coupled(rng, n), (100, t), None) for n, t in ((3, 2000), (5, 1000), (8, 300))]
    networks += [(f"{n} factorial chains", factorial(rng, n), (100, t), None) for n, t in ((4, 2000), (8, 300))]
    if WATER.exists():
        networks += [("Water, 1 of 8 observed", water(), (10, 30), ["CNON"])]
        networks += [("Water, 4 of 8 observed", water(), (10, 30), ["CKNI", "CNOD", "CBODN", "CNON"])]
    for row, dbn, lengths, observed in networks:
        observed = observed or [name for name, node in dbn.nodes.items() if node.initial is None]
        hidden = [name for name in dbn.nodes if name not in observed]
        for column, steps in zip(("short", "long"), lengths, strict=True):
            drawn = dbn.sample(steps, rng=rng)
            data = {name: drawn[name] for name in observed}

            def ours(dbn=dbn, data=data):
                return dbn.smooth(data)

            label = f"{row} ({lengths[0]} and {lengths[1]} rows)"
            yield Case("DBN smoothing", label, column, ours, {"pyAgrum": pyagrum_job(dbn, data, hidden)}, check)
            if dbn.cost(observed).interface_states <= 243 and "Water" not in row:
                rivals = {"hmmlearn": flattened_job(dbn, data, hidden)}
                yield Case("DBN smoothing, flattened by hand", label, column, ours, rivals, check)
