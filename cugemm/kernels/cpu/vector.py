"""Vectors for Numba, in LLVM's target-neutral terms.

A `Vector` may span several registers. Arithmetic operators work lane by lane, wrap on overflow,
and accept a scalar on either side, or a shorter vector, which is repeated.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from cugemm.kernels.cpu.emitting import INT32, broadcast, call, primitive, shuffle


class Vector(types.Type):
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"{element}x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        element = manager.lookup(kind.element).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


def _as_vector(context: Any, builder: Any, value: Any, given: Any, kind: Vector) -> Any:
    if given == kind:
        return value
    if isinstance(given, Vector):
        return shuffle(builder, value, value, [lane % given.lanes for lane in range(kind.lanes)])
    return broadcast(builder, context.cast(builder, value, given, kind.element), kind.lanes)


def _common_kind(*operands: Any) -> Vector | None:
    kinds = [operand for operand in operands if isinstance(operand, Vector)]
    if len({kind.element for kind in kinds}) != 1:
        return None
    return max(kinds, key=lambda kind: kind.lanes)


def _lanewise(operands: Sequence[Any], emit: Callable[..., Any]) -> Any:
    """A primitive on vectors of one kind; `emit` takes the builder, the kind and each vector."""
    kind = _common_kind(*operands)
    if kind is None:
        return None

    def emit_on_vectors(context: Any, builder: Any, *values: Any) -> Any:
        pairs = zip(values, operands, strict=True)
        return emit(builder, kind, *(_as_vector(context, builder, *pair, kind) for pair in pairs))

    return primitive(kind, operands, emit_on_vectors)


def _define_operator(function: Any, on_integers: str, on_floats: str = "") -> None:
    def emit(builder: Any, kind: Vector, left: Any, right: Any) -> Any:
        return getattr(builder, on_floats if _is_float(kind) else on_integers)(left, right)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, generate = _lanewise(signature.args, emit)
        return generate(context, builder, signature, values)

    type_callable(function)(lambda _: lambda left, right: _common_kind(left, right))
    for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *operands)(lower)


_define_operator(operator.add, "add", "fadd")
_define_operator(operator.sub, "sub", "fsub")
_define_operator(operator.mul, "mul", "fmul")
_define_operator(operator.truediv, "", "fdiv")
_define_operator(operator.lshift, "shl")
_define_operator(operator.rshift, "ashr")
_define_operator(operator.and_, "and_")
_define_operator(operator.or_, "or_")
_define_operator(operator.xor, "xor")


def _is_float(kind: Vector) -> bool:
    return isinstance(kind.element, types.Float)


def _greater(builder: Any, kind: Vector, left: Any, right: Any) -> Any:
    if _is_float(kind):
        return builder.fcmp_ordered(">", left, right)
    return (builder.icmp_signed if kind.element.signed else builder.icmp_unsigned)(">", left, right)


def _pick(builder: Any, kind: Vector, left: Any, right: Any, yes: Any, no: Any) -> Any:
    return builder.select(_greater(builder, kind, left, right), yes, no)


@intrinsic
def if_greater(_: Any, left: Any, right: Any, yes: Any, no: Any) -> Any:
    """`yes` in the lanes where left > right, else `no`."""
    return _lanewise((left, right, yes, no), _pick)


@intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    """A NaN on the left gives the right."""
    return _lanewise((left, right), lambda builder, kind, a, b: _pick(builder, kind, a, b, a, b))


@intrinsic
def minimum(_: Any, left: Any, right: Any) -> Any:
    """Likewise."""
    return _lanewise((left, right), lambda builder, kind, a, b: _pick(builder, kind, b, a, a, b))


def _float_function(name: str) -> Callable[..., Any]:
    def emit(builder: Any, kind: Vector, *values: Any) -> Any:
        return call(builder, f"llvm.{name}.v{kind.lanes}f32", values[0].type, *values)

    return emit


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    return _lanewise((a, b, c), _float_function("fma"))


@intrinsic
def square_root(_: Any, value: Any) -> Any:
    return _lanewise((value,), _float_function("sqrt"))


@intrinsic
def round_even(_: Any, value: Any) -> Any:
    return _lanewise((value,), _float_function("rint"))


@intrinsic
def negate(_: Any, value: Any) -> Any:
    return _lanewise((value,), lambda builder, _, floats: builder.fneg(floats))


def _fold(value: Vector, combine: Callable[[Any, Any, Any], Any]) -> Any:
    """A primitive that combines the two halves of a vector until a scalar is left."""

    def emit(_: Any, builder: Any, lanes: Any) -> Any:
        while (half := lanes.type.count // 2) > 0:
            low, high = (shuffle(builder, lanes, lanes, range(i, i + half)) for i in (0, half))
            lanes = combine(builder, low, high)
        return builder.extract_element(lanes, INT32(0))

    return primitive(value.element, (value,), emit)


@intrinsic
def largest(_: Any, value: Any) -> Any:
    return _fold(value, lambda builder, a, b: _pick(builder, value, a, b, a, b))


@intrinsic
def total(_: Any, value: Any) -> Any:
    """Of float lanes."""
    return _fold(value, lambda builder, a, b: builder.fadd(a, b))


@intrinsic
def splat(_: Any, kind: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, scalar: Any) -> Any:
        return _as_vector(context, builder, scalar, value, kind.instance_type)

    return primitive(kind.instance_type, (kind, value), emit)


@intrinsic
def lane_numbers(_: Any, kind: Any) -> Any:
    result = kind.instance_type
    numbers = list(range(result.lanes))
    return primitive(result, (kind,), lambda context, *_: context.get_value_type(result)(numbers))


@intrinsic
def convert(_: Any, value: Any, element: Any) -> Any:
    """Integer lanes to float32 (rounded to nearest), or to integers of another width."""
    result = Vector(element.instance_type, value.lanes)

    def emit(context: Any, builder: Any, lanes: Any, _: Any) -> Any:
        if _is_float(result):
            cast = builder.sitofp if value.element.signed else builder.uitofp
        elif result.element.bitwidth < value.element.bitwidth:
            cast = builder.trunc
        else:
            cast = builder.sext if value.element.signed else builder.zext
        return cast(lanes, context.get_value_type(result))

    return primitive(result, (value, element), emit)


@intrinsic
def reinterpret(_: Any, value: Any, element: Any) -> Any:
    """The same bits, as lanes of another type."""
    target = element.instance_type
    result = Vector(target, value.lanes * value.element.bitwidth // target.bitwidth)

    def emit(context: Any, builder: Any, lanes: Any, _: Any) -> Any:
        return builder.bitcast(lanes, context.get_value_type(result))

    return primitive(result, (value, element), emit)


@intrinsic
def join(_: Any, low: Any, high: Any) -> Any:
    result = Vector(low.element, 2 * low.lanes)
    lanes = range(result.lanes)
    return primitive(result, (low, high), lambda _, builder, a, b: shuffle(builder, a, b, lanes))


def picker(lanes: Sequence[int]) -> Any:
    """Make `pick(first, second)`, which takes these lanes from the two laid end to end."""

    @intrinsic
    def pick(_: Any, first: Any, second: Any) -> Any:
        result = Vector(first.element, len(lanes))
        return primitive(result, (first, second), lambda _, at, a, b: shuffle(at, a, b, lanes))

    return pick
