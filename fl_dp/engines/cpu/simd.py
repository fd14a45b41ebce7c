"""A float32 vector type and raw pointers for Numba.

Numba's loop vectoriser does not keep a block of a matrix product in registers, and its arrays are
reference-counted on every call. These few LLVM operations mend both. LLVM lowers them for any CPU.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from fl_dp.compiling import compiled

WIDTH = 16 if binding.get_host_cpu_features().get("avx512f") else 8

# Names for annotations; the values exist only inside compiled code.
Pointer = Any
Vector = Any

# Nothing allocates, so Numba's runtime is left out.
_OPTIONS: Any = {"error_model": "numpy", "fastmath": {"contract"}, "_nrt": False}
kernel: Any = partial(compiled, nogil=True, **_OPTIONS)
inlined: Any = partial(njit, forceinline=True, **_OPTIONS)

kernel_intrinsic: Any = intrinsic  # callers do not pass its first argument

_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
INTS = ir.VectorType(ir.IntType(32), WIDTH)


class VectorType(types.Type):
    """Numba's type for WIDTH float32 numbers in one register."""

    def __init__(self) -> None:
        super().__init__(name=f"float32x{WIDTH}")


_vector, _pointer, _index = VectorType(), types.CPointer(types.float32), types.int64
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def padded(size: int) -> int:
    """Round a size up to whole vectors."""
    return -(-size // WIDTH) * WIDTH


def aligned(rows: int, columns: int) -> np.ndarray:
    """Return a float32 matrix of zeros that starts on a cache line."""
    block = np.zeros(rows * columns + 16, np.float32)
    skip = -block.ctypes.data % 64 // 4
    return block[skip : skip + rows * columns].reshape(rows, columns)


def _operation(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)` into a function that compiled code can call."""

    def define(emit: Callable[..., Any]) -> Any:
        typed = signature, lambda context, builder, _, values: emit(builder, *values)
        # Numba reads the number of arguments from the typing function's own signature.
        by_arity = {
            1: lambda context, a: typed,
            2: lambda context, a, b: typed,
            3: lambda context, a, b, c: typed,
            5: lambda context, a, b, c, d, e: typed,
        }
        return intrinsic(by_arity[len(signature.args)])

    return define


def _call(builder: Any, name: str, result: Any, *values: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f32")
    return builder.call(function, values, **flags)


def _pick(builder: Any, a: Any, b: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), len(places))(places))


def broadcast(builder: Any, value: Any) -> Any:
    """Emit the code that repeats a scalar across a vector."""
    empty = ir.VectorType(value.type, WIDTH)(ir.Undefined)
    first = builder.insert_element(empty, value, ir.IntType(32)(0))
    return _pick(builder, first, first, [0] * WIDTH)


@kernel_intrinsic
def address(context: Any, array: Any) -> Any:
    """Give a pointer to the start of a contiguous float32 array, which the caller keeps alive."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return _pointer(array), emit


@kernel_intrinsic
def prefetch(context: Any, array: Any, offset: Any) -> Any:
    """Ask for the cache line that holds an element of a contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start = context.make_array(array)(context, builder, values[0]).data
        place = builder.bitcast(builder.gep(start, [values[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [place.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [place, *map(cgutils.int32_t, (0, 2, 1))])  # to read, into L2

    return types.void(array, _index), emit


@_operation(_pointer(_pointer, _index))
def at(builder: Any, pointer: Any, offset: Any) -> Any:
    """Give the pointer that lies `offset` numbers further on."""
    return builder.gep(pointer, [offset])


@_operation(_vector(_pointer, _index))
def load(builder: Any, pointer: Any, offset: Any) -> Any:
    """Read the vector that starts `offset` numbers after the pointer."""
    place = builder.bitcast(builder.gep(pointer, [offset]), _FLOATS.as_pointer())
    return builder.load(place, align=4)


@_operation(types.void(_pointer, _index, _vector))
def store(builder: Any, pointer: Any, offset: Any, value: Any) -> None:
    """Write a vector, starting `offset` numbers after the pointer."""
    place = builder.bitcast(builder.gep(pointer, [offset]), _FLOATS.as_pointer())
    builder.store(value, place, align=4)


@_operation(_vector(types.float32))
def splat(builder: Any, value: Any) -> Any:
    """Give a vector that has this number in every place."""
    return broadcast(builder, value)


@_operation(_vector(_vector, _vector, _vector))
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Give a · b + c, with one rounding where the CPU has an instruction for that."""
    return _call(builder, "fmuladd", _FLOATS, a, b, c)


@_operation(_vector(_vector, _vector))
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """Give the larger of each pair, and `b` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@_operation(_vector(_vector, _vector))
def maximum_or_nan(builder: Any, a: Any, b: Any) -> Any:
    """Give the larger of each pair, and NaN where either is NaN."""
    takes_a = builder.or_(builder.fcmp_ordered(">", a, b), builder.fcmp_unordered("!=", a, a))
    return builder.select(takes_a, a, b)


@_operation(_vector(_vector, _vector))
def minimum(builder: Any, a: Any, b: Any) -> Any:
    """Give the smaller of each pair, and `b` where either is NaN."""
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@_operation(_vector(_vector, _vector))
def where_finite(builder: Any, squares: Any, value: Any) -> Any:
    """Give zero where `squares` is infinity or NaN, and `value` elsewhere."""
    is_finite = builder.fcmp_ordered("<", squares, _FLOATS([float("inf")] * WIDTH))
    return builder.select(is_finite, value, _FLOATS(None))


@_operation(_vector(_vector, _vector))
def where_positive(builder: Any, test: Any, value: Any) -> Any:
    """Give `value` where `test` is above zero, and zero elsewhere."""
    return builder.select(builder.fcmp_ordered(">", test, _FLOATS(None)), value, _FLOATS(None))


@_operation(_vector(_vector, _vector))
def where_nonzero(builder: Any, test: Any, value: Any) -> Any:
    """Give zero where `test` is zero, even for a `value` of NaN, and `value` elsewhere."""
    return builder.select(builder.fcmp_unordered("!=", test, _FLOATS(None)), value, _FLOATS(None))


@_operation(types.float32(_vector))
def total(builder: Any, value: Any) -> Any:
    """Give the sum of a vector's numbers, added in any order."""
    zero = ir.FloatType()(-0.0)
    return _call(builder, "vector.reduce.fadd", zero.type, zero, value, fastmath=("reassoc",))


@_operation(types.float32(_vector))
def largest(builder: Any, value: Any) -> Any:
    """Give the largest of a vector's numbers. The result is undefined if one is NaN."""
    return _call(builder, "vector.reduce.fmax", ir.FloatType(), value, fastmath=("nnan",))


@_operation(types.void(_pointer, _vector, _vector, _vector, _vector))
def store_totals(builder: Any, pointer: Any, a: Any, b: Any, c: Any, d: Any) -> None:
    """Store the sums of four vectors, at half the cost of four calls of `total`."""

    def fold(x: Any, y: Any, count: int) -> Any:
        even, odd = (list(range(first, 2 * count, 2)) for first in (0, 1))
        return builder.fadd(_pick(builder, x, y, even), _pick(builder, x, y, odd))

    sums = fold(fold(a, b, WIDTH), fold(c, d, WIDTH), WIDTH)
    while sums.type.count > 4:
        sums = fold(sums, sums, sums.type.count // 2)
    builder.store(sums, builder.bitcast(pointer, sums.type.as_pointer()), align=4)


@_operation(_vector(_vector))
def root(builder: Any, value: Any) -> Any:
    """Give the square root of each number."""
    return _call(builder, "sqrt", _FLOATS, value)


@_operation(_vector(_vector))
def _nearest(builder: Any, value: Any) -> Any:
    return _call(builder, "rint", _FLOATS, value)


@_operation(_vector(_vector))
def _two_to_the(builder: Any, whole: Any) -> Any:
    biased = builder.add(builder.fptosi(whole, INTS), INTS([127] * WIDTH))
    return builder.bitcast(builder.shl(biased, INTS([23] * WIDTH)), _FLOATS)


def _define_operator(python: Any, llvm: str) -> None:
    emit = _operation(_vector(_vector, _vector))(lambda builder, a, b: getattr(builder, llvm)(a, b))
    overload(python)(lambda a, b: (lambda a, b: emit(a, b)) if a == b == _vector else None)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@inlined
def exp_of_negative(x: Vector) -> Vector:
    """Give e^x for x ≤ 0. It is zero below -50, since subnormal numbers are slow to multiply."""
    bounded = maximum(x, splat(-60.0))
    whole = _nearest(bounded * splat(1.4426950408889634))
    rest = fma(whole, splat(2.12194440e-4), fma(whole, splat(-0.693359375), bounded))
    series = splat(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, rest, splat(coefficient))
    return where_positive(x + splat(50.0), series * _two_to_the(whole))


@inlined
def tanh(x: Vector) -> Vector:
    """Give tanh x, as 2 / (1 + e^(−2|x|)) − 1 with the sign of x."""
    negated = splat(0.0) - x
    size = splat(2.0) / (splat(1.0) + exp_of_negative(splat(-2.0) * maximum(x, negated)))
    size = size - splat(1.0)
    return where_positive(x, size) - where_positive(negated, size)
