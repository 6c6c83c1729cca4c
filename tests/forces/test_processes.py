import numpy as np
import pytest
from scipy.linalg import expm

import undertow as ut
from undertow.models.latent_force.learning.spectra import stretched
from undertow.models.linear_gaussian.processes import as_process

LAGS = np.linspace(0, 6, 61)


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
@pytest.mark.parametrize(
    ("kernel", "error"),
    [(ut.Matern(nu=nu), 1e-11) for nu in (0.5, 1.5, 2.5, 3.5, 11.5)]
    + [(ut.QuasiPeriodic(1, frequency, roughness), 1e-11) for frequency, roughness in [(0, 0), (0.7, 0), (0.7, 0.3)]]
    + [(ut.RBF(states=p), error) for p, error in [(4, 0.023), (6, 0.0044), (8, 0.001), (12, 1e-4)]],
)
def test_the_state_space_form_has_the_kernels_covariance(kernel, error, unit):
    kernel = stretched(kernel, unit)
    drift, diffusion = kernel.state_space()
    implied = [expm(drift * lag * unit)[0, 0] for lag in LAGS]
    np.testing.assert_allclose(implied, kernel.covariance(LAGS * unit), atol=error)
    assert np.linalg.eigvalsh(diffusion).min() >= -1e-14 / unit


def test_scikit_learn_kernels_mean_the_same():
    kernels = pytest.importorskip("sklearn.gaussian_process.kernels")
    for theirs in [kernels.RBF(0.7), *(kernels.Matern(2.0, nu=nu) for nu in (0.5, 1.5, 2.5, 3.5, np.inf))]:
        np.testing.assert_allclose(as_process(theirs).covariance(LAGS), theirs(LAGS[:, None])[0], atol=1e-12)
    for other in [2.0 * kernels.RBF(), kernels.RationalQuadratic(), kernels.RBF([1, 2])]:
        with pytest.raises(ut.UndertowError):
            as_process(other)


@pytest.mark.parametrize(
    "make", [lambda: ut.RBF(0), lambda: ut.RBF(np.nan), lambda: ut.RBF(1, 40), lambda: ut.Matern(1, 2.0)]
)
def test_bad_kernels_are_refused(make):
    with pytest.raises(ut.UndertowError):
        make()
