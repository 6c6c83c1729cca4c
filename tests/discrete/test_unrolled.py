"""Static networks: queries, removing slices, and folding back."""

from itertools import pairwise

import numpy as np
import pytest

import undertow as ut
from tests.discrete.oracle import Enumeration, random_table
from tests.discrete.test_enumeration import case, close


def spelt(dbn, name, t):
    return name if dbn.nodes[name].static else f"{name}_{t}"


@pytest.mark.parametrize("seed", range(40))
def test_queries_and_folding_equal_enumeration(seed, tmp_path):
    _, dbn, data, steps = case(seed)
    exact = Enumeration(dbn, data, steps)
    evidence = {}
    for name, column in data.items():
        if dbn.nodes[name].static:
            soft = np.ndim(column) == 2
            evidence[name] = np.nanprod(column, 0) if soft else next((x for x in column if x is not None), None)
        else:
            evidence |= {f"{name}_{t}": value for t, value in enumerate(column)}
    answer = dbn.unroll(steps).query(evidence)
    close(answer.log_likelihood, exact.log_likelihood)
    for name, t in exact.axes:
        close(answer[spelt(dbn, name, t)].probs[0], exact.marginal(name, t))
    if not all(node.static for node in dbn.nodes.values()):
        dbn.unroll(5).save(tmp_path / "net.json")
        folded = ut.load(tmp_path / "net.json").fold()
        assert folded.parents == dbn.parents
        close(Enumeration(folded, data, steps).probs.max(), exact.probs.max())
        close(folded.log_likelihood(data), exact.log_likelihood)


@pytest.mark.parametrize("seed", range(40))
def test_removing_slices_keeps_the_joint_of_the_rest(seed):
    rng, dbn, _, steps = case(seed)
    dbn = ut.DBN({n: node for n, node in dbn.nodes.items() if isinstance(node.distribution, ut.Categorical)})
    network, exact = dbn.unroll(steps), Enumeration(dbn, {}, steps)
    gone = rng.permutation(len(network.slices))[: rng.integers(steps)]
    rest = Enumeration(ut.DBN(network.remove_slices(gone).nodes), {}, 1)
    kept = [(n, t) for n, t in exact.axes if t not in gone or dbn.nodes[n].static]
    assert len(rest.axes) == len(kept)
    close(rest.joint([(spelt(dbn, *axis), 0) for axis in kept]), exact.joint(kept))


def chain(*names, rng=None):
    """Each node follows the one before; all by one table, unless `rng` is given."""
    nodes = {names[0]: ut.Node(ut.Categorical([0.2, 0.8]))}
    for before, name in pairwise(names):
        nodes[name] = ut.Node(ut.Categorical(random_table(rng or np.random.default_rng(0), (2, 2))), before)
    return nodes


@pytest.mark.parametrize(
    "names", [("x_9", "x_10", "x_11"), ("x_12_30", "x_12_45", "x_13_00"), ("x[0]", "x[1]"), ("x0", "xt")]
)
def test_suffixes(names):
    assert ut.StaticNetwork(chain(*names)).fold().parents == {"x": ("x[t-1]",)}


def test_every_other_slice_folds_into_a_slower_chain():
    dbn = ut.StaticNetwork(chain("x_0", "x_1")).fold()
    step = dbn.nodes["x"].distribution.probs
    close(dbn.unroll(5).remove_slices([1, 3]).fold().nodes["x"].distribution.probs, step @ step)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (chain("a", "b"), "fewer than two slices"),
        (chain("x_1", "x_0"), "'x_0' has a parent in a later slice"),
        (chain("x_0", "x_1", "yield"), "'yield' belongs to no slice"),
        (chain("x", "x_0", "x_1"), "'x' has no slice"),
        (chain("x_0", "x_1", "x_01"), "'x_1' and 'x_01'"),
        (chain("odeur_0", "odour_1"), "'odour_1' has no counterpart.*'odeur_0'"),
        (chain("x_0", "x_1", "x_2", rng=np.random.default_rng(0)), "'x_1' and 'x_2' have different"),
        (chain("x_0") | {"x_1": ut.Node(ut.Categorical([0.5, 0.25, 0.25]))}, "'x_0' has 2 states.*'x_1' has 3"),
        (chain("x_0") | {"x_1": ut.Node(ut.Categorical([0.5, 0.5], ["a", "b"]))}, "'x_0' has the states"),
    ],
)
def test_what_cannot_fold_is_named(nodes, message):
    with pytest.raises(ut.UndertowError, match=message):
        ut.StaticNetwork(nodes).fold()
