"""`smooth`, `filter`, `predict` and `decode`, which differ only in the verb that they call."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any

from cyclopts import Parameter

import undertow as ut
from undertow.cli.inputs import PART_ROWS, PLAIN, USUAL, DataFile, Inference, Known, ModelFile, Reading, call, separable
from undertow.cli.output import DEFAULT, Choice, Intervals, OutputFile, check_output, emit_results

At = Annotated[
    list[str] | None,
    Parameter(consume_multiple=True, negative=(), help="In continuous time, answer at these times: numbers or dates."),
]
_ONLY_IN_SMOOTH = Annotated[list[str] | None, Parameter(parse=False)]


def _times(words: list[str]) -> list[float] | list[str]:
    try:
        return [float(word) for word in words]
    except ValueError:
        return words


Best = Annotated[int | None, Parameter(help="Write this many of an HMM's likeliest paths, with their probabilities.")]


def _results(model: Any, verb: str, parts: Iterator[Any], in_blocks: bool, **options: object) -> Iterator[Any]:
    for part in parts:
        if in_blocks and len(part.index) > PART_ROWS and part.index.count == 1 and separable(model):
            from undertow.core.verbs import filter_in_blocks

            yield from filter_in_blocks(model._engine, part, PART_ROWS)
        else:
            yield call(model, verb, part, **options)


def _command(verb: str, title: str, purpose: str, example: str) -> Callable[..., None]:
    def command(
        model: ModelFile,
        data: DataFile,
        /,
        *,
        known: Known = None,
        best: Best = None,
        at: At = None,
        inference: Inference = USUAL,
        output: OutputFile = None,
        choice: Intervals = DEFAULT,
        reading: Reading = PLAIN,
    ) -> None:
        check_output(output, model, data)
        loaded = ut.load(model)
        in_blocks = verb == "filter" and inference == USUAL and known is None and not choice.per_sequence
        parts = reading.keeping(known).parts(data, loaded)
        options = inference.options() | {"known": known, "best": best, "at": at and _times(at)}
        results = _results(loaded, verb, parts, in_blocks, **options)
        results = results if best is None else (paths._stacked() for paths in results)
        emit_results(results, output, title, choice)

    if verb != "smooth":
        command.__annotations__["at"] = _ONLY_IN_SMOOTH
    if verb == "decode":  # a path has no intervals
        command.__annotations__["choice"] = Choice
    else:
        command.__annotations__["best"] = Annotated[None, Parameter(parse=False)]
    command.__doc__ = f"""{purpose}

    ```
    undertow {verb} model.json weather.csv --time date
    undertow {verb} model.json panel.xlsx --by id --time year -o states.csv
    undertow {verb} model.json {example}
    ```
    """
    return command


smooth = _command(
    "smooth",
    "Smoothed",
    "Estimate the hidden state at each row, given all rows.",
    "gaps.csv --time date --variables observation --level 0.95",
)
filter = _command(
    "filter",
    "Filtered",
    "Estimate the hidden state at each row, given the rows so far.",
    "panel.csv --by id --per-sequence --variables state",
)
predict = _command(
    "predict",
    "Predicted",
    "Predict the state and the observations at each row, given the rows before it.",
    "returns.csv --quantiles 0.01",
)
decode = _command(
    "decode", "Most probable path", "Find the most probable path of hidden states.", "labelled.csv --known diagnosis"
)
