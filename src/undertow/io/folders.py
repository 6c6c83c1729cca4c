"""A folder of Parquet files, as partitions that any process with access to it can read."""

import glob
import re
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from undertow.errors import UndertowError
from undertow.files import FilePath, local_path, naming
from undertow.io.database import literal, scratch_database
from undertow.io.sources import plain_columns
from undertow.io.tables import Table, fetch

_BYTES, _FEWEST = 2**25, 8  # small files are read together, in partitions of about this size


def readers(folder: FilePath, by: Any) -> list[Callable[[], Table | None]]:
    """One for each partition. Files come in natural order, in which part.2 precedes part.10."""
    root = local_path(folder).resolve()
    files = [
        file
        for file in root.rglob("*")
        if file.suffix.lower() in (".parquet", ".parq", ".pq") and file.is_file()
        if not any(part[0] in "._" and "=" not in part for part in file.relative_to(root).parts)
    ]
    if not files:
        raise UndertowError(f"{folder} is not a folder that holds .parquet files.")
    files.sort(key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))
    sizes = np.array([file.stat().st_size for file in files])
    groups = (sizes.cumsum() - sizes) // max(1, min(_BYTES, sizes.sum() // _FEWEST))
    cuts = [0, *(np.flatnonzero(np.diff(groups)) + 1), len(files)]
    return [partial(_read, root, files[low:high], by) for low, high in pairwise(cuts)]


def _read(root: Path, files: list[Path], by: Any) -> Table | None:
    with naming(files[0] if len(files) == 1 else root), scratch_database(root, Path(glob.escape(str(root)))) as (db, _):
        paths = ", ".join(literal(glob.escape(str(file))) for file in files)
        scan = f"read_parquet([{paths}], union_by_name=true, hive_types_autocast=false)"  # id=007 is not id=7
        cells = db.sql(f"FROM {scan}")
        if by == "filename" and by not in cells.columns:
            cells = db.sql(f"SELECT *, filename[{len(str(root)) + 2}:] AS filename FROM {scan}")
        plain_columns(cells).create_view("cells")
        # pandas stores an unnamed index under a name such as __index_level_0__.
        table = fetch(db, {name: f"c{i}" for i, name in enumerate(cells.columns) if not name.startswith("__")})
    return table if any(map(len, table.values())) else None
