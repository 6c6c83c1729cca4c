"""Lets one kernel call another, or Python, by address.

Numba cannot cache a kernel that takes a function as an argument. An address is only a number, so a compiled
loop can be assembled at run time from stages that are each compiled, and cached, only if they are needed.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from undertow.compiled.simd import Site, instruction


@instruction(lambda address, arguments: types.float64(types.int64, arguments))
def invoke(site: Site, address: Any, arguments: Any) -> Any:
    """Call the kernel at `jit.entry_of(kernel)` with a tuple that fits its signature. Gives its float, if any."""
    builder, calls, kinds = site.builder, site.context.call_conv, list(map(types.unliteral, site.signature.args[1]))
    function = builder.inttoptr(address, calls.get_function_type(types.float64, kinds).as_pointer())
    status, result = calls.call_function(builder, function, types.float64, kinds, arguments)
    with cgutils.if_unlikely(builder, status.is_error):
        calls.return_status_propagate(builder, status)
    return result


@instruction(lambda identity, arguments: types.void(types.int64, types.UniTuple(types.int64, len(arguments))))
def call_python(site: Site, identity: Any, arguments: Any) -> None:
    """Take the GIL and call the object whose `id` this is with a tuple of integers. Its errors pass through."""
    builder, python = site.builder, site.context.get_python_api(site.builder)
    state = python.gil_ensure()
    boxed = [python.long_from_longlong(value) for value in arguments]
    result = python.call_function_objargs(builder.inttoptr(identity, python.pyobj), boxed)
    for owned in (*boxed, result):
        python.decref(owned)
    python.gil_release(state)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
        site.context.call_conv.return_exc(builder)
