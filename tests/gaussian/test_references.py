"""Published results on real series. The sources of each are in references.json, beside the data."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import undertow as ut
from tests.gaussian.oracle import solve


@pytest.fixture
def reference(shared):
    known = json.loads((shared / "data/references.json").read_text())

    def read(name):
        return np.genfromtxt(shared / "data" / known[name]["file"], delimiter=",", skip_header=1), known[name]["cases"]

    return read


@pytest.mark.parametrize("scale", [1e-7, 1, 1e7])
def test_nile(reference, scale):
    table, (fitted, fixed) = reference("nile")
    flow, expected = table[:, 1] * scale, fixed["reproduced"]
    fit = ut.local_level(1, 1).fit(flow)
    assert fit.converged
    assert round(fit.model.observation_cov.item() / scale**2, 1) == 15098.5
    assert round(fit.model.transition_cov.item() / scale**2, 1) == 1469.2
    assert_allclose(fit.log_likelihood + 99 * np.log(scale), fitted["reproduced"]["loglik"], atol=1e-6)
    model = ut.local_level(1469.1 * scale**2, 15099 * scale**2)
    level = model.smooth(flow)
    assert_allclose(level.mean[[0, 49, 99], 0] / scale, expected["diffuse_smoothed_mean_rows_0_49_99"])
    assert_allclose(level.cov[[0, 49, 99], 0, 0] / scale**2, expected["diffuse_smoothed_var_rows_0_49_99"])
    known = model.replace(initial_cov=1e7 * scale**2).log_likelihood(flow)
    assert_allclose(known + 100 * np.log(scale), expected["loglik_a1_0_P1_1e7"], atol=1e-6)


def test_alcohol(reference):
    table, (case,) = reference("alcohol")
    rate, expected = table[:, 1] / table[:, 2], case["reproduced"]
    fit = ut.local_trend(slope_variance=0).fit(rate)
    assert_allclose(fit.log_likelihood, expected["loglik"], atol=1e-6)
    assert_allclose(
        [fit.model.observation_cov[0, 0], fit.model.transition_cov[0, 0]], [expected["h"], expected["q"]], rtol=1e-4
    )
    state = fit.model.smooth(rate)
    assert_allclose([state.mean[-1], state.sd[-1]], [expected["last_state"], expected["last_state_se"]], rtol=1e-4)


def test_harbor_seals(reference):
    table, (five, one) = reference("harbor_seals")
    counts = np.vstack([np.full(5, np.nan), table[:, 1:]])  # the fitted constant lies one step before the data
    known = five["published"]
    model = ut.LinearGaussian(1, known["q"], np.eye(5), known["r"], known["x0"], 0, transition_offset=known["u"])
    assert_allclose(model.log_likelihood(counts), five["reproduced"]["loglik_at_published_parameters"], atol=1e-6)
    guess = ut.LinearGaussian(1, 0.05, np.eye(5), 0.05, counts[1], 0, transition_offset=0)
    form = {"fixed": {"transition", "observation"}, "diagonal": "transition_cov", "scalar": "observation_cov"}
    fit = guess.fit(counts, **form)
    assert_allclose(fit.log_likelihood, five["reproduced"]["max_loglik"], atol=1e-5)
    assert_allclose(fit.model.transition_offset, known["u"], atol=1e-4)
    # That maximum is local: a higher one has no noise in the fourth population.
    steady = fit.model.replace(transition_cov=fit.model.transition_cov.diagonal() * [1, 1, 1, 0, 1])
    fit = steady.fit(counts, **form)
    assert_allclose([fit.log_likelihood, solve(fit.model, counts)[0]], 19.793836, atol=1e-5)

    known, offsets = one["published"], {"transition_offset": 0, "observation_offset": 0}
    guess = ut.LinearGaussian(1, 1, np.ones((5, 1)), 1, 6, 0, **offsets)
    model = guess.replace(
        transition_cov=known["q"], observation_cov=known["H"], initial_mean=known["x0"],
        transition_offset=known["u"], observation_offset=known["d"],
    )  # fmt: skip
    assert_allclose(model.log_likelihood(counts), one["reproduced"]["loglik_at_published_parameters"], atol=1e-6)
    fixed = {"transition": True, "observation": True, "observation_offset": [1, 0, 0, 0, 0]}
    fit = guess.fit(counts, fixed=fixed, diagonal="observation_cov")
    assert_allclose(fit.log_likelihood, one["reproduced"]["max_loglik"], atol=1e-5)


def test_blood(reference):
    table, cases = reference("blood")
    levels, models = np.vstack([np.full(3, np.nan), table[:, 1:]]), []
    for case in cases:
        known = case["model"]
        Q, P = (known.get(name) or known[f"{name}_diag"] for name in ("Q", "Sigma0"))
        models.append(
            ut.LinearGaussian(1 if known["T"] == "I3" else known["T"], Q, np.eye(3), known["H_diag"], known["mu0"], P)
        )
        assert_allclose(models[-1].log_likelihood(levels), case["reproduced"]["loglik"], atol=1e-5)
    fit = models[1].fit(levels, fixed="observation", diagonal="observation_cov")
    assert fit.converged and fit.log_likelihood > cases[1]["reproduced"]["loglik"]


def test_macro_with_cells_missing(reference, shared):
    table, (case,) = reference("macro_missing")
    expected = np.loadtxt(shared / "data/macro_missing_kfas_smoothed.csv", delimiter=",", skiprows=1)
    found = ut.LinearGaussian(1, 1, np.eye(3), 1, 0, 1e6).smooth(table)
    assert_allclose(found.log_likelihood, case["reproduced"]["loglik"], atol=1e-5)
    assert_allclose(found.mean, expected[:, :3], atol=1e-7)
    assert_allclose(np.linalg.det(found.cov), expected[:, 3], rtol=1e-7)


def test_johnson_and_johnson(reference):
    table, (case,) = reference("jj")
    growth = ut.autoregressive(1.03, 0.01, 0.25, initial_mean=0.7, initial_cov=0.04)
    model, expected = growth + ut.seasonal(4, 0.01, initial_cov=0.04), case["reproduced"]
    fit = model.fit([np.nan, *table[:, 2]], fixed="initial_mean")
    assert fit.converged
    assert_allclose(fit.log_likelihood, expected["loglik"], atol=1e-5)
    found = [
        fit.model.transition[0, 0],
        *fit.model.transition_cov.diagonal()[:2] ** 0.5,
        fit.model.observation_cov.item() ** 0.5,
    ]
    assert_allclose(found, [expected[name] for name in ("phi", "s1", "s2", "sv")], atol=1e-4)
    assert np.isnan(fit.standard_errors["observation_cov"]).all()
