"""Saving and loading models, in the format that the file's suffix stands for."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from undertow.errors import UndertowError
from undertow.frozen import Frozen
from undertow.io import model_json
from undertow.io.files import FilePath, local_path, naming, replacing

# Formats by lower-case suffix. Any other suffix means Undertow's own JSON.
READERS: dict[str, Callable[[Path], Frozen]] = {".json": model_json.read}
WRITERS: dict[str, Callable[[Frozen], bytes]] = {".json": model_json.encode}


def save(model: Frozen, path: FilePath) -> None:
    """Write a model file. If saving fails or is killed, a file already at `path` stays whole."""
    if not isinstance(model, Frozen):
        raise UndertowError(
            f"Only a model can be saved, not a {type(model).__name__}. Of a fit, save .model."
        )
    encode = WRITERS.get(local_path(path).suffix.lower(), model_json.encode)
    with replacing(path) as draft:
        draft.write_bytes(encode(model))


def load(path: FilePath) -> Any:
    """The model in a file that `model.save` or a person wrote. Loading never runs code from the file."""
    file = local_path(path)
    with naming(path):
        return READERS.get(file.suffix.lower(), model_json.read)(file)
