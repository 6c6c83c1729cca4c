"""Moves data into a block, whose columns are (step, lane), and answers out of it."""

from collections.abc import Callable

import numpy as np

from undertow.arrays import In1, In2, IntsIn1, IntsIn2, IntsOut1, Out1, Out2
from undertow.compiled import simd
from undertow.compiled.jit import kernel, kernel_family
from undertow.compiled.simd import item, load, put, store
from undertow.discrete.kernels.layout import FIRST, LENGTH, LIVE, OWN_FROM, OWN_TO
from undertow.discrete.kernels.ring import MAX, ONE, SUM

SET, ADD, MULTIPLY = range(3)


@kernel
def list_rows(lanes: IntsIn2, time: int, steps: int, rows: IntsOut1) -> None:
    """The row of the data behind each column. Padding repeats a real row."""
    width = lanes.shape[1]
    for step in range(steps):
        for lane in range(width):
            last = max(item(lanes, LENGTH * width + lane) - 1, 0)
            put(rows, step * width + lane, item(lanes, FIRST * width + lane) + min(time + step, last))
    for column in range(steps * width, len(rows)):
        rows[column] = rows[0]


@kernel
def gather(values: In2, rows: IntsIn1, out: Out2) -> None:
    """`values[rows].T`"""
    dims, columns = out.shape
    for start in range(0, columns, 128):
        for d in range(dims):
            for column in range(start, min(start + 128, columns)):
                put(out, d * columns + column, item(values, item(rows, column) * dims + d))


@kernel
def look_up(table: In2, codes: IntsIn1, rows: IntsIn1, how: int, out: Out2) -> None:
    """Combine `table[:, codes[rows]]` into `out`. A code of -1 reads the last column."""
    size, columns = table.shape[1], out.shape[1]
    picked = np.empty(256, np.int64)
    for start in range(0, columns, 256):
        count = min(256, columns - start)
        for i in range(count):
            code = item(codes, item(rows, start + i))
            put(picked, i, code + size * (code < 0))
        for entry in range(len(out)):
            for i in range(0, count, 8):
                value, to = simd.gather(table, entry * size, picked, i), entry * columns + start + i
                if how != SET:
                    value = value + load(out, to, 8) if how == ADD else value * load(out, to, 8)
                store(out, to, value)


@kernel
def select(full: In2, entries: IntsIn2, codes: IntsIn1, rows: IntsIn1, how: int, out: Out2) -> None:
    """Combine into each column of `out` the `entries` of `full` that its observed values leave possible."""
    for entry in range(len(out)):
        for column in range(out.shape[1]):
            source = entries[entry, codes[rows[column]] if len(codes) else 0]
            value = full[source, column] if source >= 0 else 0.0
            out[entry, column] = value if how == SET else value + out[entry, column]


@kernel_family
def weigh(ring: int) -> Callable[..., None]:
    def weigh(evidence: Out2, factors: IntsIn2, lanes: IntsIn2, time: int, steps: int, offset: Out1) -> None:
        """Bring the log densities in rows `factors[:, 0]` to `factors[:, 1]` into the ring.

        Each column's largest is moved into `offset`. Steps outside a lane's rows are made to tell nothing.
        """
        columns, width = evidence.shape[1], lanes.shape[1]
        for column in range(0, columns, 16):
            total = simd.splat(0.0, 16)
            for factor in range(0 if ring == MAX else len(factors)):
                start, stop = factors[factor, 0] * columns + column, factors[factor, 1] * columns
                high, i = simd.splat(-1e308, 16), start
                while i < stop:
                    high = simd.maximum(load(evidence, i, 16), high)
                    i += columns
                while start < stop:
                    value = load(evidence, start, 16) - high
                    store(evidence, start, simd.exp(value) if ring == SUM else value)
                    start += columns
                total = total + high
            store(offset, column, total)
        for lane in range(width):
            for start, stop in (
                (0, min(lanes[LIVE, lane] - time, steps)),
                (lanes[LENGTH, lane] - time, steps),
            ):
                for entry in range(len(evidence) if start < stop else 0):
                    for step in range(max(start, 0), stop):
                        put(evidence, entry * columns + step * width + lane, ONE[ring])

    return weigh


@kernel
def account(
    scale: In1, logs: bool, lanes: IntsIn2, time: int, steps: int, offset: Out1, totals: Out1
) -> None:
    """Turn `offset` into each row's log-likelihood, and add each lane's own rows to its total."""
    width = lanes.shape[1]
    for column in range(0, len(offset), 16):
        value = load(scale, column, 16)
        store(offset, column, load(offset, column, 16) + (value if logs else simd.log(value)))
    for start in range(0, steps, 64):
        for lane in range(width):
            total = 0.0
            for step in range(
                max(start, lanes[OWN_FROM, lane] - time), min(start + 64, steps, lanes[OWN_TO, lane] - time)
            ):
                total += item(offset, step * width + lane)
            totals[lane] += total


@kernel
def scatter(answers: In2, lanes: IntsIn2, time: int, steps: int, out: Out2) -> None:
    """Copy each lane's own columns of `answers` to their rows of `out`."""
    size, columns = answers.shape
    width = lanes.shape[1]
    tile = max(1, 64 // size)  # steps whose output fills some cache lines
    for start in range(0, steps, tile):
        for lane in range(width):
            stop = min(start + tile, steps, lanes[OWN_TO, lane] - time)
            for step in range(max(start, lanes[OWN_FROM, lane] - time), stop):
                to, source, entry = (lanes[FIRST, lane] + time + step) * size, step * width + lane, 0
                while entry < size:
                    put(out, to + entry, item(answers, source + entry * columns))
                    entry += 1


@kernel
def keep_owned(answers: Out2, lanes: IntsIn2, time: int, steps: int) -> None:
    """Zero the columns that no lane answers for, so that sums over a block count each row once."""
    columns, width = answers.shape[1], lanes.shape[1]
    for lane in range(width):
        for start, stop in (
            (0, min(lanes[OWN_FROM, lane] - time, steps)),
            (lanes[OWN_TO, lane] - time, steps),
        ):
            for entry in range(len(answers) if start < stop else 0):
                for step in range(max(start, 0), stop):
                    put(answers, entry * columns + step * width + lane, 0.0)
    for entry in range(len(answers)):
        for column in range(steps * width, columns):
            answers[entry, column] = 0.0
