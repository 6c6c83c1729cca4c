from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

import undertow as ut
from undertow.cli.inputs import PLAIN, Known, Method, ModelFile, Names, Reading, call
from undertow.cli.output import check_output


def stream(
    model: ModelFile,
    /,
    *,
    lag: Annotated[int, Parameter(help="Answer each row this many rows later, with that much hindsight.")] = 0,
    residuals: Annotated[
        bool, Parameter(help="Add where each number lay in its prediction, as a normal score.")
    ] = False,
    predict: Annotated[bool, Parameter(help="Add what was predicted for each row, from the rows before it.")] = False,
    level: Annotated[
        float | None,
        Parameter(help="Add intervals with this probability inside: to the prediction, or else to the variables."),
    ] = None,
    variables: Annotated[Names, Parameter(help="Write these variables, in place of the usual ones.")] = None,
    known: Known = None,
    bad_cells: Annotated[
        Literal["stop", "missing"],
        Parameter(help="Whether a bad cell stops the stream, or is reported and taken as missing."),
    ] = "stop",
    method: Method = None,
    reading: Reading = PLAIN,
) -> None:
    """Read CSV rows from standard input, and answer each as it comes.

    The column log_score says how well the rows before it predicted a row. A very low one is an alarm.

    ```
    tail -n +1 -f sensor.csv | undertow stream model.json --time when --lag 5
    tail -n +1 -f sensor.csv | undertow stream model.json --time when --residuals --predict --level 0.99
    tail -n +1 -f sensor.csv | undertow stream model.json --time when --step 1min --bad-cells missing
    ```
    """
    from undertow.cli.streaming import Wanted, answer_rows

    check_output(None, model, Path("-"))
    loaded = ut.load(model)
    open_stream = partial(call, loaded, "stream", lag=lag, method=method, known=known)
    open_stream()  # a bad option is refused before any row is awaited
    wanted = Wanted(variables or [], residuals, predict, level)
    answer_rows(loaded, open_stream, reading.keeping(known), wanted, bad_cells == "missing")
