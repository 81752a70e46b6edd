"""A SIMD type for numba kernels: 64 bytes of floats, on which +, - and * act all at once.

One such value has 8 lanes of float64, or 16 of float32. The descriptor kernels' inner loops run
over a few radial channels. LLVM leaves loops that short scalar, so they are written with this type
instead. It compiles to whatever vector unit the CPU has. A kernel takes its precision from its
arrays, so prediction (float64) and training (float32) share the same source.

The functions marked ``@intrinsic`` work only inside a kernel, which leaves out their first
argument. Each sees the numba types of the other arguments, and returns a signature and a function
that generates the LLVM code. It returns None to refuse an array that is not C-contiguous.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic as _intrinsic
from numba.extending import lower_builtin, models, register_model, type_callable

# numba supplies an intrinsic's first argument itself, which its type hints do not say.
intrinsic: Callable[[Any], Callable[..., Any]] = _intrinsic
SIMD_BYTES = 64
"""The size of one SIMD value, which is also that of a cache line."""
_LANE_INDEX = ir.IntType(32)
"""The integer type with which LLVM numbers the lanes of a vector."""
REUSED_BYTES = 31 * 2**20
"""The C library of Linux keeps freed memory for reuse up to the size of the largest array that it
has yet freed, with a limit of 32 MB. Fresh memory for each step's arrays can double its time."""

np.empty(REUSED_BYTES, np.uint8)  # it is freed at once, and never written to


def lane_count(dtype: Any) -> int:
    """Return how many numbers of this type make one SIMD value. Inside a kernel, use `lanes`."""
    return SIMD_BYTES // np.dtype(dtype).itemsize


def aligned_array(shape: tuple[int, ...], dtype: Any, allocate: Any = np.empty) -> np.ndarray:
    """Return an unfilled array that starts on a cache line, so that no SIMD value straddles two."""
    buffer = allocate(math.prod(shape) * np.dtype(dtype).itemsize + SIMD_BYTES, np.uint8)
    address = buffer.__array_interface__["data"][0]
    return np.ndarray(shape, dtype, buffer, -address % SIMD_BYTES)


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return an `aligned_array` of zeros."""
    return aligned_array(shape, dtype, np.zeros)


class _LanesType(types.Type):
    """numba's type for one SIMD value, which holds ``count`` numbers of the type ``dtype``."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(name=f"Lanes({dtype})")
        self.dtype = dtype
        self.count = 8 * SIMD_BYTES // dtype.bitwidth

    @property
    def vector(self) -> Any:
        """The same type in LLVM."""
        number = ir.DoubleType() if self.dtype == types.float64 else ir.FloatType()
        return ir.VectorType(number, self.count)


_LANE_TYPES = {dtype: _LanesType(dtype) for dtype in (types.float64, types.float32)}


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    """Tells numba to hold a SIMD value as an LLVM vector."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, numba_type.vector)


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    """Generate code for the vector whose lane k is the lane ``order[k]`` of this one."""
    indices = ir.Constant(ir.VectorType(_LANE_INDEX, len(order)), order)
    return builder.shuffle_vector(vector, vector, indices)


def _as_vector(context: Any, builder: Any, value: Any, numba_type: Any, wanted: Any) -> Any:
    """Generate code that copies a number to all lanes of ``wanted``, or keeps a SIMD value."""
    if numba_type == wanted:
        return value
    value = context.cast(builder, value, numba_type, wanted.dtype)
    vector = builder.insert_element(ir.Constant(wanted.vector, None), value, _LANE_INDEX(0))
    return _shuffle(builder, vector, [0] * wanted.count)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Generate code for a pointer to the SIMD value at the arguments ``(array, offset)``."""
    numba_type = signature.args[0]
    array = context.make_array(numba_type)(context, builder, arguments[0])
    place = builder.gep(array.data, [arguments[1]])
    return builder.bitcast(place, _LANE_TYPES[numba_type.dtype].vector.as_pointer())


@intrinsic
def lanes(typing: Any, array: Any) -> Any:
    """Return how many of the array's values make one SIMD value, as a constant."""
    count = _LANE_TYPES[array.dtype].count

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_constant(types.intp, count)

    return types.intp(array), generate


@intrinsic
def load(typing: Any, array: Any, offset: Any) -> Any:
    """Read one SIMD value from ``array.flat[offset:]``, with no bounds check."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    signature = _LANE_TYPES[array.dtype](array, types.intp)
    return (signature, generate) if array.layout == "C" else None


@intrinsic
def scalar(typing: Any, array: Any, offset: Any) -> Any:
    """Read the single number ``array.flat[offset]``, with no bounds check."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return builder.load(builder.gep(data, [arguments[1]]))

    signature = array.dtype(array, types.intp)
    return (signature, generate) if array.layout == "C" else None


@intrinsic
def store(typing: Any, array: Any, offset: Any, value: Any) -> Any:
    """Write one SIMD value to ``array.flat[offset:]``, with no bounds check."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    signature = types.void(array, types.intp, _LANE_TYPES[array.dtype])
    return (signature, generate) if array.layout == "C" else None


@intrinsic
def broadcast(typing: Any, like: Any, value: Any) -> Any:
    """Put one number in every lane, in the precision of the array ``like``."""
    wanted = _LANE_TYPES[like.dtype]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _as_vector(context, builder, arguments[1], types.float64, wanted)

    return wanted(like, types.float64), generate


@intrinsic
def sum_lanes(typing: Any, value: Any) -> Any:
    """Add up the lanes of a SIMD value, by adding its two halves again and again."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = arguments[0]
        stride = value.count // 2
        while stride:
            partner = _shuffle(builder, vector, [lane ^ stride for lane in range(value.count)])
            vector = builder.fadd(vector, partner)
            stride //= 2
        return builder.extract_element(vector, _LANE_INDEX(0))

    return value.dtype(value), generate


def _define_arithmetic(operation: Any, instruction: str) -> None:
    """Teach numba an operator between two SIMD values, or between one and a plain number."""
    result_types: dict[Any, Any] = {(simd, simd): simd for simd in _LANE_TYPES.values()}
    for simd in _LANE_TYPES.values():
        for number in _LANE_TYPES:
            result_types[simd, number] = simd
            result_types[number, simd] = simd

    @type_callable(operation)
    def result_type(context: Any) -> Any:
        return lambda left, right: result_types.get((left, right))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, right = (
            _as_vector(context, builder, value, numba_type, signature.return_type)
            for value, numba_type in zip(arguments, signature.args, strict=True)
        )
        # "contract" lets LLVM fuse a product and a sum into one instruction.
        return getattr(builder, instruction)(left, right, flags=("contract",))

    for operand_types in result_types:
        lower_builtin(operation, *operand_types)(generate)


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
