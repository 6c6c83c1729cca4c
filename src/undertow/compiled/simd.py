"""Explicit vectors of float64 for kernels.

Numba vectorises simple loops by itself, but it cannot hold accumulators in registers or vectorise `exp`.
A `Vector` is an LLVM vector of any constant width, which LLVM maps to whatever the processor has. Vectors
take `+ - * /` and `<`, `>`, `==`, with each other or with a float. These functions exist only inside kernels.

Arrays are C-ordered. A position `at` is either a flat one, or a tuple with an index for each axis. Unlike
`array[at]`, these functions do not pay to test for a negative index.
"""

import math
import operator
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, errors
from numba.extending import intrinsic, models, overload, register_model

Vector = Any
_DOUBLE, _INT32, _INT64 = ir.DoubleType(), ir.IntType(32), ir.IntType(64)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, width: int, mask: bool = False) -> None:
        self.width, self.mask = width, mask
        super().__init__(f"{'Mask' if mask else 'Vector'}{width}")


def _model(manager: Any, kind: Any) -> Any:
    return models.PrimitiveModel(manager, kind, ir.VectorType(ir.IntType(1) if kind.mask else _DOUBLE, kind.width))


register_model(_VectorType)(_model)


class Site(NamedTuple):
    """The place in a kernel at which an instruction writes its LLVM."""

    context: Any
    builder: Any
    signature: Any

    def opened(self, kind: Any, value: Any) -> Any:
        """An array as a structure with `data` and `shape`, a tuple as a list, and a compile-time integer as an int."""
        if isinstance(kind, types.Array):
            return self.context.make_array(kind)(self.context, self.builder, value)
        if isinstance(kind, types.BaseTuple):
            return cgutils.unpack_tuple(self.builder, value)
        return kind.literal_value if isinstance(kind, types.IntegerLiteral) else value


def instruction(typer: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes a function for kernels from one that takes a `Site` and the `opened` arguments, and writes LLVM.

    `typer` takes the types of the arguments, and gives the signature.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            site = Site(context, builder, signature)
            return emit(site, *map(site.opened, signature.args, values))

        return intrinsic(prefer_literal=True)(wraps(emit)(lambda _, *kinds: (typer(*kinds), generate)))

    return decorate


def _constant(width: Any) -> Any:
    if not isinstance(width, types.IntegerLiteral):
        raise errors.RequireLiteralValue("A vector's width must be known at compile time.")
    return width


def _vector(width: Any, mask: bool = False) -> _VectorType:
    return _VectorType(_constant(width).literal_value, mask)


def _spread(builder: Any, value: Any, width: int) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    empty = ir.VectorType(value.type, width)(ir.Undefined)
    first = builder.insert_element(empty, value, _INT32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(_INT32, width)(None))


def _call(builder: Any, name: str, *arguments: Any) -> Any:
    kind = arguments[0].type
    signature = ir.FunctionType(kind, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{kind.count}f64")
    return builder.call(function, arguments)


def position_type(at: Any) -> Any:
    """The type that a position is cast to."""
    return types.UniTuple(types.int64, len(at)) if isinstance(at, types.BaseTuple) else types.int64


def flat_position(builder: Any, array: Any, at: Any) -> Any:
    """How many entries of an array come before position `at`."""
    if isinstance(at, list):
        at, *indexes = at
        for index, size in zip(indexes, cgutils.unpack_tuple(builder, array.shape)[1:], strict=True):
            at = builder.add(builder.mul(at, size), index)
    return at


def _address(site: Site, array: Any, at: Any, width: int = 1) -> Any:
    """Of the `width` entries of an array or a pointer from position `at` on."""
    if isinstance(array, ir.Value):
        return site.builder.gep(array, [at])
    at = flat_position(site.builder, array, at)
    if config.BOUNDSCHECK:
        for index in (at, site.builder.add(at, at.type(width - 1))):
            cgutils.do_boundscheck(site.context, site.builder, index, array.nitems)
    return site.builder.gep(array.data, [at])


def _vector_address(site: Site, array: Any, at: Any, width: int) -> Any:
    return site.builder.bitcast(_address(site, array, at, width), ir.VectorType(_DOUBLE, width).as_pointer())


@instruction(lambda array, at, width: _vector(width)(array, position_type(at), width))
def load(site: Site, array: Any, at: Any, width: int) -> Any:
    """`width` values of an array, from position `at` on."""
    return site.builder.load(_vector_address(site, array, at, width), align=8)


@instruction(lambda array, at, vector: types.void(array, position_type(at), vector))
def store(site: Site, array: Any, at: Any, vector: Any) -> None:
    """Write a vector from position `at` on."""
    site.builder.store(vector, _vector_address(site, array, at, vector.type.count), align=8)


@instruction(lambda array, at: array.dtype(array, position_type(at)))
def item(site: Site, array: Any, at: Any) -> Any:
    """The entry at position `at`."""
    return site.builder.load(_address(site, array, at))


@instruction(lambda array, at, value: types.void(array, position_type(at), array.dtype))
def put(site: Site, array: Any, at: Any, value: Any) -> None:
    """Write one entry at position `at`."""
    site.builder.store(value, _address(site, array, at))


@instruction(lambda array, start, offsets, at, width: _vector(width)(array, types.int64, offsets, types.int64, width))
def gather(site: Site, array: Any, start: Any, offsets: Any, at: Any, width: int) -> Any:
    """The entries at flat positions `start + offsets[at : at + width]`."""
    builder, vector = site.builder, ir.VectorType(_DOUBLE, width)(ir.Undefined)
    for place in range(width):  # separate loads beat the gather instruction on most processors
        offset = builder.load(_address(site, offsets, builder.add(at, _INT64(place))))
        entry = builder.load(_address(site, array, builder.add(start, offset)))
        vector = builder.insert_element(vector, entry, _INT32(place))
    return vector


@instruction(lambda value, width: _vector(width)(types.float64, width))
def splat(site: Site, value: Any, width: int) -> Any:
    """`width` copies of a float."""
    return _spread(site.builder, value, width)


@instruction(lambda vector, width: _vector(width)(vector, width))
def repeated(site: Site, vector: Any, width: int) -> Any:
    """Copies of a vector, end to end, that fill `width` places."""
    places = ir.VectorType(_INT32, width)([place % vector.type.count for place in range(width)])
    return site.builder.shuffle_vector(vector, vector, places)


@instruction(lambda count, width: _vector(width, mask=True)(types.int64, width))
def first(site: Site, count: Any, width: int) -> Any:
    """A mask that is true in the first `count` of `width` places."""
    places = ir.VectorType(_INT64, width)(list(range(width)))
    return site.builder.icmp_signed("<", places, _spread(site.builder, count, width))


@instruction(lambda array: array(array))
def borrow(site: Site, array: Any) -> Any:
    """The same array without a reference count, so that handing it to a helper is free."""
    array.meminfo = array.meminfo.type(None)
    return array._getvalue()


def _elementwise(emit: Callable[..., Any], mask: bool = False) -> Callable[..., Any]:
    """A function for kernels from `emit(builder, *vectors)`, which spreads out any floats among its operands."""

    def typer(*operands: Any) -> Any:
        width = next(kind.width for kind in operands if isinstance(kind, _VectorType))
        return _VectorType(width, mask)(*(x if isinstance(x, _VectorType) else types.float64 for x in operands))

    @instruction(typer)
    @wraps(emit)
    def apply(site: Site, *operands: Any) -> Any:
        return emit(site.builder, *(_spread(site.builder, x, site.signature.return_type.width) for x in operands))

    return apply


def _define(symbol: Any, emit: Callable[..., Any], mask: bool = False) -> None:
    apply = _elementwise(emit, mask)

    def choose(a: Any, b: Any) -> Any:
        return (lambda a, b: apply(a, b)) if _VectorType in (type(a), type(b)) else None

    overload(symbol, strict=False, jit_options={"forceinline": True})(choose)


_define(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=["contract"]))
_define(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=["contract"]))
_define(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=["contract"]))
_define(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_define(operator.lt, lambda builder, a, b: builder.fcmp_ordered("<", a, b), mask=True)
_define(operator.gt, lambda builder, a, b: builder.fcmp_ordered(">", a, b), mask=True)
_define(operator.eq, lambda builder, a, b: builder.fcmp_ordered("==", a, b), mask=True)


def by_constant(*choices: Callable[..., Any]) -> Callable[..., Any]:
    """A helper whose first argument, a compile-time integer, selects which of `choices` is compiled in."""

    def helper(*arguments: Any) -> Any:
        return choices[arguments[0]](*arguments)

    def choose(*kinds: Any) -> Any:
        return choices[kinds[0].literal_value] if isinstance(kinds[0], types.IntegerLiteral) else None

    overload(helper, strict=False, prefer_literal=True, jit_options={"forceinline": True})(choose)
    return helper


def _maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _minimum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _polynomial(builder: Any, x: Any, coefficients: list[float]) -> Any:
    result = x.type(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = _call(builder, "fmuladd", result, x, x.type(coefficient))
    return result


@_elementwise
def exp(builder: Any, x: Any) -> Any:
    """`exp` to two units in the last place, for x up to 709; zero below -708."""
    # exp(x) = 2^n exp(r) with |r| <= ln(2)/2. Adding 1.5 * 2^52 rounds n into the low bits.
    real, whole = x.type, ir.VectorType(_INT64, x.type.count)
    magic = real(1.5 * 2.0**52 + 1023)
    shifted = _call(builder, "fmuladd", x, real(1 / math.log(2)), magic)
    n = builder.fsub(shifted, magic, flags=["contract"])
    r = _call(builder, "fmuladd", n, real(-0.6931471803691238), x)
    r = _call(builder, "fmuladd", n, real(-1.9082149292705877e-10), r)
    power = builder.bitcast(builder.shl(builder.bitcast(shifted, whole), whole(52)), real)
    result = builder.fmul(_polynomial(builder, r, [1 / math.factorial(k) for k in range(13)]), power)
    return builder.select(builder.fcmp_ordered("<", x, real(-708.0)), real(0.0), result)


@_elementwise
def log(builder: Any, x: Any) -> Any:
    """`log` of finite values; minus infinity for zero and subnormal ones."""
    # x = 2^n m with m in [sqrt(1/2), sqrt(2)), and log(m) = 2 atanh((m - 1) / (m + 1)).
    real, whole = x.type, ir.VectorType(_INT64, x.type.count)
    bits = builder.bitcast(x, whole)
    n = builder.ashr(builder.sub(bits, whole(0x3FE6A09E667F3BCD)), whole(52))
    m = builder.bitcast(builder.sub(bits, builder.shl(n, whole(52))), real)
    s = builder.fdiv(builder.fsub(m, real(1.0)), builder.fadd(m, real(1.0)))
    series = _polynomial(builder, builder.fmul(s, s), [2 / (2 * k + 1) for k in range(10)])
    result = _call(builder, "fmuladd", builder.sitofp(n, real), real(math.log(2)), builder.fmul(s, series))
    return builder.select(builder.fcmp_ordered("<", x, real(2.0**-1022)), real(-math.inf), result)


def _fold(combine: Callable[..., Any]) -> Callable[..., Any]:
    """Reduces a vector whose width is a power of two to one float."""

    @instruction(lambda vector: types.float64(vector))
    def fold(site: Site, vector: Any) -> Any:
        while (half := vector.type.count // 2) > 0:
            places = (ir.VectorType(_INT32, half)(list(range(at, at + half))) for at in (0, half))
            vector = combine(site.builder, *(site.builder.shuffle_vector(vector, vector, part) for part in places))
        return site.builder.extract_element(vector, _INT32(0))

    return fold


maximum, minimum = _elementwise(_maximum), _elementwise(_minimum)  # in each place; the second if either is NaN
largest, smallest = _fold(_maximum), _fold(_minimum)
total = _fold(lambda builder, a, b: builder.fadd(a, b))


@_elementwise
def where(builder: Any, mask: Any, yes: Any, no: Any) -> Any:
    """`yes` where the mask holds, else `no`."""
    return builder.select(mask, yes, no)


@instruction(lambda mask: types.boolean(mask))
def anywhere(site: Site, mask: Any) -> Any:
    """Whether the mask holds in any place."""
    bits = ir.IntType(mask.type.count)
    return site.builder.icmp_unsigned("!=", site.builder.bitcast(mask, bits), bits(0))


def _tile_instruction(average: bool) -> Callable[..., Any]:
    @instruction(lambda target, source, stride, width: types.void(target, source, types.int64, _constant(width)))
    def tile(site: Site, target: Any, source: Any, stride: Any, width: int) -> None:
        builder, starts = site.builder, [site.builder.mul(stride, _INT64(i)) for i in range(width)]
        rows = [builder.load(_vector_address(site, source, start, width), align=8) for start in starts]
        for start, row, column in zip(starts, rows, _transposed(builder, rows), strict=True):
            result = builder.fmul(builder.fadd(column, row), row.type(0.5)) if average else column
            builder.store(result, _vector_address(site, target, start, width), align=8)

    return tile


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    size, span = len(rows), 1
    while span < size:  # swap the off-diagonal blocks of each size in turn
        upper = [size + j - span if j & span else j for j in range(size)]
        lower = [size + j if j & span else j + span for j in range(size)]
        masks = [ir.VectorType(_INT32, size)(places) for places in (upper, lower)]
        rows = [builder.shuffle_vector(rows[i & ~span], rows[i | span], masks[i & span > 0]) for i in range(size)]
        span *= 2
    return rows


# These take (target, source, stride, width): a square of `width` rows that lie `stride` apart.
transpose_tile = _tile_instruction(average=False)
symmetrise_tile = _tile_instruction(average=True)


@instruction(lambda: types.void())
def keep_small(site: Site) -> None:
    """Stops LLVM unrolling the caller's loops: on a few turns that costs time, to run and above all to compile."""
    site.builder.function.attributes.add("optsize")
