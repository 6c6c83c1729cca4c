from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

import undertow as ut
from undertow import checks
from undertow.cli.inputs import PLAIN, InputsFile, Known, Method, ModelFile, Names, Reading, call
from undertow.cli.output import check_output
from undertow.errors import UndertowError
from undertow.files import replacing

PICTURE_SUFFIXES = (".png", ".pdf", ".svg")

Show = Literal[
    "smooth",
    "filter",
    "predict",
    "decode",
    "forecast",
    "sample",
    "residuals",
    "auxiliary-residuals",
    "check",
    "covariates",
    "transitions",
    "graph",
    "history",
]
_OF_RESULTS = ("variables", "sequence", "id", "track", "known", "method")
# The options that each picture takes.
_TAKES = {
    "smooth": (*_OF_RESULTS, "level"),
    "filter": (*_OF_RESULTS, "level"),
    "predict": (*_OF_RESULTS, "level"),
    "decode": _OF_RESULTS,
    "forecast": (*_OF_RESULTS, "level", "steps", "inputs"),
    "sample": (*_OF_RESULTS, "level", "steps", "inputs", "draws", "seed"),
    "residuals": ("variables", "sequence", "id", "known", "method"),
    "auxiliary-residuals": ("variables", "sequence", "id"),
    "check": ("variables",),
    "covariates": ("variables", "at", "level"),
    "transitions": ("variables", "at"),
    "graph": (),
    "history": (),
}
_DRAWS = 1000  # simulated futures, unless the user says


def plot(
    model: ModelFile,
    data: Annotated[Path | None, Parameter(allow_leading_hyphen=True)] = None,
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o")],
    show: Show | None = None,
    steps: Annotated[int | None, Parameter(alias="-n")] = None,
    inputs: InputsFile = None,
    draws: int | None = None,
    seed: int | None = None,
    variables: Names = None,
    sequence: Names = None,
    id: Names = None,
    track: Names = None,
    level: Annotated[list[float] | None, Parameter(consume_multiple=True)] = None,
    at: Names = None,
    fit: bool = False,
    known: Known = None,
    method: Method = None,
    reading: Reading = PLAIN,
) -> None:
    """Draw the hidden state behind a table, a forecast, a check of a model, or the model itself.

    ```
    undertow plot model.json weather.csv --time date -o states.png
    undertow plot model.json sales.csv --show forecast --steps 30 -o ahead.pdf
    undertow plot model.json sales.csv --show check -o check.png
    undertow plot model.json elk.csv --by id --id elk-287 --track x y -o map.png
    undertow plot model.json --show transitions -o chain.svg
    ```

    Parameters
    ----------
    data
        A table.
    output
        The .png, .pdf or .svg file to write.
    show
        What to draw. By default it is smooth, or without a table the model's graph.
    steps
        How far to forecast, or to sample.
    draws
        How many futures to sample after the table; 1,000 by default.
    seed
        Makes the draws repeatable.
    variables
        The only variables to draw, columns to check, or covariates to draw against.
    sequence
        The sequences to draw: all, or their positions counting from 0.
    id
        The sequences to draw, by their ids.
    track
        Draw in the plane: two columns, or a variable with two dimensions.
    level
        The probability inside each band.
    at
        Hold covariates at these values, as in depth=20, in place of their means.
    fit
        Fit the model to the table first. The curves of covariates then have bands.
    """
    from undertow.cli.new_rows import inputs_after, read_inputs

    check_output(output, model, data, inputs, suffixes=PICTURE_SUFFIXES)
    if output.suffix.lower() not in PICTURE_SUFFIXES:
        raise UndertowError(f"A picture needs a file name that ends in one of {', '.join(PICTURE_SUFFIXES)}.")
    show = show or ("graph" if data is None else "smooth")
    options: dict[str, object] = {"steps": steps, "inputs": inputs, "draws": draws, "seed": seed, "method": method}
    options |= {"variables": variables, "sequence": sequence, "id": id, "track": track, "level": level, "at": at}
    options |= {} if fit and "sequence" not in _TAKES[show] else {"known": known}  # a fit passes it on to its pictures
    _check_options(show, {name for name, value in options.items() if value is not None}, data is not None, fit, reading)
    checks.extra("matplotlib", "plot").use("agg")
    subject: Any = ut.load(model)
    table = None if data is None else reading.keeping(known).read(data, subject)
    fitted = call(subject, "fit", table, known=known) if fit else None
    if "sequence" in _TAKES[show]:
        subject = subject if fitted is None else fitted.model
        if table is None or steps is None:
            future = inputs and read_inputs(inputs, reading, subject)
        else:
            future = inputs_after(inputs, reading, subject)
        given = {"steps": steps, "inputs": future, "known": known, "method": method}
        if show == "sample":
            draws = _DRAWS if draws is None and table is not None and steps is not None else draws
            result = call(subject, show, given=table, draws=draws, rng=seed, **given)
        else:
            result = call(subject, show.replace("-", "_"), table, **given)
        ax = result.plot(*variables or (), sequence=_sequences(sequence, id), level=level, track=track or False)
    else:
        bands = {} if level is None else {"level": level[0] if len(level) == 1 else level}
        ax = (fitted or subject).plot(show, None if fit else table, columns=variables, at=at and _held(at), **bands)
    with replacing(output) as draft:
        ax.figure.savefig(draft, format=output.suffix[1:].lower(), dpi=200)


def _check_options(show: str, given: set[str], has_table: bool, fit: bool, reading: Reading) -> None:
    if not has_table and (fit or reading != PLAIN or show not in ("graph", "transitions", "sample")):
        raise UndertowError("These options are for drawing a table. Name one after the model.")
    for name in sorted(given.difference(_TAKES[show])):
        takers = ", ".join(other for other, names in _TAKES.items() if name in names)
        raise UndertowError(f"--{name} does not apply to --show {show}. Leave it out, or show one of: {takers}.")
    if "steps" not in given and (show == "forecast" or (show == "sample" and not has_table)):
        raise UndertowError(f"--show {show} needs --steps.")
    if not fit and (show == "history" or (show == "covariates" and "level" in given)):
        raise UndertowError("A model file holds neither the history of a fit nor its uncertainty. Add --fit.")
    if show == "graph" and has_table and not fit:
        raise UndertowError("The graph is drawn from the model alone. Leave out the table.")
    if {"sequence", "id"} <= given:
        raise UndertowError("Give either --sequence or --id.")


def _sequences(positions: list[str] | None, ids: list[str] | None) -> object:
    if positions == ["all"]:
        return "all"
    return ids or [int(word) if word.isdecimal() else word for word in positions or ["0"]]


def _held(settings: list[str]) -> dict[str, str]:
    if not all("=" in setting for setting in settings):
        raise UndertowError(f"--at takes covariates and their values, as in depth=20, not {' '.join(settings)}.")
    return {name: value for name, _, value in (setting.rpartition("=") for setting in settings)}
