"""Simulation of a network, parents first, each node on all rows at once."""

from typing import Any

import numpy as np

from undertow import checks
from undertow.algorithms.discrete.kernels.simulate import add_lags, simulate
from undertow.arrays import Floats, Ints
from undertow.data import Index
from undertow.models.network.futures import overflow_of
from undertow.models.network.nodes import Network
from undertow.models.network.regressors import Regressors

_CHUNK = 2**18


def check(network: Network, rows: int) -> None:
    width = sum((node.distribution.dims or 1) + node.distribution.lags for node in network.nodes.values())
    checks.fits_in_memory(f"Simulating {rows:,} rows", rows * (width + 4), "Simulate fewer.")


def continuous_nodes(
    network: Network, codes: dict[str, Ints], regressors: Regressors, index: Index, rng: np.random.Generator
) -> dict[str, Floats]:
    """Their values, given the states of the discrete nodes. Each may read inputs and its own past."""
    values: dict[str, Any] = {}
    for name, node in network.nodes.items():
        if name in codes:
            continue
        parts = list(network.laws_by_row(name, codes, index, np.ones(len(index), bool)))
        drawn = []
        for law, states, rows in (part for part in parts if len(part[1])):
            if law.predictors:  # its own lags count as zero for now
                inputs = regressors.table(name)[rows % regressors.steps]
                inputs[:, : law.predictors - len(law.inputs)] = 0
            drawn.append(
                law.given(inputs.T, states[:, None]).sample(rng) if law.predictors else law.sample(states, rng)
            )
        values[name] = np.empty_like(joined := np.concatenate(drawn))
        values[name][np.concatenate([rows for *_, rows in parts])] = joined
        if node.distribution.lags:
            _autoregress(parts, len(index) // index.count, values[name].reshape(len(index), -1))
        if not np.isfinite(values[name]).all():
            raise overflow_of(name)
    return values


def _autoregress(parts: list[tuple[Any, Ints, Ints]], steps: int, values: Floats) -> None:
    """Each sequence starts from its first states' long-run level, or from zero if they have none."""
    dims, which, tables, levels = values.shape[1], np.empty(len(values), np.int64), list[Floats](), []
    for law, states, rows in parts:
        slopes = law.coefficients.reshape(law.states, dims, -1)[..., : law.lags * dims]
        left = np.eye(dims) - slopes.reshape(law.states, dims, law.lags, dims).sum(axis=2)
        settles = np.linalg.eigvals(left).real.min(axis=1)[:, None, None] > 1e-12
        levels.append(
            np.linalg.solve(np.where(settles, left, np.eye(dims)), settles * law.intercept.reshape(-1, dims, 1))
        )
        which[rows] = sum(map(len, tables)) + states
        tables.append(slopes.reshape(law.states, -1))
    add_lags(np.concatenate(tables), np.concatenate(levels)[..., 0].copy(), which, steps, values)


def discrete_nodes(network: Network, steps: int, rows: int, rng: np.random.Generator) -> dict[str, Ints]:
    number = {name: at for at, name in enumerate(network.labels)}
    if not number:
        return {}
    slices, families, tables, place = [0], [], [], 0
    parents: list[list[int]] = []
    for members in network.structure.slices:
        for key, axes in (family for family in members if family.node in number):
            law: Any = network.laws[key]
            families.append([number[key[0]], len(law.labels), place, len(parents), len(parents) + len(axes)])
            strides = np.cumprod(law.probs.shape[::-1])[-2::-1]
            parents += [[number[name], lag, stride] for (name, lag), stride in zip(axes, strides, strict=True)]
            tables.append(law.cumulative.ravel())
            place += law.probs.size
        slices.append(len(families))
    program = (np.array(slices), np.array(families), np.array(parents, np.int64).reshape(-1, 3), np.concatenate(tables))
    codes = np.empty((len(number), rows), dtype=np.int64)
    for start in range(0, rows, _CHUNK):
        ages = np.arange(start, min(start + _CHUNK, rows)) % steps
        simulate(*program, ages, rng.random((len(ages), len(number))), start, codes)
    return dict(zip(number, codes, strict=True))
