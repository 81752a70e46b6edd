"""64 bytes of floats as one SIMD value inside numba functions: 8 float64, or 16 float32.

The kernels' inner loops run over a few radial channels. LLVM leaves loops that short scalar, so
they are written with this type instead. It compiles to whatever vector unit the CPU has. A kernel
takes its precision from its arrays, so prediction (float64) and training (float32) share it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic as _intrinsic
from numba.extending import lower_builtin, models, register_model, type_callable

# numba supplies an intrinsic's first argument itself, which its type hints do not say.
intrinsic: Callable[[Any], Callable[..., Any]] = _intrinsic
BYTES = 64
_INDEX = ir.IntType(32)


class _LanesType(types.Type):
    def __init__(self, dtype: Any) -> None:
        super().__init__(name=f"Lanes({dtype})")
        self.dtype = dtype
        self.count = 8 * BYTES // dtype.bitwidth

    @property
    def vector(self) -> Any:
        return ir.VectorType(ir.DoubleType() if self.count == 8 else ir.FloatType(), self.count)


_LANES = {dtype: _LanesType(dtype) for dtype in (types.float64, types.float32)}


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, numba_type.vector)


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    indices = ir.Constant(ir.VectorType(_INDEX, len(order)), order)
    return builder.shuffle_vector(vector, vector, indices)


def _broadcast(context: Any, builder: Any, value: Any, kind: Any, wanted: Any) -> Any:
    if kind == wanted:
        return value
    value = context.cast(builder, value, kind, wanted.dtype)
    vector = builder.insert_element(ir.Constant(wanted.vector, None), value, _INDEX(0))
    return _shuffle(builder, vector, [0] * wanted.count)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind = signature.args[0]
    array = context.make_array(kind)(context, builder, arguments[0])
    place = builder.gep(array.data, [arguments[1]])
    return builder.bitcast(place, _LANES[kind.dtype].vector.as_pointer())


@intrinsic
def lanes(typing: Any, array: Any) -> Any:
    """Return how many of the array's values make one SIMD value, as a constant."""
    count = _LANES[array.dtype].count
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, count)


@intrinsic
def load(typing: Any, array: Any, offset: Any) -> Any:
    """Read one SIMD value from ``array.flat[offset:]``, with no bounds check."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return (_LANES[array.dtype](array, types.intp), generate) if array.layout == "C" else None


@intrinsic
def one(typing: Any, array: Any, offset: Any) -> Any:
    """Read the single number ``array.flat[offset]``, with no bounds check."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return builder.load(builder.gep(data, [arguments[1]]))

    return (array.dtype(array, types.intp), generate) if array.layout == "C" else None


@intrinsic
def store(typing: Any, array: Any, offset: Any, value: Any) -> Any:
    """Write one SIMD value to ``array.flat[offset:]``, with no bounds check."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    signature = types.void(array, types.intp, _LANES[array.dtype])
    return (signature, generate) if array.layout == "C" else None


@intrinsic
def filled(typing: Any, like: Any, value: Any) -> Any:
    """Put one number in every lane, in the precision of the array ``like``."""
    wanted = _LANES[like.dtype]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _broadcast(context, builder, arguments[1], types.float64, wanted)

    return wanted(like, types.float64), generate


@intrinsic
def total(typing: Any, value: Any) -> Any:
    """Add up the lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = arguments[0]
        stride = value.count
        while stride := stride // 2:
            partner = _shuffle(builder, vector, [lane ^ stride for lane in range(value.count)])
            vector = builder.fadd(vector, partner)
        return builder.extract_element(vector, _INDEX(0))

    return value.dtype(value), generate


def _define(operation: Any, instruction: str) -> None:
    results: dict[Any, Any] = {(own, own): own for own in _LANES.values()}
    for own in _LANES.values():
        results |= {pair: own for number in _LANES for pair in ((own, number), (number, own))}

    @type_callable(operation)
    def result_type(context: Any) -> Any:
        return lambda left, right: results.get((left, right))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        both = zip(arguments, signature.args, strict=True)
        left, right = (_broadcast(context, builder, *own, signature.return_type) for own in both)
        return getattr(builder, instruction)(left, right, flags=("contract",))

    for pair in results:
        lower_builtin(operation, *pair)(generate)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
