"""Undertow finds the hidden state behind time series.

The public names are listed in `__init__.pyi`. Each is imported on first use, so a script pays only for the
family that it calls.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
