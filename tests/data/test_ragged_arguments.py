"""Nested lists that NumPy cannot make an array of get our error, wherever they are passed."""

import numpy as np
import pytest

import undertow as ut

CIRCLE = ut.LatentForce(ut.so(2), beta=[[0.5], [1.0]], kernels=[ut.RBF(2.0)], noise=0.05)
CALLS = {
    "force times": lambda value: CIRCLE.sample(times=value),
    "Kalman times": lambda value: ut.constant_velocity(1, 1.0).sample(times=value),
    "time": lambda value: ut.Sequences([np.ones(2), np.ones(2)], time=value),
    "stream row": lambda value: ut.local_level().stream().update(value),
    "density": lambda value: ut.Gaussian([0, 1], [1, 1]).log_density(value),
    "hmmtrain": lambda value: ut.matlab.hmmtrain(value, np.eye(2), np.full((2, 2), 0.5)),
}
RAGGED = [[1, [1, 2]], [[1, [1, 2]], [1, 2]], [[1, 2], [1, [1, 2]]], [np.ones((2, 2)), np.ones((2, 3))]]


@pytest.mark.parametrize("value", RAGGED)
@pytest.mark.parametrize("call", CALLS)
def test_ragged_arguments_are_refused(call, value):
    with pytest.raises(ut.UndertowError):
        CALLS[call](value)
