"""What is asked of pyAgrum. To parse a file, this runs as a script, where native code can do the caller no harm."""

import json
import os
import sys
from contextlib import suppress
from typing import Any

MAX_ENTRIES = 20_000_000
REFUSED = 3  # the exit status that comes with a reason


def tables_of(network: Any) -> list[tuple[str, Any, Any, Any]]:
    """The name, labels, parents and table of each node of a `BayesNet`, whose axes pyAgrum names in reverse."""
    nodes = [(network.variable(node), network.cpt(node)) for node in sorted(network.nodes())]
    return [(node.name(), node.labels(), table.names[:0:-1], table.toarray()) for node, table in nodes]


def _main(method: str, path: str) -> int:
    import pyagrum

    with suppress(ImportError, OSError, ValueError):  # a few lines can declare a vast table
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (400 * 10**6 + 40 * os.path.getsize(path),) * 2)
    network = pyagrum.BayesNet()
    try:
        fault = getattr(network, method)(path)  # its warnings are about too many or too few numbers
        if sum(network.cpt(node).domainSize() for node in network.nodes()) > MAX_ENTRIES:
            fault = f"its tables have more than {MAX_ENTRIES:,} entries, which is the limit"
    except Exception as error:
        fault = str(error).replace("std::bad_alloc", "") or "its tables need far more memory than the file"
    print(json.dumps(fault or tables_of(network), default=lambda table: table.ravel().tolist()))
    return REFUSED if fault else 0


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
