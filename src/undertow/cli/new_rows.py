"""`--inputs`: the table that gives a model its inputs on the rows that a forecast or a simulation adds."""

import io
import sys
from dataclasses import replace
from pathlib import Path

from undertow.cli.inputs import Reading, words_of
from undertow.core.columns import INPUT
from undertow.core.model import GraphicalModel, Model
from undertow.data import Sequences, as_sequences
from undertow.data.covariates import labels_in
from undertow.data.tables import find
from undertow.errors import UndertowError
from undertow.files import naming, read_bytes
from undertow.tables.options import Options
from undertow.tables.read import read_with
from undertow.tables.sources import MAX_BYTES


def read_inputs(path: Path, reading: Reading, model: GraphicalModel, alone: bool = True) -> Sequences:
    """The table, read with the options of the data. Unless it is the only table, it need not have ids or times."""
    if not isinstance(model, Model) or all(role.name != INPUT for role in model._roles(None)):
        raise UndertowError("The model has no inputs. Leave out --inputs.")
    role = next(role for role in model._roles(None) if role.name == INPUT)
    columns = [name for name in role.columns or () if alone or name not in role.opening] or None
    options = replace(Options(**reading.options(model)), columns=columns, weight=None, borrowed=not alone)
    with naming(path):
        content = read_bytes(sys.stdin.buffer if str(path) == "-" else path, MAX_BYTES)  # a pipe gives it only once
    file = io.BytesIO(content)
    file.name = str(path)
    if not alone or role.described:
        plain = replace(options, by=None, time=None, step=None, columns=None, empty_rows="skip")
        names = as_sequences(read_with(file, plain)).names or ()
        file.seek(0)
        if described := [name for name in role.described if find(name, names)]:  # so that their values are refused
            options = replace(options, columns=[*(columns or ()), *described])
    if not alone:
        if not any(find(name, names) for name in options.by):
            options = replace(options, by=None)
        if options.time is None or not find(options.time, names):
            options = replace(options, time=None, step=None)
    given = as_sequences(read_with(file, options))
    given = reading.filled(given) if alone else given
    with naming(path):
        for name in columns or ():  # here a bad cell is reported with the name of its file
            labels = labels_in((word for word in words_of(model) if " vs " in word), name)
            given.codes(name, labels) if labels else given.numbers([name])
    return given


def inputs_after(path: Path | None, reading: Reading, model: GraphicalModel) -> Sequences | None:
    """Those of the rows after some data, if a table is given."""
    return None if path is None else read_inputs(path, reading, model, alone=False)
