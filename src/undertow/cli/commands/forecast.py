from typing import Annotated, Any

from cyclopts import Parameter

import undertow as ut
from undertow.cli.inputs import PLAIN, USUAL, DataFile, Inference, InputsFile, Known, ModelFile, Reading, call
from undertow.cli.output import DEFAULT, Intervals, OutputFile, check_output, emit_result
from undertow.errors import UndertowError


def _schedule(settings: list[str]) -> dict[str, Any]:
    schedule = {}
    for name, _, text in (setting.partition("=") for setting in settings):
        if not text or name in schedule:
            raise UndertowError(f"--do needs one value or list for {name!r}, as in --do {name}=yes.")
        schedule[name] = [word or None for word in text.split(",")] if "," in text else text
    return schedule


def forecast(
    model: ModelFile,
    data: DataFile,
    /,
    *,
    steps: Annotated[int, Parameter(alias="-n", help="How far to look ahead.")],
    inputs: InputsFile = None,
    do: Annotated[
        list[str] | None,
        Parameter(help="Force a DBN's node: rain=yes on every step, or rain=yes,,no with a value or a gap for each."),
    ] = None,
    known: Known = None,
    inference: Inference = USUAL,
    output: OutputFile = None,
    choice: Intervals = DEFAULT,
    reading: Reading = PLAIN,
) -> None:
    """Predict states and observations after the end of each sequence.

    ```
    undertow forecast model.json weather.csv --time date --steps 7 --level 0.95
    undertow forecast model.json weather.csv --time date --steps 7 --do sky=settled
    undertow forecast model.json sales.csv --time month --steps 12 --inputs prices.csv
    ```
    """
    from undertow.cli.new_rows import inputs_after

    check_output(output, model, data, inputs)
    loaded = ut.load(model)
    past = reading.keeping(known).read(data, loaded)
    future = inputs_after(inputs, reading, loaded)
    options = {"inputs": future, "do": do and _schedule(do), "known": known, **inference.options()}
    emit_result(call(loaded, "forecast", past, steps, **options), output, "Forecast", choice)
