"""The multiplicative latent force model, and its verbs."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar, Unpack

import numpy as np
from numpy.typing import ArrayLike

from undertow import checks
from undertow.arrays import Floats
from undertow.checks import Seed
from undertow.core import verbs
from undertow.core.columns import OBSERVATION, Role
from undertow.core.model import STATE, Graph, Model
from undertow.data import Data, Sequences, as_sequences
from undertow.errors import UndertowError
from undertow.frozen import refusing_overflow
from undertow.learning import Fit, Options, checked
from undertow.learning.constraints import Constraints, Entries
from undertow.learning.driver import checked_starts
from undertow.models.latent_force.engine import Columns, ForceEngine
from undertow.models.latent_force.learning.evidence import Freedom
from undertow.models.latent_force.learning.schedule import STARTS, FitSchedule
from undertow.models.latent_force.ode.problem import MOST_ORDER, System
from undertow.models.linear_gaussian.processes import RBF, Process, as_processes
from undertow.results import Posterior, Sample

Kernels = Process | Sequence[Process]
Force = Callable[[Floats], ArrayLike]
METHODS = ("smoother", "successive", "mixture", "gradient_matching")
_MOST_COORDINATES = 100


def so(n: int) -> Floats:
    """A basis of the rotations of n coordinates. For n = 3 it is ordered x, y, z, so that `L[d] @ v = e_d × v`.

    Examples
    --------
    >>> ut.so(3).shape
    (3, 3, 3)
    """
    if checks.count("n", n, 2) > _MOST_COORDINATES:
        raise UndertowError(f"n must be at most {_MOST_COORDINATES}, not {n}.")
    first, second = ([1, 2, 0], [2, 0, 1]) if n == 3 else np.triu_indices(n, 1)
    basis, at = np.zeros((len(first), n, n)), np.arange(len(first))
    basis[at, second, first], basis[at, first, second] = 1, -1
    return basis


def _basis(value: Any) -> Floats:
    basis = checks.numbers("basis", value)
    if basis.ndim != 3 or basis.shape[1] != basis.shape[2] or not 0 < basis.shape[1] <= _MOST_COORDINATES:
        raise UndertowError(
            f"basis must be a list of square matrices with up to {_MOST_COORDINATES} rows, such as ut.so(3), "
            f"but its shape is {basis.shape}."
        )
    if not len(basis) or not basis.any(axis=(1, 2)).all():
        raise UndertowError("basis is empty, or has a matrix of zeros. Leave that one out.")
    return basis


def _columns(value: Any, size: int) -> Columns:
    if value is None:
        return None
    names = [name for name in value if name is not None] if isinstance(value, list | tuple) else []
    if not names or len(value) != size or not all(isinstance(n, str) for n in names) or len(set(names)) < len(names):
        raise UndertowError(
            f"columns must be a different name for each of the {size} coordinates, or None for one that is "
            f"never observed, not {value!r:.80}."
        )
    return tuple(value)


class LatentForce(Model):
    """`dx/dt = Σ_d (beta[0, d] + Σ_r g_r(t) beta[r + 1, d]) basis[d] x`, seen with noise of sd `noise`.

    All sequences of the data share the forces, and each has its own starting state. They are therefore scored
    together: with `per_sequence`, each term of the log-likelihood is given the sequences before it.

    Parameters
    ----------
    basis : array of shape (D, K, K)
        The matrices that move the K coordinates, such as `ut.so(3)`.
    beta : array of shape (1 + R, D)
        The drift, and then the coefficients of each of R forces.
    kernels : R kernels, such as `ut.RBF(2.0)`
        Each force g_r is a Gaussian process.
    noise : float
    columns : K names
        Those of the coordinates in a table, with None for one that is never observed.

    Examples
    --------
    >>> circle = ut.LatentForce(ut.so(2), beta=[[0.5], [1.0]], kernels=[ut.RBF(2.0)], noise=0.05)
    >>> circle.smooth(circle.sample(times=np.arange(20) / 4, rng=0))["force"].mean.shape
    (20, 1)
    """

    continuous = True
    independent_sequences: ClassVar = False

    @refusing_overflow
    def __init__(
        self,
        basis: ArrayLike,
        beta: ArrayLike,
        kernels: Kernels,
        noise: float,
        columns: Sequence[str | None] | None = None,
    ) -> None:
        self.basis = _basis(basis)
        self.beta = checks.numbers("beta", beta)
        self.kernels = as_processes(kernels)
        if not self.kernels or self.beta.shape != (len(self.kernels) + 1, len(self.basis)):
            raise UndertowError(
                f"beta must have a row for the drift, a row for each of one or more kernels ({len(self.kernels)} "
                f"given), and a column for each basis matrix ({len(self.basis)}), but its shape is {self.beta.shape}."
            )
        sd = checks.numbers("noise", noise)
        if sd.ndim:
            raise UndertowError("noise must be one standard deviation. Rescale coordinates whose noise differs.")
        checks.require("noise", sd, (sd > 1e-120) & (sd < 1e120), "a positive standard deviation within 1e±120")
        self.noise = float(sd)
        self.columns = _columns(columns, self.basis.shape[1])
        with np.errstate(all="ignore"):
            if not np.abs(self._system.generators).max() < 1e60:
                raise UndertowError("beta times the basis is too large to work with. Use a shorter unit of time.")

    @cached_property
    def _system(self) -> System:
        return System(self.basis, self.beta, self.kernels, self.noise)

    def _roles(self, data: Sequences | None) -> Sequence[Role]:
        size, shown = self.basis.shape[1], tuple(name for name in self.columns or () if name is not None)
        is_whole = not shown or (data is not None and data.names is None and data.width == size)
        return [Role(OBSERVATION, size if is_whole else len(shown), shown or None, takes_rest=True)]

    @cached_property
    def _engine(self) -> ForceEngine:
        return ForceEngine(self)

    def _graph(self) -> Graph:
        return Graph({"force": [("force", 1)], STATE: [(STATE, 1), ("force", 0)], OBSERVATION: [(STATE, 0)]})

    def smooth(
        self,
        data: Data,
        *,
        at: ArrayLike | None = None,
        method: str = "smoother",
        order: int | None = None,
        windows: int | None = None,
    ) -> Posterior:
        """The "force" and the "state" given all rows, at the data's times or `at` any others.

        `method` is "smoother", "successive", "mixture" or "gradient_matching". The second and third choose
        their `order` and number of `windows` unless told, and leave their layers in `.diagnostics`.
        """
        checks.choice("method", method, METHODS)
        if method not in ("successive", "mixture") and (order is not None or windows is not None):
            raise UndertowError('order= and windows= belong to method="successive" and method="mixture".')
        windows = None if windows is None else checks.count("windows", windows, 1)
        return verbs.smooth(ForceEngine(self, method, at, _order(order), windows), data)

    def sample(
        self,
        steps: int | None = None,
        *,
        times: ArrayLike | None = None,
        inputs: Data | None = None,
        given: Data | None = None,
        draws: int = 1,
        rng: Seed = None,
        start: ArrayLike | None = None,
        forces: Force | Sequence[Force] | None = None,
    ) -> Sample:
        """Simulate at `times`, or at 0, 1, ... for `steps` rows; or draw forces and states `given` data.

        With both `steps` and `given`, simulate what follows those data.

        A simulation has a sequence for each row of `start`, or for each of `draws` random unit vectors, and
        all share one draw of the forces. `forces` replaces that draw by a function of time for each force.
        """
        size = self.basis.shape[1]
        if given is not None and (start is not None or forces is not None):
            raise UndertowError("start= and forces= belong to a simulation, not to draws given data.")
        if start is not None and checks.count("draws", draws, 1) > 1:
            raise UndertowError("Give either start=, with a row for each sequence, or draws=.")
        starts = None if start is None else np.atleast_2d(checks.numbers("start", start))
        if starts is not None and (starts.shape[1:] != (size,) or not len(starts)):
            raise UndertowError(f"start must have {size} numbers for each sequence, not the shape {starts.shape}.")
        if forces is not None:
            forces = forces if isinstance(forces, Sequence) else [forces]
            if len(forces) != len(self.kernels) or not all(map(callable, forces)):
                raise UndertowError(f"forces must be {len(self.kernels)} function(s) of time, one for each kernel.")
        engine = ForceEngine(self, times=times, start=starts, forces=forces)
        return verbs.sample(engine, steps, times, inputs, given, draws, rng)

    @refusing_overflow
    def fit(
        self,
        data: Data,
        *,
        fixed: Entries = (),
        tied: Entries = (),
        method: str = "smoother",
        order: int | None = None,
        **options: Unpack[Options],
    ) -> Fit:
        """Maximise the evidence from this model's numbers; a false optimum is retried from the data's own.

        `fixed` and `tied` name any of "beta", "length_scale" and "noise". With
        `method="successive"`, EM on the layers moves beta and the noise before the evidence is climbed.
        """
        checks.choice("method", method, METHODS[:2])
        if order is not None and method != "successive":
            raise UndertowError('order= belongs to method="successive".')
        freedom = Freedom.of(self._system, Constraints(fixed, tied))
        rows = verbs.shards(self._engine, data)
        schedule = FitSchedule(rows.problem(), freedom, self._like, checked(options))
        return schedule.fit(self._system, method == "successive", _order(order)).to(rows.data)

    @classmethod
    @refusing_overflow
    def learn(
        cls,
        data: Data,
        basis: ArrayLike | None = None,
        forces: int | None = None,
        *,
        kernels: Kernels | None = None,
        columns: Sequence[str | None] | None = None,
        starts: int | None = None,
        **options: Unpack[Options],
    ) -> Fit:
        """Beta, length scales and noise from data alone, for one force or for `forces` of them.

        The `basis` is by default that of rotations. `kernels` gives the kind of each force, or one kind for all (RBF
        by default). The search begins with this many `starts`, if the data suggest as many. Each force has variance
        1, its largest coefficient is positive, and the strongest is first.
        """
        if basis is None:
            basis = so(len(columns) if columns else as_sequences(data).in_time().width)
        basis, kinds = _basis(basis), as_processes(RBF() if kernels is None else kernels)
        count = len(kinds) if forces is None else checks.count("forces", forces, 1)
        if len(kinds) not in (1, count) or count > len(basis):
            raise UndertowError(
                f"Learning {count} force(s) takes one kernel or one for each ({len(kinds)} given), and a basis "
                f"with at least as many matrices ({len(basis)} given)."
            )
        blank = cls(basis, np.zeros((count + 1, len(basis))), kinds * (count // len(kinds)), 1.0, columns)
        rows, freedom = verbs.shards(blank._engine, data), Freedom.of(blank._system, Constraints())
        schedule = FitSchedule(rows.problem(), freedom, blank.replace(columns=rows.names)._like, checked(options))
        return schedule.learn(blank._system, checked_starts(starts, STARTS)).to(rows.data)

    def _like(self, system: System) -> "LatentForce":
        return self.replace(beta=system.beta, kernels=system.kernels, noise=system.noise)


def _order(order: Any) -> int | None:
    if order is not None and checks.count("order", order, 1) > MOST_ORDER:
        raise UndertowError(f"order must be at most {MOST_ORDER}, not {order}. Use more windows instead.")
    return None if order is None else int(order)
