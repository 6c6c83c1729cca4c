"""Names for the parts of a flat array, so that kernels need no offsets.

A function marked `shared` states the size of each part once, in a NamedTuple. Python and kernels both take its
`length`, and a kernel can `split` a pointer by it. A `viewer` reads and writes a few numbers as named fields.
"""

from collections.abc import Callable
from functools import reduce
from itertools import accumulate
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import extending, types
from numba.core import cgutils

from undertow.compiled.jit import Function
from undertow.compiled.memory import Pointer, pointer_to, rest_of
from undertow.compiled.simd import Site, instruction

Fields = TypeVar("Fields")


def shared(function: Function) -> Function:
    """A small function that both Python and kernels may call."""
    return cast(Function, extending.register_jitable(forceinline=True)(function))


def length(sizes: tuple[int, ...]) -> int:
    """The sum of some sizes, in Python or in a kernel."""
    return sum(sizes)


extending.type_callable(length)(lambda _: lambda sizes: types.int64)
extending.lower_builtin(length, types.BaseTuple)(
    lambda _, builder, __, values: reduce(builder.add, cgutils.unpack_tuple(builder, values[0]))
)


def _split_signature(array: Any, sizes: Any) -> Any:
    return types.NamedTuple([pointer_to(array.dtype)] * len(sizes), sizes.instance_class)(array, sizes)


@instruction(_split_signature)
def split(site: Site, array: Any, sizes: Any) -> Any:
    """A NamedTuple of the same class as `sizes`, with a pointer to each part in place of its size."""
    starts = accumulate(sizes[:-1], site.builder.add, initial=cgutils.intp_t(0))
    parts = [rest_of(site, array, start) for start in starts]
    return site.context.make_tuple(site.builder, site.signature.return_type, parts)


def viewer(fields: type[Fields]) -> Callable[[Pointer], Fields]:
    """A function for kernels that views the memory at a pointer as the annotated fields of a class."""
    formats = {float: "f8", int: "i8", bool: "?"}
    record = numba.from_dtype(np.dtype([(k, formats[v]) for k, v in fields.__annotations__.items()], align=True))

    @instruction(lambda pointer: record(pointer))
    def view(site: Site, pointer: Any) -> Any:
        data = pointer.data if isinstance(site.signature.args[0], types.Array) else pointer
        return site.builder.bitcast(data, site.context.get_value_type(record))

    return view
