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
        drawn = np.concatenate([law.sample(states, rng) for law, states, _ in parts])
        values[name] = np.empty_like(drawn)
        values[name][np.concatenate([rows for *_, rows in parts])] = drawn
        if node.distribution.inputs:
            inputs = regressors.table(name)[:, node.distribution.lags :]
            for law, states, rows in parts:
                slopes = law.coefficients.reshape(law.states, -1)[states, law.lags :]
                values[name][rows] += np.vecdot(slopes, inputs[rows % len(inputs)])
        if node.distribution.lags:
            _autoregress(parts, len(index) // index.count, values[name])
        if not np.isfinite(values[name]).all():
            raise overflow_of(name)
    return values


def _autoregress(parts: list[tuple[Any, Ints, Ints]], steps: int, values: Floats) -> None:
    """Each sequence starts from its first states' long-run level, or from zero if they have none."""
    coefficients, levels = np.empty((len(values), parts[0][0].lags)), np.empty(len(values))
    for law, states, rows in parts:
        slopes = law.coefficients.reshape(law.states, -1)[:, : law.lags]
        left = 1 - slopes.sum(axis=1)
        coefficients[rows] = slopes[states]
        levels[rows] = (law.intercept.ravel() / np.where(left > 0, left, np.inf))[states]
    add_lags(coefficients, levels, steps, values)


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
