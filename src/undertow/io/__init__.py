"""Files: `models` saves and loads models, `tables` reads data, and `export` writes results."""

from undertow.io.models import load, save

__all__ = ["load", "save"]
