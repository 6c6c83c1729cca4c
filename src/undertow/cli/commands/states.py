"""`smooth`, `filter` and `decode`, which differ only in the verb that they call."""

from collections.abc import Callable

import undertow as ut
from undertow.cli.inputs import PLAIN, USUAL, DataFile, Inference, ModelFile, Reading, call
from undertow.cli.output import OutputFile, check_output, emit_result


def _command(verb: str, title: str, purpose: str) -> Callable[..., None]:
    def command(
        model: ModelFile,
        data: DataFile,
        /,
        *,
        inference: Inference = USUAL,
        output: OutputFile = None,
        reading: Reading = PLAIN,
    ) -> None:
        check_output(output, model, data)
        loaded = ut.load(model)
        emit_result(call(loaded, verb, reading.read(data, loaded), **inference.options()), output, title)

    command.__doc__ = f"""{purpose}

    ```
    undertow {verb} model.json weather.csv --time date
    undertow {verb} model.json panel.xlsx --by id --time year -o states.csv
    ```
    """
    return command


smooth = _command("smooth", "Smoothed", "Estimate the hidden state at each row, given all rows.")
filter = _command("filter", "Filtered", "Estimate the hidden state at each row, given the rows so far.")
decode = _command("decode", "Most probable path", "Find the most probable path of hidden states.")
