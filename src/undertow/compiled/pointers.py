"""Parts of arrays that cost one register, for kernels that work on many small matrices.

A `Pointer` is indexed like a flat array, and `simd` loads and stores through it. It compiles several times
faster than a slice. Under `NUMBA_BOUNDSCHECK` it is a true array, which ends where its parent does.
"""

from typing import Annotated, Any

from llvmlite import ir
from numba import config, types
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array


def _pointer_to(dtype: Any) -> Any:
    return types.Array(dtype, 1, "C") if config.BOUNDSCHECK else types.CPointer(dtype)


Pointer = Annotated[Any, _pointer_to(types.float64)]
IntPointer = Annotated[Any, _pointer_to(types.int64)]


def _keep_small(_: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        builder.function.attributes.add("optsize")

    return types.void(), emit


def _after(_: Any, array: Any, at: Any) -> Any:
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


def _tile_instruction(average: bool) -> Any:
    def typer(_: Any, target: Any, source: Any, stride: Any, width: Any) -> Any:
        if not isinstance(width, types.IntegerLiteral):
            return None
        size = width.literal_value
        vector = ir.VectorType(ir.DoubleType(), size)

        def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
            def row(kind: Any, value: Any, number: int) -> Any:
                data = context.make_array(kind)(context, builder, value).data if config.BOUNDSCHECK else value
                address = builder.gep(data, [builder.mul(values[2], values[2].type(number))])
                return builder.bitcast(address, vector.as_pointer())

            rows = [builder.load(row(source, values[1], i), align=8) for i in range(size)]
            for i, column in enumerate(_transposed(builder, rows)):
                result = builder.fmul(builder.fadd(column, rows[i]), vector(0.5)) if average else column
                builder.store(result, row(target, values[0], i), align=8)

        return types.void(target, source, types.int64, width), emit

    return intrinsic(prefer_literal=True)(typer)


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    size, span = len(rows), 1
    while span < size:  # swap the off-diagonal blocks of each size in turn
        upper = [size + j - span if j & span else j for j in range(size)]
        lower = [size + j if j & span else j + span for j in range(size)]
        masks = [ir.VectorType(ir.IntType(32), size)(places) for places in (upper, lower)]
        rows = [builder.shuffle_vector(rows[i & ~span], rows[i | span], masks[i & span > 0]) for i in range(size)]
        span *= 2
    return rows


after = intrinsic(_after)  # (array or pointer, at): the rest of it, from flat position `at` on
# Stops LLVM unrolling this function's loops: on a few turns that costs time, to run and above all to compile.
keep_small = intrinsic(_keep_small)
# These take (target, source, stride, width): a square of `width` rows that lie `stride` apart.
transpose_tile = _tile_instruction(average=False)
symmetrise_tile = _tile_instruction(average=True)
