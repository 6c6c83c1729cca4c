"""Lets one kernel call another, or Python, or read an array, by address.

Numba cannot cache a kernel that takes a function as an argument. An address is only a number, so a compiled
loop can be assembled at run time from stages that are each compiled, and cached, only if they are needed.
Whoever hands out an address must keep its owner alive.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from undertow.compiled.simd import instruction


def address_of(array: Any) -> int:
    """Where a C-ordered array's data start."""
    assert array.flags.c_contiguous
    return int(array.__array_interface__["data"][0])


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


@instruction
def invoke(_: Any, address: Any, arguments: Any) -> Any:
    """Call the kernel at `jit.entry_of(kernel)` with a tuple that fits its signature. Gives its float, if any."""
    kinds = [types.unliteral(kind) for kind in arguments]

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        calls = context.call_conv
        function = builder.inttoptr(values[0], calls.get_function_type(types.float64, kinds).as_pointer())
        given = cgutils.unpack_tuple(builder, values[1])
        status, result = calls.call_function(builder, function, types.float64, kinds, given)
        with cgutils.if_unlikely(builder, status.is_error):
            calls.return_status_propagate(builder, status)
        return result

    return types.float64(types.int64, arguments), emit


@instruction
def call_python(_: Any, identity: Any, arguments: Any) -> Any:
    """Take the GIL and call the object whose `id` this is with a tuple of integers. Its errors pass through."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        python = context.get_python_api(builder)
        state = python.gil_ensure()
        boxed = [python.long_from_longlong(value) for value in cgutils.unpack_tuple(builder, values[1])]
        result = python.call_function_objargs(builder.inttoptr(values[0], python.pyobj), boxed)
        for owned in (*boxed, result):
            python.decref(owned)
        python.gil_release(state)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
            context.call_conv.return_exc(builder)

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), emit
