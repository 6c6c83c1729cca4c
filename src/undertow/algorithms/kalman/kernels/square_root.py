"""One row of the filter and of the smoother in square-root form, for where P would cancel.

The state is m + Sᵀξ for a standard normal vector ξ of *sources*. A transition or a cell only rotates sources, so a
variance of 1 survives beside one of 1e30. The rotations are applied to an identity matrix as well, which tells
the smoother how each row's sources are made of the next row's.

A noiseless cell is certain if its sd is no more than rounding error. That error follows the same recursion as the
state's own, so it has a covariance too. A certain cell corrects it by that covariance's gain, so it cannot grow.

The smoother carries the smoothed law of the row's sources, with mean ρ and covariance Lᵀ L. The state is then m + Sᵀρ
with the covariance (L S)ᵀ (L S), and nothing cancels. Earlier rows and learning still need r and N. They obey ρ = S r
and Lᵀ L = I - S N Sᵀ. Where a source is large, their own recursion has cancelled, and they are solved from these.
Such a source is *trusted*.
"""

import math

from undertow.algorithms.kalman.kernels import layout
from undertow.algorithms.kalman.kernels.factors import (
    absorb,
    add_product,
    fill,
    givens,
    inner,
    product,
    semidefinite_root,
)
from undertow.algorithms.kalman.kernels.layout import Job, Root, entry_at, future_of, matrix, root_at, square, vector
from undertow.algorithms.kalman.kernels.on_demand import on_demand
from undertow.arrays import Floats
from undertow.compiled.jit import subroutine
from undertow.compiled.memory import Pointer, after
from undertow.compiled.records import split
from undertow.compiled.simd import keep_small

# An sd is zero if it is this far below the scale of its rounding error, and this far below the sds of its states.
_CERTAIN, _NEGLIGIBLE = 1e-12, 1e-7
_SLACK = 3e-7  # how far a certain value may be off, in the sds that its states had before the row
_AGREES = 1e-11  # and how far, relative to the numbers that its prediction came from
_TRUSTED = 1e-4


@on_demand
def filter_row(job: Job, t: int, room: Pointer) -> None:
    """Fill the entry of a row whose cells have been read, by the transition in use. `room` holds two matrices."""
    keep_small()
    n, size, root, entry = job.states, job.size, root_at(job, t), entry_at(job, t)
    sources, before = matrix(room, n, 2 * n), root_at(job, t - 1)
    if not layout.is_root(size, entry_at(job, t - 1)):
        _root_of(job, before.filtered, entry_at(job, t - 1))
        fill(before.rounding, 0.0)
        before.unit[:] = 0.0
    _predict(job, before, root, sources)
    header = layout.header_of(size, entry)
    header.log_scale = 0.0
    for j in range(header.cells):
        cell, (h, K, _) = layout.cell_at(job, size, entry, j), layout.vectors_at(job, size, entry, j)
        vector(K, size)[:] = 0.0
        f, cell.rounding_scale = _update(job, root, vector(h, n), vector(K, n), root.gains[j], cell.noise)
        cell.is_sharp = True
        if f:
            cell.weight, cell.noise_share, cell.slack = 1 / f, cell.noise / f, 0.0
            header.log_scale -= 0.5 * math.log(math.tau * f)
        else:
            cell.weight, cell.noise_share, cell.slack = 0.0, 0.0, _slack(root, vector(h, n))
    product(square(job, entry), root.filtered[:, :n].T, root.filtered[:, :n])


@subroutine
def _root_of(job: Job, out: Floats, cov: Pointer) -> int:
    keep_small()
    n, (first, second, _) = job.states, layout.temporaries(job)
    left, variances = square(job, first), vector(second, n)
    for i in range(n):
        variances[i] = cov[i * job.size + i]
        for j in range(n):
            left[i, j] = cov[i * job.size + j]
    return semidefinite_root(out, left, variances, n)


@subroutine
def _predict(job: Job, before: Root, root: Root, sources: Floats) -> None:
    """Rotate the moved sources and those of the noise into a triangle."""
    keep_small()
    n, transition = job.states, split(job.work.transition, layout.padded_transition_sizes(job.size))
    F, Ft, Q = square(job, transition.F), square(job, transition.Ft)[:n, :n], transition.Q
    fill(root.predicted, 0.0)
    product(sources, before.filtered[:, :n], Ft)
    for k in range(n):
        sources[k, n + k] = 1.0
        absorb(root.predicted, sources, k, 0, 2 * n)
    for k in range(_root_of(job, sources, Q)):
        absorb(root.predicted, sources, k, 0, 2 * n)
    for k in range(n):
        for i in range(n):
            root.filtered[k, i], root.filtered[k, n + i] = root.predicted[k, i], k == i

    variances = vector(layout.temporaries(job)[2], n)
    for i in range(n):
        variances[i] = inner(before.filtered[:, i], before.filtered[:, i])
    for i in range(n):
        terms = Q[i * job.size + i]
        for j in range(n):
            terms += F[i, j] ** 2 * variances[j]
        # A state that has been settled keeps its last true sd, as the scale of what rounding leaves of it.
        is_settled = Q[i * job.size + i] == 0 and math.sqrt(terms) <= 1e-10 * before.unit[i]
        root.unit[i] = root.pivot_scale[i] = before.unit[i] if is_settled else math.sqrt(terms)
    fill(root.rounding, 0.0)
    if job.noiseless:
        product(root.rounding, before.rounding, Ft)
        _add_rounding(job, root.rounding, root.unit)
        for i in range(n):
            root.pivot_scale[i] = math.sqrt(inner(root.rounding[:, i], root.rounding[:, i]))


@subroutine
def _add_rounding(job: Job, rounding: Floats, sds: Floats) -> None:
    """Add an independent error to each state. Of the temporaries, this uses only the second."""
    keep_small()
    n = job.states
    old = matrix(layout.temporaries(job)[1], n, n)
    for k in range(n):
        for i in range(n):
            old[k, i], rounding[k, i] = rounding[k, i], sds[k] if i == k else 0.0
    for k in range(n):
        absorb(rounding, old, k, 0, n)


@subroutine
def _update(job: Job, root: Root, h: Floats, K: Floats, source_gain: Floats, noise: float) -> tuple[float, float]:
    """Condition on one cell, and write its gains.

    Returns the variance f of its innovation, or 0 if it is certain, and the scale of that innovation's rounding.
    """
    keep_small()
    n, S, rounding = job.states, root.filtered, root.rounding
    first, second, third = layout.temporaries(job)
    loadings, errors = vector(first, n), vector(after(first, n), n)
    own_rounding = 0.0  # that of the value itself
    for i in range(n):
        own_rounding += (h[i] * root.unit[i]) ** 2
    for k in range(n):  # what each source adds to hᵀx
        loadings[k], errors[k] = inner(h, S[k]), inner(h, rounding[k])
    explained, rounding_variance = inner(loadings, loadings), inner(errors, errors) + own_rounding
    if noise == 0 and explained <= min(_CERTAIN**2 * rounding_variance, _NEGLIGIBLE**2 * own_rounding):
        f = 0.0
        for k in range(n):
            if rounding_variance:
                for i in range(n):
                    K[i] += rounding[k, i] * errors[k] / rounding_variance
            loadings[k] = source_gain[k] = 0.0
    else:
        f = _rotate(S, loadings, vector(second, 2 * n), K, source_gain, noise)
    for k in range(n):  # hᵀ Sᵀ is known without cancellation, so make it so
        excess = inner(h, S[k]) - loadings[k]
        for i in range(n):
            S[k, i] -= excess * K[i]
    if job.noiseless:
        fresh = vector(third, n)
        for i in range(n):
            fresh[i] = abs(K[i]) * math.sqrt(own_rounding)
            for k in range(n):
                rounding[k, i] -= errors[k] * K[i]
        _add_rounding(job, rounding, fresh)
    return f, math.sqrt(rounding_variance)


@subroutine
def _rotate(S: Floats, loadings: Floats, carrier: Floats, K: Floats, source_gain: Floats, noise: float) -> float:
    """Gather into the noise's source all that the cell sees. `loadings` becomes hᵀ Sᵀ of the sources that are left."""
    keep_small()
    n = len(loadings)
    sd = noise_loading = math.sqrt(noise)
    carrier[:] = 0.0
    for k in range(n - 1, -1, -1):
        cos, sin = givens(sd, loadings[k])
        sd = cos * sd + sin * loadings[k]
        loadings[k], noise_loading = sin * noise_loading, cos * noise_loading
        for i in range(2 * n):
            carrier[i], S[k, i] = cos * carrier[i] + sin * S[k, i], cos * S[k, i] - sin * carrier[i]
    for i in range(n):
        K[i], source_gain[i] = carrier[i] / sd, carrier[n + i] / sd
    return sd * sd


@subroutine
def _slack(root: Root, h: Floats) -> float:
    keep_small()
    sd = 0.0
    for i in range(len(h)):
        sd += abs(h[i]) * math.sqrt(inner(root.predicted[:, i], root.predicted[:, i]))
    return _SLACK * sd + 1e-300


@on_demand
def check_cell(job: Job, t: int, j: int, lanes: int) -> float:
    """Give -inf to each member whose value differs from a certain one. Returns the row of the first, or -1.

    A state near zero may hold the rounding error of a large one that was subtracted from it. So each member keeps
    its *distance*, the most sds that any of its states has been from zero, which scales the rounding in all of them.
    """
    keep_small()
    cell = layout.cell_at(job, job.size, entry_at(job, t), j)
    h = layout.vectors_at(job, job.size, entry_at(job, t), j)[0]
    unit, m, distances = root_at(job, t).unit, layout.mean_at(job, job.size, lanes, t), job.work.distances
    impossible = -1
    for lane in range(lanes - 1, -1, -1):
        row = job.firsts[lane] + t
        scale = abs(job.values[row * job.outputs + cell.column])
        for i in range(job.states):
            scale += abs(h[i] * m[i * lanes + lane])
            if job.noiseless and unit[i] > 0:
                distances[lane] = max(distances[lane], abs(m[i * lanes + lane]) / unit[i])
        allowed = cell.slack + _AGREES * (scale + max(distances[lane], 1.0) * cell.rounding_scale)
        if cell.slack and abs(layout.innovations_at(job, lanes, t)[j * lanes + lane]) > allowed:
            job.work.terms[lane], impossible = -math.inf, row
    return float(impossible)


@on_demand
def enter_covariance(job: Job, t: int) -> None:
    """Coming back from an ordinary row, make L a root of I - S N Sᵀ."""
    n, future, (first, second, third) = job.states, future_of(job), layout.temporaries(job)
    S, SN, cov, ones = root_at(job, t).filtered[:, :n], matrix(first, n, n), matrix(second, n, n), vector(third, n)
    product(SN, S, square(job, future.N)[:n, :n])
    for i in range(n):
        ones[i] = 1.0
        for j in range(i + 1):
            cov[i, j] = cov[j, i] = (i == j) - inner(SN[i], S[j])
    semidefinite_root(matrix(future.L, n, n), cov, ones, n)


@on_demand
def smooth_covariance(job: Job, t: int, V: Pointer) -> None:
    """V = (L S)ᵀ (L S)"""
    n = job.states
    LS = matrix(job.work.temporaries, n, n)
    product(LS, matrix(future_of(job).L, n, n), root_at(job, t).filtered[:, :n])
    product(square(job, V), LS.T, LS)


@on_demand
def step_back_covariance(job: Job, t: int) -> None:
    """Take L back through a row's cells and its transition. On the way it mends N, which has been through the cells."""
    keep_small()
    n, root, future, (first, second, third) = job.states, root_at(job, t), future_of(job), layout.temporaries(job)
    L, predicted, earlier = matrix(future.L, n, n), matrix(first, n, n), matrix(second, n, n)
    product(predicted, L, root.filtered[:, n:])
    _restore_information(root, predicted, square(job, future.N)[:n, :n], earlier, matrix(third, n, n))
    product(earlier, predicted, root.predicted[:n, n:])
    for i in range(n):  # the sources that the transition forgot are as they were
        for j in range(n):
            L[i, j] = root.predicted[n + i, n + j]
    for k in range(n):
        absorb(L, earlier, k, 0, n)


@subroutine
def _restore_information(root: Root, L: Floats, N: Floats, whitened: Floats, half: Floats) -> None:
    """Choose the trusted sources, and solve S N Sᵀ = I - Lᵀ L on them, where all are those before the row's cells."""
    keep_small()
    n = len(L)
    S = root.predicted[:n, :n]
    product(whitened, L.T, L)
    product(half, S, N)
    for k in range(n):
        for j in range(n):
            whitened[k, j] = (k == j) - whitened[k, j]
        stands_out = whitened[k, k] > _TRUSTED and abs(S[k, k]) > _TRUSTED * root.pivot_scale[k]
        root.trusted[k] = stands_out or S[k, k] ** 2 * abs(N[k, k]) > _TRUSTED
    _solve(root, whitened, half.T)
    _solve(root, half, N)
    for i in range(n):
        for j in range(n):
            if root.trusted[i] and (j > i or not root.trusted[j]):
                N[j, i] = N[i, j]


@subroutine
def _solve(root: Root, rho: Floats, r: Floats) -> None:
    """Make the trusted rows of S r equal those of ρ."""
    keep_small()
    n, S = len(root.trusted), root.predicted
    for k in range(n - 1, -1, -1):
        if root.trusted[k]:
            for j in range(rho.shape[1]):
                rest = rho[k, j]
                for i in range(k + 1, n):
                    rest -= S[k, i] * r[i, j]
                r[k, j] = rest / S[k, k]


@on_demand
def enter(job: Job, t: int, r: Pointer, rho: Pointer, columns: int) -> None:
    """ρ = S r. Here and below, the vectors are the columns of a matrix."""
    n = job.states
    product(matrix(rho, n, columns), root_at(job, t).filtered[:, :n], matrix(r, n, columns))


@on_demand
def add_smoothed(job: Job, t: int, rho: Pointer, m: Pointer, columns: int) -> None:
    """m += Sᵀρ"""
    n = job.states
    add_product(matrix(m, n, columns), root_at(job, t).filtered[:, :n].T, matrix(rho, n, columns))


@on_demand
def step_back(job: Job, t: int, innovations: Pointer, r: Pointer, rho: Pointer, columns: int) -> None:
    """Take ρ back through a row's cells and its transition. On the way it mends r, which has been through the cells."""
    n, root, cells = job.states, root_at(job, t), layout.header_of(job.size, layout.entry_at(job, t)).cells
    sources, predicted = matrix(rho, n, columns), matrix(job.work.temporaries, n, columns)
    product(predicted, root.filtered[:, n:].T, sources)
    add_product(predicted, root.gains[:cells].T, matrix(innovations, cells, columns))
    _solve(root, predicted, matrix(r, n, columns))
    product(sources, root.predicted[:n, n:].T, predicted)
