"""Vectors and raw memory for Numba, in LLVM's target-neutral terms.

A `Vector` may span several registers. Arithmetic operators work lane by lane, wrap on overflow,
and accept a scalar on either side. Addresses are plain integers, in bytes, and need no alignment.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from cugemm.kernels.cpu.target import ISA

INT32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"{element}x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        element = manager.lookup(kind.element).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


def primitive(result: Any, operands: Sequence[Any], emit: Callable[..., Any]) -> tuple[Any, Any]:
    """What an @intrinsic returns. `emit` takes the context, the builder and each operand."""
    return result(*operands), lambda context, builder, _, values: emit(context, builder, *values)


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def pointer(builder: Any, address: Any, pointee: Any, offset_bytes: int = 0) -> Any:
    start = builder.inttoptr(address, ir.IntType(8).as_pointer())
    return builder.bitcast(builder.gep(start, [INT32(offset_bytes)]), pointee.as_pointer())


def shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(list(lanes)))


def broadcast(builder: Any, value: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, 1)(None), value, INT32(0))
    return shuffle(builder, single, single, [0] * lanes)


def barrier(builder: Any, registers: list[Any]) -> list[Any]:
    """The same x86 registers, all computed before any instruction that follows."""
    kinds = [register.type for register in registers]
    result = ir.LiteralStructType(kinds) if len(kinds) > 1 else kinds[0]
    constraints = ",".join(["=v"] * len(kinds) + [str(index) for index in range(len(kinds))])
    same = builder.asm(ir.FunctionType(result, kinds), "", constraints, registers, True)
    return [builder.extract_value(same, i) for i in range(len(kinds))] if len(kinds) > 1 else [same]


def _as_vector(context: Any, builder: Any, value: Any, given: Any, kind: Vector) -> Any:
    if isinstance(given, Vector):
        return value
    return broadcast(builder, context.cast(builder, value, given, kind.element), kind.lanes)


def _common_kind(*operands: Any) -> Vector | None:
    kinds = {operand for operand in operands if isinstance(operand, Vector)}
    return kinds.pop() if len(kinds) == 1 else None


def _lanewise(operands: Sequence[Any], emit: Callable[..., Any]) -> tuple[Any, Any] | None:
    """A primitive on vectors of one kind; `emit` takes the builder, the kind and each vector."""
    kind = _common_kind(*operands)

    def emit_on_vectors(context: Any, builder: Any, *values: Any) -> Any:
        pairs = zip(values, operands, strict=True)
        return emit(builder, kind, *(_as_vector(context, builder, *pair, kind) for pair in pairs))

    return kind and primitive(kind, operands, emit_on_vectors)


def _define_operator(function: Any, on_integers: str, on_floats: str = "") -> None:
    def emit(builder: Any, kind: Vector, left: Any, right: Any) -> Any:
        return getattr(builder, on_floats if _is_float(kind) else on_integers)(left, right)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, generate = _lanewise(signature.args, emit) or (None, None)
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
    return _lanewise((left, right), lambda builder, kind, a, b: _pick(builder, kind, a, b, b, a))


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    def emit(builder: Any, kind: Vector, *values: Any) -> Any:
        return call(builder, f"llvm.fma.v{kind.lanes}f32", values[0].type, *values)

    return _lanewise((a, b, c), emit)


@intrinsic
def negate(_: Any, value: Any) -> Any:
    return _lanewise((value,), lambda builder, _, floats: builder.fneg(floats))


@intrinsic
def largest(_: Any, value: Any) -> Any:
    """The largest lane, as a scalar."""

    def emit(_: Any, builder: Any, lanes: Any) -> Any:
        while (half := lanes.type.count // 2) > 0:
            low, high = (shuffle(builder, lanes, lanes, range(i, i + half)) for i in (0, half))
            lanes = _pick(builder, value, low, high, low, high)
        return builder.extract_element(lanes, INT32(0))

    return primitive(value.element, (value,), emit)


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


@intrinsic
def halves(_: Any, value: Any) -> Any:
    half = value.lanes // 2
    result = types.UniTuple(Vector(value.element, half), 2)

    def emit(context: Any, builder: Any, lanes: Any) -> Any:
        parts = [shuffle(builder, lanes, lanes, range(start, start + half)) for start in (0, half)]
        return context.make_tuple(builder, result, parts)

    return primitive(result, (value,), emit)


@intrinsic
def in_step(_: Any, value: Any) -> Any:
    """The same 32-bit lanes, with all their registers computed before anything later.

    LLVM would finish one register's chain of operations before starting the next. An x86 core
    cannot look far enough ahead to overlap such chains, but runs interleaved ones at full rate.
    """

    def emit(_: Any, builder: Any, lanes: Any) -> Any:
        if ISA.architecture != "x86_64":
            return lanes
        starts = range(0, value.lanes, ISA.lanes)
        parts = barrier(
            builder, [shuffle(builder, lanes, lanes, range(i, i + ISA.lanes)) for i in starts]
        )
        while len(parts) > 1:
            both = range(2 * parts[0].type.count)
            parts = [shuffle(builder, *parts[i : i + 2], both) for i in range(0, len(parts), 2)]
        return parts[0]

    return primitive(value, (value,), emit)


@intrinsic
def lane(_: Any, value: Any, index: Any) -> Any:
    operands = (value, types.intp)
    return primitive(value.element, operands, lambda _, b, lanes, i: b.extract_element(lanes, i))


@intrinsic
def load(_: Any, kind: Any, address: Any) -> Any:
    """A vector or a scalar."""

    def emit(context: Any, builder: Any, _: Any, at: Any) -> Any:
        pointee = context.get_value_type(kind.instance_type)
        return builder.load(pointer(builder, at, pointee), align=1)

    return primitive(kind.instance_type, (kind, types.intp), emit)


@intrinsic
def store(_: Any, address: Any, value: Any) -> Any:
    def emit(_: Any, builder: Any, at: Any, stored: Any) -> None:
        builder.store(stored, pointer(builder, at, stored.type), align=1)

    return primitive(types.void, (types.intp, value), emit)


@intrinsic
def gather(_: Any, kind: Any, address: Any, stride_bytes: Any, count: Any) -> Any:
    """`count` evenly spaced values; any further lanes repeat the last."""

    def emit(context: Any, builder: Any, _: Any, at: Any, stride: Any, wanted: Any) -> Any:
        lanes = context.get_value_type(kind.instance_type)(None)
        for index in range(lanes.type.count):
            value = builder.load(pointer(builder, at, lanes.type.element), align=1)
            lanes = builder.insert_element(lanes, value, INT32(index))
            more = builder.icmp_signed(">", wanted, wanted.type(index + 1))
            at = builder.add(at, builder.select(more, stride, stride.type(0)))
        return lanes

    return primitive(kind.instance_type, (kind, types.intp, types.intp, types.intp), emit)


@intrinsic
def record_at(_: Any, kind: Any, address: Any) -> Any:
    """A view of the structured NumPy record at an address."""
    operands = (kind, types.intp)

    def emit(context: Any, builder: Any, _: Any, at: Any) -> Any:
        return builder.inttoptr(at, context.get_value_type(kind.instance_type))

    return primitive(kind.instance_type, operands, emit)
