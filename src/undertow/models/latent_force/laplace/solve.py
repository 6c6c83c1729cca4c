"""The default method from end to end: a grid, a smoother, any outliers, and the search for optima."""

import math

from undertow.errors import UndertowError
from undertow.models.latent_force.laplace import outliers
from undertow.models.latent_force.laplace.iteration import Found, LaplaceSmoother
from undertow.models.latent_force.laplace.joint import JointSmoother
from undertow.models.latent_force.laplace.layout import engine_for, fits_jointly, grid
from undertow.models.latent_force.laplace.search import first_guess, search
from undertow.models.latent_force.ode.problem import Problem, System


def solve(problem: Problem, system: System) -> tuple[LaplaceSmoother, Found]:
    """The smoother, whose problem is the data on a fine grid and without outliers, and its best optimum."""
    smoother = engine_for(grid(outliers.screened(problem, system), system), system)
    if system.outliers:
        smoother = outliers.reject(smoother, first_guess(smoother))[0]
    found = search(smoother)
    if system.outliers and (again := outliers.reject(smoother, found)[0]) is not smoother:
        found = search(smoother := again)
    if not found.settled and not isinstance(smoother, JointSmoother) and fits_jointly(len(problem.spans), system):
        found = search(smoother := JointSmoother(smoother.problem, system))  # slower, but with more ways out of trouble
    return smoother, checked(found)


def checked(found: Found) -> Found:
    if found.evidence == -math.inf:
        raise UndertowError(
            "The state overflows between rows, or rounding swamps the noise. Check that beta is in the units of the "
            "times (seconds, for dates)."
        )
    return found
