"""Bases of rotations, and data that lie on a sphere: unit vectors, quaternions and rotation matrices."""

import numpy as np

from undertow import checks
from undertow.arrays import Floats
from undertow.data import Index
from undertow.errors import UndertowError

MOST_COORDINATES = 100
MANIFOLDS = ("sphere", "quaternion")
MATRIX_CELLS = 9
_ROUNDED = 2e-3  # how far from 1 the length of a unit vector may be, once it is written with three decimals


class QuaternionBasis(np.ndarray):
    """An array that tells a model that its states are quaternions."""


def so(n: int) -> Floats:
    """A basis of the rotations of n coordinates. For n = 3 it is ordered x, y, z, so that `L[d] @ v = e_d × v`.

    Examples
    --------
    >>> ut.so(3).shape
    (3, 3, 3)
    """
    if checks.count("n", n, 2) > MOST_COORDINATES:
        raise UndertowError(f"n must be at most {MOST_COORDINATES}, not {n}.")
    first, second = ([1, 2, 0], [2, 0, 1]) if n == 3 else np.triu_indices(n, 1)
    basis, at = np.zeros((len(first), n, n)), np.arange(len(first))
    basis[at, second, first], basis[at, first, second] = 1, -1
    return basis


def quaternion() -> Floats:
    """The basis of `dq/dt = q * (0, w) / 2`, for unit quaternions whose scalar comes first.

    Its coefficients w are the angular velocity about the body's own x, y and z, in radians per unit of time. A model
    with this basis reads q and -q as one rotation. It also reads rotation matrices, as nine columns, row by row.

    Examples
    --------
    >>> ut.quaternion().shape
    (3, 4, 4)
    """
    basis = np.zeros((3, 4, 4))
    basis[:, 1:, 0], basis[:, 0, 1:], basis[:, 1:, 1:] = np.eye(3), -np.eye(3), -so(3)
    return (basis / 2 + 0.0).view(QuaternionBasis)


def is_unit(values: Floats) -> bool:
    """Whether every row is either blank or a unit vector."""
    lengths = np.linalg.norm(values[~np.isnan(values).all(axis=1)], axis=1)
    return bool(len(lengths) and (np.abs(lengths - 1) < _ROUNDED).all())


def on_sphere(values: Floats, manifold: str, index: Index) -> Floats:
    """The rows as unit vectors, with NaN for any that lacks a cell. Each quaternion is near the one before it."""
    is_matrix = manifold == "quaternion" and values.shape[1] == MATRIX_CELLS
    if is_matrix:
        matrices = values.reshape(-1, 3, 3)
        with np.errstate(invalid="ignore"):
            wrong = (np.abs(matrices @ matrices.mT - np.eye(3)).max(axis=(1, 2)) > 0.5) | (np.linalg.det(matrices) < 0)
    else:
        wrong = np.abs(np.linalg.norm(values, axis=1) - 1.25) > 0.75
    if wrong.any():
        what = "a rotation matrix" if is_matrix else "of length 1, or near it"
        raise UndertowError(
            f"The values at {index.where(int(wrong.argmax()))} are not {what}. Check the columns, and leave blank "
            "any row that was not measured."
        )
    values = from_matrices(values) if is_matrix else values
    values = np.asarray(values / np.linalg.norm(values, axis=1, keepdims=True))
    if manifold == "quaternion":
        seen = np.flatnonzero(~np.isnan(values[:, 0]))
        for rows in np.split(seen, seen.searchsorted(index.offsets[1:-1])):
            values[rows] *= continuous_signs(values[rows])
    return values


def from_matrices(cells: Floats) -> Floats:
    """The quaternion that is nearest to each row of nine cells."""
    from scipy.spatial.transform import Rotation

    quaternions, whole = np.full((len(cells), 4), np.nan), ~np.isnan(cells).any(axis=1)
    if whole.any():
        quaternions[whole] = Rotation.from_matrix(cells[whole].reshape(-1, 3, 3)).as_quat(canonical=True)[
            :, [3, 0, 1, 2]
        ]
    return quaternions


def to_matrices(quaternions: Floats) -> Floats:
    """The nine cells of each."""
    from scipy.spatial.transform import Rotation

    return np.asarray(Rotation.from_quat(quaternions[:, [1, 2, 3, 0]]).as_matrix().reshape(-1, MATRIX_CELLS))


def facing(quaternions: Floats, others: Floats) -> Floats:
    """Each quaternion with the sign that brings it nearer to the other."""
    return np.where(np.vecdot(quaternions, others)[..., None] < 0, -quaternions, quaternions)


def continuous_signs(quaternions: Floats) -> Floats:
    """The signs, 1 or -1, that bring each quaternion along the first axis nearer to the one before."""
    signs = np.ones((*quaternions.shape[:-1], 1))
    signs[1:, ..., 0] = np.cumprod(np.where(np.vecdot(quaternions[1:], quaternions[:-1]) < 0, -1, 1), axis=0)
    return signs
