"""Learning a DBN's arcs and tables from complete data, against pyAgrum's `KTBNLearner`.

pyAgrum's files are read before the clock starts. It runs on one thread: its default of one for each core is slower.
"""

from tempfile import TemporaryDirectory

import numpy as np
import pyagrum as gum
from pyagrum import ktbn

import undertow as ut
from benchmarks.harness import Case

SEARCHES = {"hill climbing": "useGreedyHillClimbing", "tabu": "useLocalSearchWithTabuList", "MIIC": "useMIIC"}


def random_network(rng, count, states=3):
    """Each node follows itself, up to two others in its slice, and perhaps one in the slice before."""
    names, nodes = [f"x{i}" for i in range(count)], {}
    for name in rng.permutation(names).tolist():
        same = rng.permutation(list(nodes))[: rng.integers(3)].tolist()
        other = rng.permutation([each for each in names if each != name])[: rng.integers(2) * (len(same) < 2)]
        parents = [*same, *(f"{each}[t-1]" for each in (name, *other))]
        main, first = (ut.Categorical(rng.dirichlet([1] * states, [states] * len(p))) for p in (parents, same))
        nodes[name] = ut.Node(main, parents, first)
    return ut.DBN({name: nodes[name] for name in names})


def arcs(parents):
    return {(parent, child) for child, listed in parents.items() for parent in listed}


def pyagrum_job(names, values, search):
    gum.setNumberOfThreads(1)
    with TemporaryDirectory() as folder:
        for number, rows in enumerate(values, 1):
            np.savetxt(f"{folder}/run{number}.csv", rows, "%d", ",", header=",".join(names), comments="")
        schema = gum.fastBN(";".join(f"{name}[{values.max() + 1}]" for name in names))
        learner = ktbn.KTBNLearner(folder, "run", len(values), 2, schema)
    learner.useScoreBIC()
    learner.useSmoothingPrior(1e-6)  # without one, it refuses any state of the parents that never occurs
    getattr(learner, search)()
    return learner.learnKTBN


def pyagrum_arcs(network):
    return {(a if time else f"{a}[t-1]", b) for (a, time), (b, later) in network.arcs() if later}


def case(count, sequences, steps, searches, seed=0):
    truth = random_network(rng := np.random.default_rng([seed, count]), count)
    sample = truth.sample(steps, draws=sequences, rng=rng)
    table = {name: sample[name] for name in truth.nodes}
    values = np.stack(list(table.values()), axis=1).reshape(sequences, steps, count)
    table["run"] = np.repeat(np.arange(sequences), steps)

    def check(fit, rival, theirs):
        ours, theirs = (len(found ^ arcs(truth.parents)) for found in (arcs(fit.model.parents), pyagrum_arcs(theirs)))
        print(f"  of {len(arcs(truth.parents))} arcs, missed or spurious: {ours}, and {theirs} by {rival}")
        assert ours <= theirs

    return Case(
        "Structure learning",
        f"{count} nodes",
        f"{sequences} × {steps} rows",
        lambda: ut.DBN.learn(ut.Sequences(table, by="run")),
        {f"pyAgrum {name}": pyagrum_job(truth.nodes, values, SEARCHES[name]) for name in searches},
        check,
    )


def cases():
    for count in (8, 15, 30):
        yield case(count, 40, 50, SEARCHES)
        yield case(count, 100, 100, SEARCHES)
        yield case(count, 200, 500, ["hill climbing"])
