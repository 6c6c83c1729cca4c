"""Files: `models` saves and loads models, `tables` reads data, and `export` writes results.

A table goes from `sources` (bytes to cells, by way of `layout`) through `meanings` (a type for each column,
by way of `spellings`) to `tables` (arrays).
"""

from undertow.io.models import load, save

__all__ = ["load", "save"]
