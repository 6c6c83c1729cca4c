import importlib
import os
import re
import types
from pathlib import Path

import pytest

# Tests run side by side on small matrices, where BLAS's own threads only spin against each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

SHARED = Path(__file__).parents[2] / "shared"
SOURCE = Path(__file__).parents[1] / "src" / "undertow"


@pytest.fixture(scope="session")
def shared():
    """The folder of third-party data that may not be redistributed with the project."""
    if not SHARED.is_dir():
        pytest.skip("the third-party data folder ../shared is absent")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def _poison_fresh_arrays():
    """Reading an array that nothing has filled then fails every time, not only when the heap happens to hold NaN."""
    import numpy

    def empty(*arguments, **options):
        array = numpy.empty(*arguments, **options)
        if array.dtype == numpy.float64 and array.size < 2**17:
            array.fill(numpy.nan)
        return array

    poisoned = types.ModuleType("numpy")
    poisoned.__dict__.update(vars(numpy), empty=empty)
    for file in SOURCE.rglob("*.py"):
        text = file.read_text(encoding="utf-8")
        if "np.empty(" in text and not re.search("@kernel|@inline|@subroutine", text):  # Numba needs the real one
            importlib.import_module(".".join(file.relative_to(SOURCE.parent).with_suffix("").parts)).np = poisoned
