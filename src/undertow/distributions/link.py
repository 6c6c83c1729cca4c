"""A parameter that covariates move, and the link that keeps it in its range."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from undertow import checks
from undertow.arrays import Floats
from undertow.checks import Names
from undertow.errors import UndertowError
from undertow.frozen import Frozen


class Linear(Frozen):
    """A parameter of any distribution that differs from row to row: `link(parameter) = intercept + coefficients @ z`.

    The link is the logarithm for a positive parameter, the logit for a probability, the multinomial logit for a row
    of probabilities, and otherwise none.

    Parameters
    ----------
    intercept : array_like in the shape of the parameter
    coefficients : array_like with one more axis, over the inputs
        One row of them serves all states.
    inputs : names
        The covariates z: columns such as "depth", lags such as "depth[t-1]", or contrasts of a column of text, such
        as "habitat[forest vs field]".

    Examples
    --------
    >>> calls = ut.Poisson(ut.Linear(np.log([2, 10]), [[0], [np.log(3)]], inputs="storm"))
    >>> calls.at({"storm": 1}).rate
    array([ 2., 30.])
    """

    def __init__(self, intercept: ArrayLike, coefficients: ArrayLike, inputs: Names) -> None:
        self.inputs = checks.names("inputs", inputs)
        if not self.inputs or len(set(self.inputs)) < len(self.inputs):
            raise UndertowError(f'inputs must name some covariates, each once, as ["depth"] does; not {self.inputs}.')
        levels, slopes = checks.numbers("intercept", intercept, logs=True), checks.numbers("coefficients", coefficients)
        shape = (*(levels.shape or slopes.shape[:-1]), len(self.inputs))
        if slopes.shape not in (shape[at:] for at in range(len(shape))):
            raise UndertowError(
                f"coefficients must have shape {shape}, with a last axis over the inputs, not {slopes.shape}."
            )
        self.intercept: Floats = checks.numbers("intercept", np.broadcast_to(levels, shape[:-1]), logs=True)
        self.coefficients: Floats = checks.numbers("coefficients", np.broadcast_to(slopes, shape))


class Link(NamedTuple):
    """The map from a parameter to its linear predictor, the inverse, and the inverse's derivative at a parameter."""

    name: str
    forward: Callable[[Floats], Floats]
    backward: Callable[[Floats], Floats]
    stretch: Callable[[Floats], Floats | float]


_FAR = 300.0  # a logarithm whose square is still a float
_LARGEST_SHAPE = 1e6  # past this, differences of log-gamma lose their digits
IDENTITY = Link("", lambda v: v, lambda u: u, lambda v: 1.0)
LOG = Link("log", lambda v: np.log(np.maximum(v, 1e-100)), lambda u: np.exp(np.clip(u, -_FAR, _FAR)), lambda v: v)
_LOGIT = Link(
    "logit", lambda v: LOG.forward(v) - LOG.forward(1 - v), lambda u: 1 / (1 + LOG.backward(-u)), lambda v: v * (1 - v)
)
LINKS = {  # by the domain of the parameter
    **dict.fromkeys(("real", "location", "coefficient", "angle"), IDENTITY),
    **dict.fromkeys(("positive", "spread", "covariance", "concentration", "floored", "rate"), LOG),
    "shape": LOG._replace(
        backward=lambda u: np.minimum(LOG.backward(u), _LARGEST_SHAPE), stretch=lambda v: v * (v < _LARGEST_SHAPE)
    ),
    "probability": _LOGIT,
}
