"""Arrays by address, and parts of arrays that cost one register. Whoever hands one out must keep its owner alive.

A `Pointer` is indexed like a flat array, and `simd` loads and stores through it. It compiles several times
faster than a slice. Under `NUMBA_BOUNDSCHECK` it is a true array, which ends where its parent does.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.np.arrayobj import populate_array
from numpy.typing import NDArray

from undertow.arrays import Floats
from undertow.compiled.simd import Site, flat_position, instruction, position_type

_POINTER_AT, _HEADER = ctypes.c_size_t.from_address, object.__basicsize__


def address_of(array: NDArray[Any]) -> int:
    """Where a C-ordered array's data start. NumPy's C interface puts that first; `array.ctypes` slows small calls."""
    assert isinstance(array, np.ndarray) and array.flags.c_contiguous
    return _POINTER_AT(id(array) + _HEADER).value


def aligned(count: int) -> Floats:
    """Unset floats that start on a cache line, so that no vector straddles two."""
    room = np.empty(count + 8)
    return room[-address_of(room) % 64 // 8 :]


def pointer_to(dtype: Any) -> Any:
    return types.Array(dtype, 1, "C") if config.BOUNDSCHECK else types.CPointer(dtype)


Pointer = Annotated[Any, pointer_to(types.float64)]
IntPointer = Annotated[Any, pointer_to(types.int64)]


def rest_of(site: Site, array: Any, at: Any) -> Any:
    """Writes the LLVM of `after`, for an instruction whose first argument is the array."""
    if isinstance(array, ir.Value):
        return site.builder.gep(array, [at])
    skipped = flat_position(site.builder, array, at)
    data = site.builder.gep(array.data, [skipped])
    if not config.BOUNDSCHECK:
        return data
    return _view(site, pointer_to(site.signature.args[0].dtype), data, [site.builder.sub(array.nitems, skipped)])


# In a kernel, `after(array, at)` is the rest of an array or pointer, from position `at` on.
after = instruction(lambda array, at: pointer_to(array.dtype)(array, position_type(at)))(rest_of)


def _view(site: Site, kind: Any, data: Any, sizes: list[Any]) -> Any:
    """A C-ordered array of type `kind` at the pointer `data`."""
    array, strides = site.context.make_array(kind)(site.context, site.builder), [cgutils.intp_t(8)]
    for size in sizes[:0:-1]:
        strides.insert(0, site.builder.mul(strides[0], size))
    populate_array(array, data=data, shape=sizes, strides=strides, itemsize=strides[-1], meminfo=None)
    return array._getvalue()


def _array_at(site: Site, address: Any, at: Any, shape: list[Any]) -> Any:
    kind = site.signature.return_type
    start = site.builder.inttoptr(address, site.context.get_data_type(kind.dtype).as_pointer())
    return _view(site, kind, site.builder.gep(start, [at]), shape)


def _array_signature(dtype: Any, address: Any, at: Any, shape: Any) -> Any:
    return types.Array(dtype, len(shape), "C")(types.int64, types.int64, position_type(shape))


# In a kernel, these take (address, at, shape) and give the array that starts `at` entries after the address.
floats_at = instruction(partial(_array_signature, types.float64))(_array_at)
ints_at = instruction(partial(_array_signature, types.int64))(_array_at)


def accessor(element: type, address: str, at: str | int, *shape: str | int) -> Callable[..., Any]:
    """A function for kernels, from a record to an array of `float` or `int` that the record describes.

    It is `floats_at` or `ints_at`, with each argument either a constant or the name of one of the record's fields.
    """
    result = types.Array(types.float64 if element is float else types.int64, len(shape), "C")

    @instruction(lambda record: result(record))
    def view(site: Site, record: Any) -> Any:
        context, builder, (kind,) = site.context, site.builder, site.signature.args

        def read(field: str | int) -> Any:
            if isinstance(field, int):
                return cgutils.intp_t(field)
            return context.get_getattr(kind, field)(context, builder, kind, record, field)

        return _array_at(site, read(address), read(at), [read(size) for size in shape])

    return view


@instruction(lambda array: types.int64(array))
def location(site: Site, array: Any) -> Any:
    """`address_of`, in a kernel."""
    return site.builder.ptrtoint(array.data, cgutils.intp_t)


@instruction(lambda target, source: types.void(target, source))
def assign(site: Site, target: Any, source: Any) -> None:
    """Fill `target` from the start of `source`, which must not overlap it. This compiles far faster than a slice."""
    cgutils.raw_memcpy(site.builder, target.data, source.data, target.nitems, 8)


@instruction(lambda array: types.void(array))
def clear(site: Site, array: Any) -> None:
    """Fill an array with zeros."""
    cgutils.memset(site.builder, array.data, site.builder.mul(array.nitems, array.itemsize), 0)


@instruction(lambda array: types.void(array))
def prefetch(site: Site, array: Any) -> None:
    """Ask for all of an array, in order, because it will soon be read in an order that the processor cannot guess."""
    builder, whole = site.builder, cgutils.int32_t
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, whole, whole, whole])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    with cgutils.for_range_slice(builder, cgutils.intp_t(0), array.nitems, cgutils.intp_t(8)) as (at, _):
        line = builder.bitcast(builder.gep(array.data, [at]), cgutils.voidptr_t)
        builder.call(function, [line, whole(0), whole(2), whole(1)])  # to read, into the second cache, data
