"""Eight float64 values as one SIMD value inside numba functions.

The kernels' inner loops run over eight probe widths. LLVM leaves loops that short scalar, so
they are written with this type instead. It compiles to whatever vector unit the CPU has.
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
LANES = 8
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_INDEX = ir.IntType(32)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


_lanes = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INDEX, LANES), order))


def _broadcast(builder: Any, value: Any) -> Any:
    if value.type == _VECTOR:
        return value
    vector = builder.insert_element(ir.Constant(_VECTOR, None), value, _INDEX(0))
    return _shuffle(builder, vector, [0] * LANES)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), _VECTOR.as_pointer())


def _is_plain(array: Any) -> bool:
    return array.dtype == types.float64 and array.layout == "C"


@intrinsic
def load(typing: Any, array: Any, offset: Any) -> Any:
    """Read ``array.flat[offset : offset + 8]``, with no bounds check."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=8)

    return (_lanes(array, types.intp), generate) if _is_plain(array) else None


@intrinsic
def store(typing: Any, array: Any, offset: Any, value: Any) -> Any:
    """Write ``array.flat[offset : offset + 8]``, with no bounds check."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=8)

    return (types.void(array, types.intp, _lanes), generate) if _is_plain(array) else None


@intrinsic
def filled(typing: Any, value: Any) -> Any:
    """Put one number in every lane."""
    return _lanes(types.float64), lambda _, builder, __, values: _broadcast(builder, values[0])


@intrinsic
def total(typing: Any, value: Any) -> Any:
    """Add up the lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = arguments[0]
        for stride in (4, 2, 1):
            partner = _shuffle(builder, vector, [lane ^ stride for lane in range(LANES)])
            vector = builder.fadd(vector, partner)
        return builder.extract_element(vector, _INDEX(0))

    return types.float64(_lanes), generate


def _define(operation: Any, instruction: str) -> None:
    operands = [(_lanes, _lanes), (_lanes, types.float64), (types.float64, _lanes)]

    @type_callable(operation)
    def result_type(context: Any) -> Any:
        return lambda left, right: _lanes if (left, right) in operands else None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, right = (_broadcast(builder, argument) for argument in arguments)
        return getattr(builder, instruction)(left, right, flags=("contract",))

    for pair in operands:
        lower_builtin(operation, *pair)(generate)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
