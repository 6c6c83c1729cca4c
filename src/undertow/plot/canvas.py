"""Axes, colours and labels in one style."""

import textwrap
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex

from undertow import checks
from undertow.errors import UndertowError

AxesLike: TypeAlias = Axes | Sequence[Axes] | None  # what ax= takes

INK, GREY = "#222222", "#666666"
# Okabe and Ito's palette, which stays distinct under colour blindness.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#999999")
BLUE = _COLOURS[0]
MOST_PANELS = 8  # above each other, unless the user names more


def colours(count: int) -> list[str]:
    if count <= len(_COLOURS):
        return list(_COLOURS[:count])
    return [to_hex(colour) for colour in colormaps["turbo"](np.linspace(0.05, 0.95, count))]


def plain(text: object) -> str:
    """A user's text, which matplotlib must not read as mathematics."""
    return str(text).replace("$", r"\$")


def wrapped(text: object, width: int = 22) -> str:
    """A user's name for something, on at most three lines. A longer one keeps its end, where names tend to differ."""
    lines = textwrap.wrap(str(text), width)
    return plain("\n".join(lines if len(lines) <= 3 else [*lines[:2], "…" + str(text)[1 - width :]]))


def listed(ax: AxesLike) -> list[Axes]:
    """The axes that the user gave, if any."""
    given = [] if ax is None else list(np.asarray(ax, object).flat)
    if ax is not None and not (given and all(isinstance(each, Axes) for each in given)):
        raise UndertowError(f"ax must be matplotlib axes, or a list of them, not {ax!r:.60}.")
    return given


def grid(ax: AxesLike, rows: int, columns: int, size: tuple[float, float], **sharing: Any) -> list[Axes]:
    """The axes of a picture, row by row: those given, or those of a new figure of this size."""
    if given := listed(ax):
        if len(given) != rows * columns:
            raise UndertowError(
                f"This picture has {rows * columns} panel(s), so ax must be that many matplotlib axes, "
                f"not {len(given)}. Or leave out ax=, for a new figure."
            )
        return given
    pyplot = checks.extra("matplotlib.pyplot", "plot")
    _, axes = pyplot.subplots(rows, columns, squeeze=False, figsize=size, layout="constrained", **sharing)
    for each in axes.flat:
        each.spines[["top", "right"]].set_visible(False)
    return list(axes.flat)


def title(ax: Axes, text: str) -> None:
    ax.set_title(plain(text), loc="left", fontsize="medium", wrap=True)


def legend(ax: Axes, handles: Sequence[Artist], labels: Sequence[object], heading: str | None = None) -> None:
    """Beside the axes, where it hides nothing. Many states have a scale of colours, so a few of them stand for all."""
    if len(labels) > 16:
        some = np.linspace(0, len(labels) - 1, 6).round().astype(int)
        heading = f"{heading or 'states'}, 6 of {len(labels):,}"
        handles, labels = [handles[at] for at in some], [labels[at] for at in some]
    if labels:
        ax.legend(
            handles,
            [wrapped(label) for label in labels],
            title=heading and wrapped(heading),
            loc="center left",
            bbox_to_anchor=(1, 0.5),
            alignment="left",
            ncols=1 + (len(labels) > 8),
            frameon=False,
            fontsize="small",
        )


def footnote(ax: Axes, notes: Sequence[str]) -> None:
    """Small print under these axes, which says what the picture leaves out or assumes."""
    if notes:
        letters = 15 * ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi
        text = plain(textwrap.fill(" ".join(notes), max(int(letters), 40)))
        below = ("axes fraction", ax.xaxis.label if ax.axison else "axes fraction")
        style: dict[str, Any] = {"va": "top", "fontsize": "x-small", "color": GREY}
        ax.annotate(text, (0, 0), (0, -4), xycoords=below, textcoords="offset points", **style)


def left_out(names: Sequence[str]) -> list[str]:
    """The note on panels that are not drawn, if there are any."""
    more = f" and {len(names) - 6:,} more" * (len(names) > 6)
    return [f"Not shown: {', '.join(names[:6])}{more}."] if names else []
