"""Undertow finds the hidden state behind time series.

The public names are listed in `__init__.pyi`. Each is imported on first use, so a script pays only for the
family that it calls.
"""

import lazy_loader

__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("sklearn")  # an extra, which `import *` and a search of the public names must not load


def __dir__() -> list[str]:
    return list(__all__)
