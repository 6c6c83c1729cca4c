from typing import Annotated

from cyclopts import Parameter

import undertow as ut
from undertow.cli.inputs import PLAIN, USUAL, DataFile, Inference, Known, ModelFile, Reading, call
from undertow.cli.output import OutputFile, check_output, emit_results


def residuals(
    model: ModelFile,
    data: DataFile,
    /,
    *,
    auxiliary: Annotated[
        bool,
        Parameter(
            help="For a linear-Gaussian model: given all rows, the evidence of an outlier in each column and of a "
            "jump in each component."
        ),
    ] = False,
    known: Known = None,
    inference: Inference = USUAL,
    output: OutputFile = None,
    reading: Reading = PLAIN,
) -> None:
    """Say where each number lies in its prediction, as a standard normal score.

    ```
    undertow residuals model.json weather.csv --time date -o residuals.csv
    undertow residuals level.json river.csv --time year --auxiliary
    ```
    """
    check_output(output, model, data)
    loaded, verb = ut.load(model), "auxiliary_residuals" if auxiliary else "residuals"
    parts = reading.keeping(known).parts(data, loaded)
    results = (call(loaded, verb, part, known=known, **inference.options()) for part in parts)
    emit_results(results, output, verb.replace("_", " ").capitalize(), extreme="largest")
