"""Deals sequences into groups of lanes, so that vector instructions and every core have work.

A long sequence is cut into pieces, each of which starts `reach` rows early from a blank belief and, when there
is a backward pass, runs `reach` rows late. Filters forget their start, so a piece usually arrives at its own
rows with the very belief that its neighbour ends on. That is checked at every seam, to rounding error; if one
fails, the reach grows, and in the end the sequence runs uncut. The answer is exact either way.
"""

from typing import NamedTuple

import numpy as np

from undertow.arrays import Bools, Floats, Ints
from undertow.discrete.kernels.layout import LENGTH
from undertow.discrete.planning.tree import Plan

FIRST_REACH = 48
UNCUT = 0
_WIDTHS = (1, 8, 16, 32, 48, 144, 432, 1296)  # the wide ones avoid powers of two, which collide in caches
_LANE_ENTRIES = 2**18  # all lanes' tables should stay near the core
_GROUP_ROWS = 40_000
_GROUP_NANOSECONDS = 50_000  # the Python around one group
_NO_MARKS = np.empty(0, dtype=np.int64)


class Group(NamedTuple):
    lanes: Ints  # see `kernels.layout`; lanes beyond the pieces are idle
    pieces: Ints
    steps: int


class Arrangement(NamedTuple):
    groups: list[Group]
    sequences: Ints  # of each piece
    joins: Bools  # whether each piece continues the one before it
    marks: Ints  # the step before a piece's own rows, and the last of them
    nanoseconds: float


def _step_nanoseconds(plan: Plan, width: int) -> float:
    """A rough model of one forward step. Only its ratios matter."""
    per_operation = 0.2 if width == 1 else 0.1 if width == 8 else 0.06
    return 12.0 * (plan.products + 3) + width * (plan.cost.operations * per_operation + 3)


def arrange(offsets: Ints, plan: Plan, reach: int, looks_back: bool) -> Arrangement:
    rows = int(offsets[-1])
    if len(offsets) == 2 and (reach == UNCUT or rows < 12 * reach):
        lanes = np.array([[0], [0], [rows], [0], [rows]])
        only = lanes[0]
        return Arrangement([Group(lanes, only, rows)], only, np.zeros(1, bool), _NO_MARKS, 0.0)
    widths = [width for width in _WIDTHS if width == 1 or max(width, 16) * plan.lane_entries <= _LANE_ENTRIES]
    lanes, sequences, marks = _cut(offsets, plan, reach, looks_back, 32 if len(widths) > 1 else 2)
    order = np.argsort(-lanes[LENGTH], kind="stable")
    lengths = lanes[LENGTH, order]
    sums = np.concatenate([[0], lengths.cumsum()])
    step_times = {width: _step_nanoseconds(plan, width) for width in widths}
    if sums[-1] * step_times[widths[-1]] / widths[-1] > 4 * _GROUP_NANOSECONDS:
        widths = [width for width in widths if width <= max(16, len(order) // 4)]  # enough groups for threads
    groups, start, total = [], 0, 0.0
    while start < len(order):
        steps = int(lengths[start])
        _, width = max(
            (
                int(sums[min(start + width, len(order))] - sums[start])
                / (steps * step_times[width] + _GROUP_NANOSECONDS),
                width,
            )
            for width in widths
            if width <= 32 or width * steps <= _GROUP_ROWS
        )
        pieces = order[start : start + width]
        chosen = np.zeros((len(lanes), width), dtype=np.int64)
        chosen[:, : len(pieces)] = lanes[:, pieces]
        groups.append(Group(chosen, pieces, steps))
        start, total = start + width, total + steps * step_times[width]
    return Arrangement(groups, sequences, np.diff(sequences, prepend=-1) == 0, marks, total)


def _cut(offsets: Ints, plan: Plan, reach: int, looks_back: bool, batch: int) -> tuple[Ints, Ints, Ints]:
    """Every piece as a lane, the sequence of each, and the marks. `batch` pieces keep the machine busy."""
    lengths = np.diff(offsets)
    warm = reach + plan.template.lags
    long = (lengths > offsets[-1] // batch) & (lengths >= 12 * reach) & (reach != UNCUT)
    if not long.any():
        none = np.zeros_like(lengths)
        return np.stack([offsets[:-1], none, lengths, none, lengths]), np.arange(len(lengths)), _NO_MARKS
    shared = int(lengths[long].sum()) - warm * int(long.sum())
    count = -(-shared // (24 * reach))
    count += -count % (batch if count <= 2 * batch else 2 * batch)
    while count > 8 and shared < count * reach:
        count //= 2
    own = max(-(-shared // count), 1)
    counts = np.where(long, np.maximum(-((warm - lengths) // own), 1), 1)
    sequences = np.repeat(np.arange(len(lengths)), counts)
    position = np.arange(len(sequences)) - (counts.cumsum() - counts)[sequences]
    left = lengths[sequences] - position * own
    own_to = np.where(position == counts[sequences] - 1, left, warm + own)
    length = np.minimum(left, own_to + reach * looks_back)
    first, later = offsets[sequences] + position * own, position > 0
    lanes = np.stack([first, later * plan.template.lags, length, later * warm, own_to])
    return lanes, sequences, np.array([warm - 1, warm + own - 1])


class SeamsDiffer(Exception):
    """The pieces of a sequence did not join up within their reach."""


class Seams:
    """Collects what each piece holds at its two marks, and checks it against the neighbours'."""

    def __init__(self, arrangement: Arrangement) -> None:
        self._joins = np.append(arrangement.joins, False)
        self._held: dict[str, tuple[Floats, Bools]] = {}

    def check(self, what: str, pieces: Ints, edges: Floats, tolerance: float) -> None:
        """`edges` is (2, entries, lanes). Whichever of two neighbours reports last compares them."""
        shape = (2, len(self._joins), edges.shape[1])
        values, reported = self._held.setdefault(what, (np.empty(shape), np.zeros(len(self._joins), bool)))
        values[:, pieces] = edges[:, :, : len(pieces)].transpose(0, 2, 1)
        reported[pieces] = True
        later = np.concatenate([pieces, pieces + 1])
        later = later[self._joins[later] & reported[later] & reported[later - 1]]
        before, after = values[1, later - 1], values[0, later]
        if not (np.abs(before - after) <= tolerance + 1e-14 * np.abs(before)).all():
            raise SeamsDiffer
