"""BIF and Hugin NET. pyAgrum parses them. They are written here, as its NET files leave labels unquoted."""

import json
import os
import re
import subprocess
import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from undertow import checks
from undertow.arrays import Floats
from undertow.errors import TooLarge, UndertowError
from undertow.files import decode
from undertow.io.networks import agrum
from undertow.io.networks.tables import Table, each_once, labels_from, model_from, spelled, tables_of

_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_FRACTION = r"(?<![\w.%-])-?(?:(?:\d++\.\d*+|\.\d++)(?:[eE][+-]?\d++)?|\d++[eE][+-]?\d++)(?![\w.%-])"
_BIF_WORD = r"(?a)(?!(?:network|variable|probability|property|type|discrete|default|table)\Z)[A-Za-z_][\w.-]*"
_NET_NAME = r"(?a)(?!(?:net|node|potential|data|states|discrete|experience|class)\Z)[A-Za-z_]\w*"


def read_bif(content: bytes, fold: bool) -> Any:
    return model_from(_parse(decode(content), "loadBIF", r"//[^\n]*|/\*.*?(?:\*/|\Z)", "probability"), fold)


def read_net(content: bytes, fold: bool) -> Any:
    return model_from(_parse(decode(content), "loadNET", r"%[^\n]*|\bdiscrete(?=\s++node\b)", "potential"), fold)


def _parse(text: str, method: str, skipped: str, table: str) -> list[Table]:
    """pyAgrum keeps only single precision and ASCII, so it gets a numbered stand-in for each fraction and string."""
    checks.extra("pyagrum", "networks")
    strings: dict[str, int] = {}
    fractions: dict[str, int] = {}

    def stand_in(match: re.Match[str]) -> str:
        if match[2]:
            return f"{fractions.setdefault(match[2], len(fractions))}.5"
        word = f'"#{strings.setdefault(match[1][1:-1], len(strings))}"' if match[1] else " "
        return word + "\n" * match[0].count("\n")

    text = re.sub(f"({_STRING})|({_FRACTION})|{skipped}", stand_in, text, flags=re.DOTALL | re.ASCII)
    heads = re.findall(rf"\b{table}\s*+\(\s*+([^\s|()]++)([^()]*+)", text)
    each_once((name for name, _ in heads), "table")  # pyAgrum would blend them
    listed = {name: re.findall(r"[^\s|,]+", parents) for name, parents in heads}
    words, numbers = ({f"#{at}": word for word, at in strings.items()}, np.array([*map(float, fractions), np.nan]))
    found, tables = _ask_pyagrum(method, text), []
    sizes = {name: len(labels) for name, labels, _, _ in found}
    for name, labels, axes, entries in found:
        if sorted(parents := listed.get(name, [])) != sorted(axes):
            raise UndertowError(f"The parents of {name!r} are not a plain list of names: {parents}. Correct it.")
        probs = np.reshape(entries, [sizes[each] for each in (*axes, name)])
        stands = probs - np.floor(probs) == 0.5
        probs[stands] = numbers.take(probs[stands].astype(int), mode="clip")
        states = labels_from([words.get(label, label) for label in labels])
        tables.append(Table(name, states, parents, probs.transpose(*map(axes.index, parents), -1)))
    return tables


def _ask_pyagrum(method: str, text: str) -> Any:
    seconds = 20 + len(text) // 10**6
    with TemporaryDirectory() as folder:
        (path := Path(folder, "network")).write_text(text, "ascii", "replace")
        try:
            done = subprocess.run(
                [sys.executable, "-P", agrum.__file__, method, path],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=seconds,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
            )
        except subprocess.TimeoutExpired:
            raise TooLarge(f"pyAgrum did not finish reading it in {seconds} seconds, which is the limit.") from None
    if done.returncode == 0:
        return json.loads(done.stdout)
    if done.returncode != agrum.REFUSED:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200] or "a crash"
        raise UndertowError(f"pyAgrum failed on it ({last}). Check that the file is whole and in this format.")
    fault = json.loads(done.stdout)
    place = re.search(r"network:(\d+): *\d+ : \w+ : (?:Warning : )?(.*)", fault)
    reason = f"line {place[1]}: {place[2]}" if place else fault.partition("\n")[0]
    raise UndertowError(f"It cannot be read as {method.removeprefix('load')}: {reason:.200}.")


def encode_bif(model: Any) -> bytes:
    tables = tables_of(model, "BIF", _BIF_WORD, rf"{_BIF_WORD}|\d+(?:_\w*)?")
    labels, lines = {table.name: table.labels for table in tables}, ["network unnamed {", "}"]
    for name, states in labels.items():
        lines += [f"variable {name} {{", f"  type discrete [ {len(states)} ] {{ {', '.join(states)} }};", "}"]
    for name, states, parents, probs in tables:
        lines.append(f"probability ( {name}{' | ' * bool(parents)}{', '.join(parents)} ) {{")
        for given, row in zip(product(*map(labels.__getitem__, parents)), probs.reshape(-1, len(states)), strict=True):
            lines.append(f"  {'(' + ', '.join(given) + ')' if given else 'table'} {spelled(row, ', ')};")
        lines.append("}")
    return "\n".join([*lines, ""]).encode()


def encode_net(model: Any) -> bytes:
    tables, lines = tables_of(model, "NET", _NET_NAME, r'[^"\\\x00-\x1f\ud800-\udfff]+'), ["net", "{", "}"]
    for table in tables:
        states = " ".join(f'"{label}"' for label in table.labels)
        lines += [f"node {table.name}", "{", f"  states = ({states});", "}"]
    for name, _, parents, probs in tables:
        given = " | " * bool(parents) + " ".join(parents)
        lines += [f"potential ({name}{given})", "{", f"  data = {_nested(probs)};", "}"]
    return "\n".join([*lines, ""]).encode()


def _nested(probs: Floats) -> str:
    return "(" + (spelled(probs) if probs.ndim == 1 else "\n    ".join(map(_nested, probs))) + ")"
