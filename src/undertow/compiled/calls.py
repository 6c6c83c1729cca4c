"""Lets one kernel call another, or Python, by address.

Numba cannot cache a kernel that takes a function as an argument. An address is only a number, so a compiled
loop can be assembled at run time from stages that are each compiled, and cached, only if they are needed.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from undertow.compiled.simd import instruction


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
