from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

import undertow as ut
from undertow import checks
from undertow.cli.inputs import PLAIN, InputsFile, Known, Method, ModelFile, Reading, call
from undertow.cli.output import DEFAULT, Choice, OutputFile, check_output, emit_result
from undertow.errors import UndertowError

if TYPE_CHECKING:
    from undertow.core.model import GraphicalModel


def sample(
    model: ModelFile,
    /,
    *,
    steps: Annotated[int | None, Parameter(alias="-n")] = None,
    given: Annotated[Path | None, Parameter(allow_leading_hyphen=True)] = None,
    inputs: InputsFile = None,
    draws: int | None = None,
    known: Known = None,
    method: Method = None,
    seed: int | None = None,
    output: OutputFile = None,
    choice: Choice = DEFAULT,
    reading: Reading = PLAIN,
) -> None:
    """Simulate new data or the futures of some data, or draw the hidden paths behind those data.

    ```
    undertow sample model.json --steps 1000 --seed 1 -o simulated.csv
    undertow sample model.json --inputs prices.csv --time date --draws 10
    undertow sample model.json --given weather.csv --time date --steps 30 --draws 1000 -o futures.csv
    undertow sample model.json --given weather.csv --time date
    ```

    Parameters
    ----------
    steps
        How many rows to simulate. With --inputs alone, it is by default as many as that table has.
    given
        A table, or - for standard input, that the new --steps follow. Without --steps, its hidden paths are drawn.
    draws
        How many sequences to simulate, or futures or paths to draw for each sequence.
    seed
        Makes the draws repeatable.
    """
    from undertow.cli.new_rows import inputs_after, read_inputs

    if steps is None and (given is None) == (inputs is None):
        raise UndertowError(
            "Give --steps or --inputs to simulate, --given to draw the hidden paths of some data, or --given and "
            "--steps to simulate what follows them."
        )
    if given is None and (reading.columns or (inputs is None and reading != PLAIN)):
        raise UndertowError("These options for reading a table apply only with --given.")
    check_output(output, model, given, inputs)
    loaded, options = ut.load(model), {"draws": draws, "known": known, "method": method}
    if given is None and inputs is not None:
        emit_result(
            _along(read_inputs(inputs, reading, loaded), loaded, steps, seed, options), output, "Sample", choice
        )
        return
    data = future = None
    if given is not None:
        data = reading.keeping(known).read(given, loaded)
        future = None if steps is None else inputs_after(inputs, reading, loaded)
    drawn = call(loaded, "sample", steps=steps, given=data, inputs=future, rng=seed, **options)
    emit_result(drawn, output, "Sample", choice)


def _along(
    inputs: "ut.Sequences", model: "GraphicalModel", steps: int | None, seed: int | None, options: Mapping[str, object]
) -> "ut.Sample":
    """A simulation for each sequence of the inputs, with its id and its times."""
    import numpy as np

    generator, inputs = checks.generator(seed), inputs if model.continuous else inputs.in_steps()
    drawn: list[ut.Sample] = []
    for at in range(inputs.index.count):
        part = inputs.select([at])
        if steps not in (None, rows := len(part.index)):
            raise UndertowError(f"--inputs has {rows:,} rows in a sequence, but --steps is {steps:,}. Leave that out.")
        times = part.index.elapsed() if model.continuous else None
        drawn.append(call(model, "sample", rows, times=times, inputs=part, rng=generator, **options))
    first = drawn[0]
    values = {name: np.concatenate([each._variables[name] for each in drawn]) for name in first}
    whole = ut.Sample(values, inputs.index.repeat(first.index.count), labels=first.labels, observed=first.observed)
    whole._static, whole._unlisted = first._static, first._unlisted
    return whole
