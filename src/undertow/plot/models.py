"""The pictures of a model or a fit, by name."""

from collections.abc import Mapping

from matplotlib.axes import Axes

from undertow import checks
from undertow.core.model import GraphicalModel
from undertow.data import Data, as_sequences
from undertow.errors import UndertowError
from undertow.learning import Fit
from undertow.plot.canvas import BLUE, AxesLike, grid, title
from undertow.plot.chains import plot_transitions
from undertow.plot.check import plot_check
from undertow.plot.covariates import plot_covariates
from undertow.plot.graph import plot_graph
from undertow.results.marginals import checked_level

# The arguments that each picture takes.
_TAKES = {
    "history": (),
    "graph": (),
    "transitions": ("data", "columns", "at"),
    "covariates": ("data", "columns", "at", "level"),
    "check": ("data", "columns"),
}


def plot_model(
    model: GraphicalModel,
    fit: Fit | None,
    kind: str,
    data: Data | None,
    ax: AxesLike,
    columns: checks.Names | None,
    at: Mapping[str, float | str] | None,
    level: float | None = None,
) -> Axes:
    """Draw what `GraphicalModel.plot` or `Fit.plot` describes."""
    checks.choice("kind", kind, [name for name in _TAKES if fit is not None or name != "history"])
    for name, value in {"data": data, "columns": columns, "at": at, "level": level}.items():
        if value is not None and name not in _TAKES[kind]:
            raise UndertowError(f"{name} does not apply to the picture {kind!r}. Leave it out.")
    if not isinstance(at, Mapping | None):
        raise UndertowError(f'at must be a dict of the covariates\' values, such as {{"depth": 20}}, not {at!r:.60}.')
    if fit is not None and kind == "history":
        return _plot_history(fit, ax)
    if kind == "graph":
        return plot_graph(model._graph(), ax)
    rows = as_sequences(data) if data is not None else None if fit is None else fit.data
    names = None if columns is None else checks.names("columns", columns)
    if kind == "transitions":
        return plot_transitions(model._graph(), rows, names, at or {}, ax, {} if fit is None else fit.unreached)
    if rows is None:
        raise UndertowError(f"This picture needs data. Give them, as in plot({kind!r}, data).")
    if kind == "check":
        reading = {} if fit is None else dict(fit.reading)
        if "known" in reading and not rows.find(str(reading["known"])):  # other data need not have that column
            del reading["known"]
        return plot_check(model, rows, reading, names, ax)
    return plot_covariates(model, rows, names, at or {}, fit, checked_level(0.95 if level is None else level), ax)


def _plot_history(fit: Fit, axes: AxesLike) -> Axes:
    (ax,) = grid(axes, 1, 1, (6, 3.2))
    ax.plot(fit.history, color=BLUE, marker="." * (len(fit.history) < 80))
    ax.set(xlabel="pass over the data", ylabel="objective (log-likelihood)")
    ax.locator_params(axis="x", integer=True)
    ax.ticklabel_format(axis="y", useOffset=False)
    title(ax, f"{fit.stop_reason}: log-likelihood {fit.log_likelihood:.6g}")
    return ax
