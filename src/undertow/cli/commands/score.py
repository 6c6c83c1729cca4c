import undertow as ut
from undertow.cli.inputs import PLAIN, USUAL, DataFile, Inference, ModelFile, Reading, call
from undertow.cli.output import OutputFile, check_output, emit


def score(
    model: ModelFile,
    data: DataFile,
    /,
    *,
    inference: Inference = USUAL,
    output: OutputFile = None,
    reading: Reading = PLAIN,
) -> None:
    """Give the log-likelihood of each sequence.

    ```
    undertow score model.json weather.csv --time date
    undertow score model.json panel.csv --by id -o scores.csv
    ```
    """
    check_output(output, model, data)
    loaded = ut.load(model)
    sequences = reading.read(data, loaded)
    scores = call(loaded, "log_likelihood", sequences, per_sequence=True, **inference.options())
    index = sequences.index
    ids = {} if index.ids is None else {index.by: index.ids}
    title = f"Log-likelihood {scores.sum():,.3f}: {index}"
    title += " (approximate)" * (inference.method in ("boyen_koller", "particle"))
    emit(ids | {"log_likelihood": scores}, output, title, keys=len(ids))
