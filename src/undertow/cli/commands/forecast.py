from typing import Annotated

from cyclopts import Parameter

import undertow as ut
from undertow.cli.inputs import PLAIN, DataFile, Method, ModelFile, Reading, call
from undertow.cli.output import OutputFile, check_output, emit_result


def forecast(
    model: ModelFile,
    data: DataFile,
    /,
    *,
    steps: Annotated[int, Parameter(alias="-n", help="How far to look ahead.")],
    method: Method = None,
    output: OutputFile = None,
    reading: Reading = PLAIN,
) -> None:
    """Predict states and observations after the end of each sequence.

    ```
    undertow forecast model.json weather.csv --time date --steps 7
    ```
    """
    check_output(output, model, data)
    loaded = ut.load(model)
    emit_result(
        call(loaded, "forecast", reading.read(data, loaded), steps, method=method), output, "Forecast"
    )
