import numpy as np
import pytest
from numpy.testing import assert_allclose

import undertow as ut

FORMS = ["spherical", "diag", "tied", "full"]


@pytest.mark.parametrize("dims", [1, 2])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *(("GaussianHMM", {"covariance_type": form}) for form in FORMS),
        *(("GMMHMM", {"covariance_type": form, "n_mix": 2}) for form in FORMS),
        ("PoissonHMM", {}),
        ("CategoricalHMM", {}),
    ],
)
def test_hmmlearn(kind, options, dims):
    theirs = getattr(pytest.importorskip("hmmlearn.hmm"), kind)(3, n_iter=1, random_state=0, **options)
    with pytest.raises(ut.UndertowError, match="Fit it first"):
        ut.from_hmmlearn(theirs)
    rng = np.random.default_rng(0)
    data = rng.normal(size=(200, dims)) if options else rng.poisson(3, (200, dims if "Poisson" in kind else 1))
    theirs.fit(data)
    assert ut.from_hmmlearn(theirs).log_likelihood(data) == pytest.approx(theirs.score(data), rel=1e-9)


@pytest.mark.parametrize("order", [2, 3])
def test_pyagrum(order):
    gum, ktbn = pytest.importorskip("pyagrum"), pytest.importorskip("pyagrum.ktbn")
    theirs = ktbn.KTBN(order)
    theirs.addTemporal(gum.fastVariable("x{a|b|c}"))
    theirs.addTemporal(gum.fastVariable("y[2]"))
    theirs.addAtemporal(gum.fastVariable("site_1[4]"))
    for time in range(order):
        theirs.addArc("x", time, "y", time)
    theirs.addArc("x", 0, "x", order - 1)
    theirs.addArc("site_1", theirs.ATEMPORAL, "x", order - 1)
    theirs.generateCPTs()
    for time in range(1, order):
        theirs.cpt("y", time).fillWith(theirs.cpt("y", 0).toarray().ravel().tolist())
    seen = [0, 1, 1, 0, 1]
    evidence = {f"y[{time}]": value for time, value in enumerate(seen)}
    expected = gum.getPosterior(theirs.unroll(5), target="x[3]", evs=evidence).toarray()
    assert_allclose(ut.from_pyagrum(theirs).smooth({"y": seen})["x"].probs[3], expected)


def test_pgmpy():
    models, factors = pytest.importorskip("pgmpy.models"), pytest.importorskip("pgmpy.factors.discrete")
    before, now, seen = ("rain", 0), ("rain", 1), ("umbrella", 0)
    names = {before: ["yes", "no"], now: ["yes", "no"], seen: ["yes", "no"]}
    theirs = models.DynamicBayesianNetwork([(before, now), (before, seen)])
    theirs.add_cpds(
        factors.TabularCPD(before, 2, [[0.5], [0.5]], state_names=names),
        factors.TabularCPD(seen, 2, [[0.2, 0.9], [0.8, 0.1]], [before], [2], names | {before: ["no", "yes"]}),
    )
    with pytest.raises(ut.UndertowError, match=r"'rain\[1\]' has no table"):
        ut.from_pgmpy(theirs)
    theirs.add_cpds(factors.TabularCPD(now, 2, [[0.7, 0.3], [0.3, 0.7]], [before], [2], names))
    rain = ut.from_pgmpy(theirs).smooth({"umbrella": ["yes", "yes", "no", "yes", "yes"]})["rain"]
    assert_allclose(rain.probs[:, 0], [0.8673, 0.8204, 0.3075, 0.8204, 0.8673], atol=5e-5)

    static = models.DiscreteBayesianNetwork.get_random(n_nodes=5, edge_prob=0.7, seed=0)
    exact = pytest.importorskip("pgmpy.inference").VariableElimination(static)
    ours = ut.from_pgmpy(static, fold=False).query()
    for node in static.nodes():
        assert_allclose(ours[node].probs[0], exact.query([node], show_progress=False).values)


def test_other_objects_are_refused():
    for convert in (ut.from_hmmlearn, ut.from_pgmpy, ut.from_pyagrum):
        with pytest.raises(ut.UndertowError, match="not a str"):
            convert("model.bif")
