"""Choosing among the sequences of a panel, and drawing many of them in one panel."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch

from undertow.arrays import Floats, Ints
from undertow.data import Index
from undertow.data.columns import plain as python_value
from undertow.data.names import listing
from undertow.errors import UndertowError
from undertow.plot.canvas import BLUE, INK, colours, plain
from undertow.plot.layers import Key, Line, Numbers, Residuals, States, stack
from undertow.plot.timeline import on_axis, thinned

MOST_SEQUENCES = 2000  # more than a page has lines of pixels
_MOST_NAMED = 30  # rows of a carpet that have room for their ids
_PIXELS = 1000  # across a carpet


def choose(index: Index, sequence: object) -> list[int]:
    """The positions that `sequence=` stands for."""
    texts = [_text(key) for key in _ids(index)] if not isinstance(sequence, Integral) else []
    if isinstance(sequence, str) and sequence == "all" and "all" not in texts:
        return list(range(index.count))
    wanted = list(sequence) if isinstance(sequence, list | range | np.ndarray) else [sequence]
    if not wanted:
        raise UndertowError("sequence is an empty list. Give at least one position or id.")
    return [_position(index, each, texts) for each in wanted]


def _position(index: Index, sequence: object, texts: list[str]) -> int:
    """A whole number is a position, unless only an id could be meant. Anything else is an id."""
    whole = isinstance(sequence, Integral) and not isinstance(sequence, bool)
    if whole and sequence in range(index.count):
        return range(index.count).index(sequence)  # type: ignore[arg-type]
    texts, text = texts or [_text(key) for key in _ids(index)], _text(sequence)
    if text in texts and not (whole and set(texts) & set(map(str, range(index.count)))):
        return texts.index(text)
    ids = f" An id may also be given, as text: {listing(texts, 4)}." if texts else ""
    raise UndertowError(f"There is no sequence {sequence!r}: positions run from 0 to {index.count - 1}.{ids}")


def _ids(index: Index) -> list[object]:
    return [] if index.ids is None else list(index.ids)


def _text(key: object) -> str:
    """An id as it is written. The parts of one from several columns are joined by commas."""
    if isinstance(key, tuple):
        return ",".join(map(_text, key))
    key = python_value(key)
    if isinstance(key, np.datetime64):
        return str(np.datetime_as_string(key, unit="auto"))
    return str(int(key) if isinstance(key, float) and key.is_integer() else key)


def name_of(index: Index, sequence: int) -> str:
    """Such as "patient 17", for a title."""
    if index.ids is None:
        return f"sequence {sequence}"
    key = index.ids[sequence]
    if isinstance(index.by, tuple):
        return ", ".join(f"{by} {_text(part)}" for by, part in zip(index.by, key, strict=True))
    return str(key) if isinstance(key, str) else f"{index.by or 'sequence'} {_text(key)}"


def draw_lines(ax: Axes, layer: Numbers, sequences: Sequence[int]) -> Key:
    """A thin line for each sequence."""
    lines = []
    for rows in map(layer.timeline.rows, sequences if len(layer.timeline.offsets) > 2 else [0]):
        times, values = layer.timeline.times[rows], layer.values[rows]
        kept = thinned(times, values)
        points = np.column_stack([on_axis(ax, times[kept]), values[kept]])
        lines.append(points[np.isfinite(points[:, 1])])
    colour, label = (INK, "data") if isinstance(layer, Line) else (BLUE, "mean")
    label = "residual" if isinstance(layer, Residuals) else label
    alpha = float(np.clip(3 / np.sqrt(len(lines)), 0.08, 0.8))
    ax.add_collection(LineCollection(lines, colors=colour, linewidths=0.6, alpha=alpha))
    ax.autoscale_view()
    return [(ax.plot([], [], color=colour, linewidth=0.8)[0], label)]


def _likeliest(ax: Axes, layer: States, sequences: Sequence[int]) -> tuple[Floats, Ints, Floats]:
    """The edges of even steps along the axis, and on each step every sequence's likeliest state and its chance."""
    edges, rows = _on_pixels(ax, layer, sequences)
    states, certainty = np.zeros(rows.shape, np.int64), np.zeros(rows.shape)
    for at, own in enumerate(rows):
        chances = layer.chances(own) * (own >= 0)[:, None]
        states[at], certainty[at] = chances.argmax(axis=1), chances.max(axis=1)
    return edges, states, certainty


def carpet_order(ax: Axes, layers: Sequence[States], sequences: Sequence[int]) -> list[int]:
    """One order for all the carpets of a picture. Sequences that end alike lie together, by the first layer first."""
    if len(sequences) <= _MOST_NAMED or not layers:
        return list(sequences)
    keys = []
    for layer in reversed(layers):
        _, states, certainty = _likeliest(ax, layer, sequences)
        latest = np.maximum.accumulate(np.where(certainty > 0, np.arange(_PIXELS), 0), axis=1)
        keys.append(np.take_along_axis(states, latest, axis=1).T)
    return [sequences[at] for at in np.lexsort(np.vstack(keys))]


def draw_carpet(ax: Axes, layer: States, sequences: Sequence[int], index: Index) -> Key:
    """A row for each sequence, in the colour of its likeliest state, which is the paler the less sure it is."""
    edges, states, certainty = _likeliest(ax, layer, sequences)
    named = sequences if len(sequences) <= _MOST_NAMED else []
    ids = [str(at) if index.ids is None else plain(_text(index.ids[at])) for at in named]
    ax.set_yticks(range(len(ids)), ids, fontsize="x-small")
    palette = colours(len(layer.labels))
    image = to_rgba_array(palette)[states]
    image[..., 3] = certainty.clip(max=1)
    extent = (edges[0], edges[-1], len(sequences) - 0.5, -0.5)
    ax.imshow(image, aspect="auto", interpolation="nearest", extent=extent)
    return [(Patch(color=colour), label) for colour, label in zip(palette, layer.labels, strict=True)]


def draw_shares(ax: Axes, layer: States, sequences: Sequence[int], weights: Floats | None) -> Key:
    """At each time, the share in each state of the sequences that have a row there."""
    edges, rows = _on_pixels(ax, layer, sequences)
    totals = np.zeros((_PIXELS, len(layer.labels)))
    for at, own in zip(sequences, rows, strict=True):
        totals += layer.chances(own) * (own >= 0)[:, None] * (1 if weights is None else weights[at])
    return stack(ax, edges, totals / np.maximum(totals.sum(axis=1, keepdims=True), 1e-300), layer.labels)


def _on_pixels(ax: Axes, layer: States, sequences: Sequence[int]) -> tuple[Floats, np.ndarray]:
    """The edges of even steps along the axis, and for each sequence its row at each step, or -1."""
    timeline = layer.timeline
    times = timeline.times.astype("M8[us]" if timeline.times.dtype.kind == "M" else float)
    span = np.ptp(times) if times.min() < times.max() else None
    strips = [(on_axis(ax, edges), rows) for edges, rows in (timeline.strips(at, span) for at in sequences)]
    steps = np.linspace(min(edges[0] for edges, _ in strips), max(edges[-1] for edges, _ in strips), _PIXELS + 1)
    middles = (steps[1:] + steps[:-1]) / 2
    return steps, np.array([np.pad(rows, 1, constant_values=-1)[edges.searchsorted(middles)] for edges, rows in strips])
