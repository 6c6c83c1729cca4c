"""The integer tables through which the planner and the engine talk to the kernels.

A program's `code` is one array: its `Places`, a `Phase` for each slice, then instructions and index tables.
"""

from typing import NamedTuple

# An instruction is (mode, run, outs, out count, sums, sum count). `outs` points at index triples
# (out, a, b), and `sums` at pairs (a, b) that are added to them. For each triple and each i < run:
PAIRWISE = 0  # out[i] = sum of a[i] * b[i]
SCALED = 1  # out[i] = sum of a[i] * b[0]
FAN = 2  # as SCALED, and each four triples share their a
DOT = 3  # out[0] = sum of a[i] * b[i], over i too

# A trace instruction is (pick of out, operands, outs, 0, sums, sum count). Its indexes leave out the lane axis,
# and `operands` points at (pick, place in memory, whether it has lanes) for a and for b. A read is
# (pick, 0, values, 0, 0, 0), where `values` gives a variable's state at each entry of the picked table.
INSTRUCTION_SIZE = 6


class Places(NamedTuple):
    """Where the tables that outlive one product sit in a sweep's memory."""

    lags: int
    width: int  # lanes
    belief_size: int  # entries of an interface table, over all lanes
    previous: int  # the belief after the row before
    current: int  # the belief after this row
    future: int  # the backward message
    scale: int  # per lane: the row's likelihood, then its reciprocal
    owned: int  # per lane: one if this row counts, else zero
    evidence: int
    answers: int


PLACES_SIZE = len(Places._fields)
LAGS, WIDTH, BELIEF_SIZE, PREVIOUS, CURRENT, FUTURE, SCALE, OWNED, EVIDENCE, ANSWERS = range(PLACES_SIZE)


class Phase(NamedTuple):
    """Where each part of one slice's instructions starts, and what else a row of that slice needs."""

    collect: int
    total: int
    rescale: int
    back: int
    trace: int
    reads: int
    end: int
    row_counts: int  # memory of this row's counts, of their running sums, and the size of each
    summed_counts: int
    counts_size: int
    needs_previous: bool


PHASE_SIZE = len(Phase._fields)
COLLECT, TOTAL, RESCALE, BACK, TRACE, READS, END = range(7)
ROW_COUNTS, SUMMED_COUNTS, COUNTS_SIZE, NEEDS_PREVIOUS = range(7, PHASE_SIZE)

# The rows of a `lanes` array, which has a column for each lane. At step t a lane reads row FIRST + t, if
# LIVE <= t < LENGTH, and answers for it if OWN_FROM <= t < OWN_TO. Other steps only warm the lane up or pad it.
FIRST, LIVE, LENGTH, OWN_FROM, OWN_TO = range(5)
