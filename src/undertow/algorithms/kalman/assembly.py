"""Checks the named arrays of a state-space model, expands their shorthands, and packs them into a `System`."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from undertow import checks
from undertow.algorithms.kalman import start
from undertow.algorithms.kalman.system import System, is_correlated, is_singular, root
from undertow.arrays import Bools, Floats
from undertow.errors import UndertowError

# The axes of each array: n states, p observed columns and m inputs.
AXES = {
    "transition": "nn",
    "transition_cov": "nn",
    "observation": "pn",
    "observation_cov": "pp",
    "initial_mean": "n",
    "initial_cov": "nn",
    "transition_offset": "n",
    "observation_offset": "p",
    "transition_input": "nm",
    "observation_input": "pm",
}
COVARIANCES = ("transition_cov", "observation_cov", "initial_cov")
_ROUNDING = 1e-7  # in correlations that were typed by hand or exported


def read_arrays(given: Mapping[str, ArrayLike | None], inputs: int = 0) -> tuple[dict[str, Floats], dict[str, int]]:
    """Each array that is given, in its full shape, and the length of each axis. "T" is the rows of any that vary.

    If the number of `inputs` is known, a plain 0 stands for all their effects.
    """
    required = list(AXES)[:4]
    arrays = {k: checks.numbers(k, v) for k, v in given.items() if v is not None or k in required}
    F, H = arrays["transition"], arrays["observation"]
    n = F.shape[-1] if F.ndim else H.shape[-1] if H.ndim else 1
    sizes = {"n": n, "p": H.shape[-2] if H.ndim > 1 else 1 if H.ndim else n}
    checks.fits_in_memory("This model", 16 * (n + sizes["p"]) ** 2, "Use fewer states or columns.")
    for name, array in arrays.items():
        axes = AXES[name]
        if axes[-1] == "m" and inputs and array.ndim == 0 and array == 0:
            array = np.zeros((sizes[axes[0]], inputs))
        if axes[-1] == "m":  # a vector is the effect of one input, or all effects on one row
            array = array.reshape((1, -1) if sizes[axes[0]] == 1 else (-1, 1)) if array.ndim < 2 else array
            sizes.setdefault("m", array.shape[-1])
        shape = tuple(sizes[axis] for axis in axes)
        if array.ndim == 0:
            array = array * (np.ones(shape) if len(shape) == 1 else np.eye(shape[0], shape[1]))
        elif array.ndim == 1 and len(shape) == 2:
            array = array[None] if name == "observation" else np.diag(array) if shape[0] == len(array) else array
        may_vary = not name.startswith("initial")
        if (array.shape[1:] if may_vary and array.ndim > len(shape) else array.shape) != shape or not array.size:
            raise UndertowError(
                f"{name} must have shape {shape}{', or one such for each row' * may_vary}, not "
                f"{arrays[name].shape}: the model has {n} state(s) and {sizes['p']} observed column(s)."
            )
        if array.ndim > len(shape) and sizes.setdefault("T", len(array)) != len(array):
            raise UndertowError(f"{name} is given for {len(array)} rows, but another array for {sizes['T']}.")
        arrays[name] = check_covariance(name, array) if name in COVARIANCES else array
        arrays[name].flags.writeable = False
    return arrays, {"m": 0, "T": 0} | sizes


def check_covariance(name: str, cov: Floats) -> Floats:
    """Judged as correlations, so that units do not matter."""
    checks.require(name, cov, (cov >= 0) | ~np.eye(cov.shape[-1], dtype=bool), "a variance, 0 or more")
    sd = np.sqrt(cov.diagonal(axis1=-2, axis2=-1))
    if np.count_nonzero(cov) == np.count_nonzero(sd):
        return cov
    scale = sd[..., None] * sd[..., None, :]
    checks.require(name, cov, np.abs(cov) <= (1 + _ROUNDING) * scale, "at most the product of its two sds")
    checks.require(name, cov, np.abs(cov - cov.mT) <= _ROUNDING * scale, "equal to its mirror image")
    cov = cov / 2 + cov.mT / 2
    least = np.linalg.eigvalsh(cov / np.where(scale > 0, scale, 1)).min()
    if least < -_ROUNDING:
        raise UndertowError(f"{name} is not a covariance: its correlations have the negative eigenvalue {least:.3g}.")
    return root(cov) @ root(cov).mT if least < -1e-13 else cov


def read_mask(name: str, value: ArrayLike, shape: tuple[int, ...]) -> Bools:
    mask = checks.numbers(name, value)
    checks.require(name, mask, (mask == 0) | (mask == 1), "True or False")
    if mask.ndim and mask.shape != shape and (1, *mask.shape) != shape:
        raise UndertowError(f"{name} must be True, or a mask of shape {shape}, not of shape {mask.shape}.")
    return np.broadcast_to(mask > 0, shape)


def varying(arrays: Mapping[str, Floats]) -> set[str]:
    """The names of the arrays that have a leading axis."""
    return {name for name, array in arrays.items() if array.ndim > len(AXES[name])}


def assemble(
    arrays: Mapping[str, Floats], sizes: Mapping[str, int], diffuse: Bools | None, continuous: bool = False
) -> tuple[System, Bools]:
    """The system of what `read_arrays` returned, and a mask of the states that start diffuse."""
    n, p, m, rows = (sizes[axis] for axis in "npmT")
    diffuse, by_row, R = _diffuse_states(arrays, diffuse, continuous), varying(arrays), arrays["observation_cov"]
    steps = rows - 1 if any(name.startswith("transition") for name in by_row) else 1
    system = System.zeros(n, p, m, steps, rows if any(name.startswith("observation") for name in by_row) else 1)
    system.continuous, system.correlated = continuous, is_correlated(R)
    system.noiseless = is_singular(R, R.diagonal(axis1=-2, axis2=-1))
    for name, array in arrays.items():
        view = system.view(name)
        view[:] = array[-len(view) :] if name in by_row else array
    if diffuse.any():
        system.prior = np.where(diffuse, 0.0, 1.0)
        system.view("initial")[:] = np.diag(diffuse)
        system.view("initial_cov")[:] *= np.outer(~diffuse, ~diffuse)
    if "initial_cov" not in arrays and not diffuse.all():
        start.settle(system, ~diffuse, "initial_mean" not in arrays)
    return system, diffuse


def _diffuse_states(arrays: Mapping[str, Floats], given: Bools | None, continuous: bool) -> Bools:
    """Without `initial_cov`, they are the states that have no stationary distribution to start from."""
    F = arrays["transition"]
    if "initial_cov" in arrays:
        return np.zeros(F.shape[-1], bool) if given is None else given
    if varying(arrays) & {"transition", "transition_cov", "transition_offset"}:
        needed: Bools = np.ones(F.shape[-1], bool)
    elif given is None:
        needed = start.unstable_states(F, continuous)
    else:
        needed = start.reachable(F != 0) @ given
    lacking = needed & ("initial_mean" in arrays if given is None else ~given)
    if lacking.any():
        raise UndertowError(
            f"State {lacking.argmax()} has no stationary distribution to start from. Give initial_cov, or "
            "mark it in diffuse= if nothing is known of it."
        )
    return needed
