"""Where the rows of a result lie along the axis of time."""

from dataclasses import dataclass, replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator

from undertow.arrays import Floats, Ints
from undertow.data import Index
from undertow.data.columns import Array
from undertow.data.times import _shift, working_days_after
from undertow.plot.canvas import plain

_DAY = np.timedelta64(1, "D").astype("m8[us]")
_BARS = 60  # in continuous time, a row's strip takes at most one part in this many of the axis
_BINS = 4000  # along the axis, which is more than a page has pixels


@dataclass(frozen=True)
class Timeline:
    """The place of every row of some sequences: a number or a date."""

    times: Array
    offsets: Ints
    continuous: bool  # if so, a row speaks for an instant, and not for the time until the next
    recent: int | None = None  # how many of each sequence's last rows are drawn

    @classmethod
    def of(cls, index: Index, continuous: bool) -> "Timeline":
        times = index.ages() if index.times is None else index.times
        if times.dtype.kind == "m":
            times = index.seconds(times)
        return cls(times, index.offsets, continuous)

    def followed_by(self, future: Index) -> "Timeline":
        """The rows of a forecast. If they have no times, as after trading days, they go on at the data's pace."""
        if future.times is not None:
            return Timeline.of(future, self.continuous)
        dated = self.times.dtype.kind == "M"
        past = _shift(self.times.astype("M8[us]"), future.zone, "local") if dated else self.times
        last, ahead = np.repeat(past[self.offsets[1:] - 1], future.lengths), future.ages() + 1
        gaps = np.delete(np.diff(past), self.offsets[1:-1] - 1)
        if not len(gaps):
            times = last + ahead * (_DAY if dated else 1)
        elif dated and np.median(gaps) == _DAY and np.is_busday(past.astype("M8[D]")).all():
            times = working_days_after(last, None, ahead)
        else:
            times = last + ahead * gaps.mean()
        return replace(self, times=_shift(times, future.zone, "utc") if dated else times, offsets=future.offsets)

    def rows(self, sequence: int) -> slice:
        """Those of one sequence. A variable that all sequences share has only one."""
        start, stop = self.offsets[sequence : sequence + 2] if len(self.offsets) > 2 else self.offsets
        return slice(start if self.recent is None else max(start, stop - self.recent), stop)

    def strips(self, sequence: int, span: Array | None = None) -> tuple[Array, Ints]:
        """The edges of the strips that a sequence's rows colour, and each strip's row, or -1 for a gap between rows.

        `span` is the length of the axis, if it is not that of the sequence.
        """
        own = self.rows(sequence)
        times, rows = self.times[own], np.arange(own.start, own.stop)
        dated = times.dtype.kind == "M"
        times = times.astype("M8[us]" if dated else float)
        half = (np.diff(times) if len(times) > 1 else np.array([_DAY if dated else 1])) / 2
        reach = np.concatenate([half[:1], half[: len(times) - 1], half[-1:]])  # into the space before each row
        gaps = np.empty(0, np.int64)
        if self.continuous and (span is not None or len(times) > 1):
            widest = (times[-1] - times[0] if span is None else span) / (2 * _BARS)
            gaps = np.flatnonzero(reach[1:-1] > widest) + 1
            reach = np.minimum(reach, widest)
        edges = np.append(times - reach[:-1], times[-1] + reach[-1])
        return np.insert(edges, gaps, times[gaps - 1] + reach[gaps]), np.insert(rows, gaps, -1)

    def outages(self, sequence: int) -> Ints:
        """The positions of the rows that follow a gap too long for a band to be drawn straight across it."""
        times = self.times[self.rows(sequence)]
        if not self.continuous or len(times) < 3:
            return np.empty(0, np.int64)
        gaps = np.diff(times)
        return np.flatnonzero((gaps > 5 * np.median(gaps)) & (gaps > (times[-1] - times[0]) / _BARS)) + 1


def thinned(times: Array, values: Floats) -> Ints:
    """The rows to draw: all of a short series, and of a long one those whose line looks the same.

    These are the lowest and the highest in each sliver of the axis, or a missing one if a whole sliver is missing.
    """
    if len(values) <= 5 * _BINS:
        return np.arange(len(values))
    elapsed = (times - times[0]).astype(float)
    starts = np.unique(elapsed.searchsorted(np.linspace(0, elapsed[-1], _BINS, endpoint=False)))
    kept = [np.array([0, len(values) - 1])]
    for extreme in (np.fmin, np.fmax):
        best = extreme.reduceat(values, starts)
        rows = np.flatnonzero(values == np.repeat(best, np.diff(starts, append=len(values))))
        kept += [rows[rows.searchsorted(starts[~np.isnan(best)])], starts[np.isnan(best)]]
    return np.unique(np.concatenate(kept))


def on_axis(ax: Axes, times: Array) -> Floats:
    """Times as matplotlib's numbers, for the artists that take no dates."""
    ax.xaxis.update_units(times)  # type: ignore[no-untyped-call]
    return np.asarray(ax.convert_xunits(times), np.float64)  # type: ignore[no-untyped-call]


def label_time(ax: Axes, index: Index, narrow: bool = False) -> None:
    """Name the axis and choose its ticks: fewer, if the panel is `narrow`."""
    kind = "i" if index.times is None else index.times.dtype.kind
    ax.set_xlabel(plain(index.time or ("row" if index.times is None else "time")) + " (seconds)" * (kind == "m"))
    if kind == "M":
        locator = AutoDateLocator(index.zone, minticks=3, maxticks=6 if narrow else 10)  # type: ignore[no-untyped-call]
        formatter = ConciseDateFormatter(locator, tz=index.zone)  # type: ignore[no-untyped-call]
        ax.xaxis.set(major_locator=locator, major_formatter=formatter)
    elif kind == "i":
        ax.xaxis.set_major_locator(MaxNLocator(5 if narrow else "auto", steps=[1, 2, 5, 10], integer=True))
