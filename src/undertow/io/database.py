"""DuckDB, kept to one scratch folder so that a table cannot reach other files or the network."""

import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from undertow import checks
from undertow.compiled.threads import thread_count
from undertow.errors import UndertowError

Database = duckdb.DuckDBPyConnection


@contextmanager
def scratch_database(*others: Path, spill: bool = False) -> Iterator[tuple[Database, Path]]:
    """A private database, and the name of a file that it may use, in a folder of its own.

    It may also read the folders `others`. With `spill`, it moves to disk whatever would fill the memory.
    """
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with tempfile.TemporaryDirectory(prefix="undertow-") as folder, duckdb.connect(config=dict(offline)) as db:
        file = Path(folder, "table")
        if spill:
            db.execute(f"SET memory_limit = '{max(checks.memory_limit() // 4, thread_count() * 2**26)}B'")
        db.execute(
            f"SET TimeZone = 'UTC'; SET enable_progress_bar = false; SET temp_directory = {literal(folder)};"
            f"SET allowed_directories = [{', '.join(map(literal, (folder, *others)))}];"
            "SET enable_external_access = false"
        )
        try:
            yield db, file
        except (duckdb.Error, RuntimeError) as error:
            if isinstance(error.__cause__, KeyboardInterrupt) or "interrupted" in str(error).lower()[:40]:
                raise KeyboardInterrupt from None
            reason = re.sub(r"^[\w ]+Error: ", "", str(error).split("\n")[0]).replace(str(file), "it")
            raise UndertowError(reason) from error


def literal(text: object) -> str:
    """`text` as an SQL string."""
    return "'" + str(text).replace("'", "''") + "'"


def one_of(expression: str, words: Iterable[str]) -> str:
    """SQL for `expression IN words`. DuckDB plans IN as a join, which takes minutes over many columns."""
    return f"list_contains([{', '.join(map(literal, words))}], {expression})"


def first(db: Database, expression: str, condition: str) -> str | None:
    """`expression` in the first row of the table `cells` that meets `condition`."""
    row = db.execute(f"SELECT {expression} FROM cells WHERE {condition} LIMIT 1").fetchone()
    return None if row is None else str(row[0])
