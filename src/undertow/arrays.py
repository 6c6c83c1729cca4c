"""Names for array types. On a kernel's parameter, the annotation is also its compiled signature.

`In` arrays are only read and `Out` arrays are written; the digit is the number of axes. All are C-ordered.
"""

import sys
from typing import TYPE_CHECKING, Annotated, NamedTuple, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import DTypeLike, NDArray

if TYPE_CHECKING:
    from scipy.sparse import sparray, spmatrix

Sparse: TypeAlias = "sparray | spmatrix"
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Rows = int | slice | list[int] | Ints | Bools  # an index along the first axis


class Layout(NamedTuple):
    dtype: DTypeLike
    ndim: int
    readonly: bool


In1 = Annotated[Floats, Layout("float64", 1, True)]
In2 = Annotated[Floats, Layout("float64", 2, True)]
In3 = Annotated[Floats, Layout("float64", 3, True)]
Out1 = Annotated[Floats, Layout("float64", 1, False)]
Out2 = Annotated[Floats, Layout("float64", 2, False)]
Out3 = Annotated[Floats, Layout("float64", 3, False)]
IntsIn1 = Annotated[Ints, Layout("int64", 1, True)]
IntsIn2 = Annotated[Ints, Layout("int64", 2, True)]
IntsOut1 = Annotated[Ints, Layout("int64", 1, False)]
IntsOut2 = Annotated[Ints, Layout("int64", 2, False)]


def is_sparse(value: object) -> TypeGuard[Sparse]:
    """Whether it is one of SciPy's sparse matrices, which it cannot be if they have not been imported."""
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(value))
