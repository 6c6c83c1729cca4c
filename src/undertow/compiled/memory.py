"""Arrays by address, and parts of arrays that cost one register. Whoever hands one out must keep its owner alive.

A `Pointer` is indexed like a flat array, and `simd` loads and stores through it. It compiles several times
faster than a slice. Under `NUMBA_BOUNDSCHECK` it is a true array, which ends where its parent does.
"""

import ctypes
from typing import Annotated, Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from undertow.arrays import Floats
from undertow.compiled.simd import instruction

_POINTER_AT, _HEADER = ctypes.c_size_t.from_address, object.__basicsize__


def address_of(array: Any) -> int:
    """Where a C-ordered array's data start. NumPy's C interface puts that first, and its Python one is slow."""
    assert isinstance(array, np.ndarray) and array.flags.c_contiguous
    return _POINTER_AT(id(array) + _HEADER).value


def aligned(count: int) -> Floats:
    """Unset floats that start on a cache line, so that no vector straddles two."""
    room = np.empty(count + 8)
    return room[-address_of(room) % 64 // 8 :]


def _pointer_to(dtype: Any) -> Any:
    return types.Array(dtype, 1, "C") if config.BOUNDSCHECK else types.CPointer(dtype)


Pointer = Annotated[Any, _pointer_to(types.float64)]
IntPointer = Annotated[Any, _pointer_to(types.int64)]


@instruction
def after(_: Any, array: Any, at: Any) -> Any:
    """The rest of an array or pointer, from flat position `at` on."""
    result = _pointer_to(array.dtype)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        if isinstance(array, types.CPointer):
            return builder.gep(values[0], [values[1]])
        whole = context.make_array(array)(context, builder, values[0])
        data = builder.gep(whole.data, [values[1]])
        if not config.BOUNDSCHECK:
            return data
        part, length = context.make_array(result)(context, builder), builder.sub(whole.nitems, values[1])
        populate_array(part, data, [length], [whole.itemsize], whole.itemsize, None)
        return part._getvalue()

    return result(array, types.int64), emit


def _viewer(dtype: Any) -> Any:
    def view(_: Any, address: Any, shape: Any) -> Any:
        kind = types.Array(dtype, len(shape), "C")

        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            array = context.make_array(kind)(context, builder)
            sizes, strides = cgutils.unpack_tuple(builder, values[1]), [context.get_constant(types.intp, 8)]
            for size in sizes[:0:-1]:
                strides.insert(0, builder.mul(strides[0], size))
            data = builder.inttoptr(values[0], array.data.type)
            populate_array(array, data=data, shape=sizes, strides=strides, itemsize=strides[-1], meminfo=None)
            return array._getvalue()

        return kind(types.int64, types.UniTuple(types.int64, len(shape))), emit

    return instruction(view)


floats_at = _viewer(types.float64)  # (address, shape), in a kernel
ints_at = _viewer(types.int64)


@instruction
def location(_: Any, array: Any) -> Any:
    """`address_of`, in a kernel."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, cgutils.intp_t)

    return types.int64(array), emit


@instruction
def move(_: Any, to: Any, source: Any, count: Any) -> Any:
    """Copy `count` floats or integers between addresses that do not overlap."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in values[:2])
        cgutils.raw_memcpy(builder, *pointers, values[2], 8)

    return types.void(types.int64, types.int64, types.int64), emit


@instruction
def clear(_: Any, address: Any, count: Any) -> Any:
    """Zero `count` floats or integers."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        size = builder.mul(values[1], values[1].type(8))
        cgutils.memset(builder, builder.inttoptr(values[0], cgutils.voidptr_t), size, 0)

    return types.void(types.int64, types.int64), emit


@instruction
def prefetch(_: Any, address: Any) -> Any:
    """Ask for a cache line that will soon be read."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        whole, pointer = cgutils.int32_t, builder.inttoptr(values[0], cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, whole, whole, whole])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, whole(0), whole(2), whole(1)])  # to read, into the second cache, data

    return types.void(types.int64), emit
