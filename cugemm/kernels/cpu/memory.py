"""Raw memory. Addresses are plain integers, in bytes, and need no alignment."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import int32, types, uint8
from numba.core import cgutils
from numba.extending import intrinsic

from cugemm.kernels.cpu.emitting import (
    INT32,
    broadcast,
    call,
    concatenate,
    pointer,
    prefetch_line,
    primitive,
    split,
)
from cugemm.kernels.cpu.target import inlined
from cugemm.kernels.cpu.vector import Vector, splat

_SINGLE, _PATTERN = Vector(uint8, 16), Vector(int32, 4)
_DOUBLE = Vector(uint8, 32)


@intrinsic
def load(_: Any, kind: Any, address: Any) -> Any:
    """A vector or a scalar."""

    def emit(context: Any, builder: Any, _: Any, at: Any) -> Any:
        pointee = context.get_value_type(kind.instance_type)
        return builder.load(pointer(builder, at, pointee), align=1)

    return primitive(kind.instance_type, (kind, types.intp), emit)


@intrinsic
def item(_: Any, kind: Any, address: Any, index: Any) -> Any:
    """An array's element. Unlike `load`, this lets LLVM vectorize a loop over `index`."""

    def emit(context: Any, builder: Any, _: Any, at: Any, place: Any) -> Any:
        array = pointer(builder, at, context.get_value_type(kind.instance_type))
        return builder.load(builder.gep(array, [place], inbounds=True))

    return primitive(kind.instance_type, (kind, types.intp, types.intp), emit)


@intrinsic
def store(_: Any, address: Any, value: Any) -> Any:
    def emit(_: Any, builder: Any, at: Any, stored: Any) -> None:
        builder.store(stored, pointer(builder, at, stored.type), align=1)

    return primitive(types.void, (types.intp, value), emit)


def _first_lanes(builder: Any, count: Any) -> Any:
    numbers = ir.VectorType(INT32, 16)(list(range(16)))
    return builder.icmp_signed("<", numbers, broadcast(builder, builder.trunc(count, INT32), 16))


@intrinsic
def _load_masked(_: Any, kind: Any, address: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, at: Any, count: Any) -> Any:
        lanes = context.get_value_type(kind.instance_type)
        operands = (
            pointer(builder, at, lanes),
            INT32(1),
            _first_lanes(builder, count),
            lanes(None),
        )
        name = f"llvm.masked.load.v16{lanes.element.intrinsic_name}.p0"
        return call(builder, name, lanes, *operands)

    return primitive(kind.instance_type, (kind, types.intp, types.intp), emit)


@intrinsic
def _store_masked(_: Any, address: Any, value: Any, count: Any) -> Any:
    def emit(_: Any, builder: Any, at: Any, lanes: Any, count: Any) -> None:
        operands = (lanes, pointer(builder, at, lanes.type), INT32(1), _first_lanes(builder, count))
        name = f"llvm.masked.store.v16{lanes.type.element.intrinsic_name}.p0"
        call(builder, name, ir.VoidType(), *operands)

    return primitive(types.void, (types.intp, value, types.intp), emit)


@inlined
def load_first(kind: Any, address: int, count: int) -> Any:
    """The first `count` of 16 lanes, and zeros. The memory beyond them need not exist."""
    return load(kind, address) if count >= 16 else _load_masked(kind, address, count)


@inlined
def store_first(address: int, lanes: Any, count: int) -> None:
    if count >= 16:
        store(address, lanes)
    else:
        _store_masked(address, lanes, count)


@intrinsic
def record_at(_: Any, kind: Any, address: Any) -> Any:
    """A view of the structured NumPy record at an address."""
    operands = (kind, types.intp)

    def emit(context: Any, builder: Any, _: Any, at: Any) -> Any:
        return builder.inttoptr(at, context.get_value_type(kind.instance_type))

    return primitive(kind.instance_type, operands, emit)


def gatherer(kind: Vector, count: int, index_stride_bytes: int = 4) -> Any:
    """Make `gather(base, indices, stride)`: `count` vectors laid end to end.

    Each is at base + stride * index, for the int32 indices at `indices`. A negative one means 0.
    """

    @intrinsic
    def gather(_: Any, base: Any, indices: Any, stride: Any) -> Any:
        def emit(context: Any, builder: Any, base: Any, indices: Any, stride: Any) -> Any:
            parts = []
            for place in range(0, count * index_stride_bytes, index_stride_bytes):
                index = builder.load(pointer(builder, indices, INT32, place), align=4)
                index = builder.select(builder.icmp_signed(">", index, INT32(0)), index, INT32(0))
                at = builder.add(base, builder.mul(builder.zext(index, base.type), stride))
                pointee = context.get_value_type(kind)
                parts.append(builder.load(pointer(builder, at, pointee), align=1))
            return concatenate(builder, parts)

        return primitive(Vector(kind.element, count * kind.lanes), (types.intp,) * 3, emit)

    return gather


def scatterer(count: int) -> Any:
    """Make `scatter(base, stride, indices, value)`, the reverse. A negative index drops a part."""

    @intrinsic
    def scatter(_: Any, base: Any, stride: Any, indices: Any, value: Any) -> Any:
        def emit(_: Any, builder: Any, base: Any, stride: Any, indices: Any, lanes: Any) -> None:
            for place, run in enumerate(split(builder, lanes, value.lanes // count)):
                index = builder.load(pointer(builder, indices, INT32, 4 * place), align=4)
                with builder.if_then(builder.icmp_signed(">=", index, INT32(0)), likely=True):
                    at = builder.add(base, builder.mul(builder.zext(index, base.type), stride))
                    builder.store(run, pointer(builder, at, run.type), align=1)

        return primitive(types.void, (*[types.intp] * 3, value), emit)

    return scatter


def loader(offsets_bytes: Sequence[int]) -> Any:
    """Make `load_each(kind, address)`: the vectors at these offsets, laid end to end."""

    @intrinsic
    def load_each(_: Any, kind: Any, address: Any) -> Any:
        each = kind.instance_type

        def emit(context: Any, builder: Any, _: Any, at: Any) -> Any:
            places = (pointer(builder, at, context.get_value_type(each), k) for k in offsets_bytes)
            return concatenate(builder, [builder.load(place, align=1) for place in places])

        whole = Vector(each.element, len(offsets_bytes) * each.lanes)
        return primitive(whole, (kind, types.intp), emit)

    return load_each


@intrinsic
def _lane_bytes(_: Any, value: Any) -> Any:
    size = value.element.bitwidth // 8
    return primitive(
        types.intp, (value,), lambda context, *_: context.get_constant(types.intp, size)
    )


@intrinsic
def _spill(_: Any, value: Any) -> Any:
    """The address of a copy. Asked for a lane in a loop, LLVM would make one in every turn."""

    def emit(context: Any, builder: Any, lanes: Any) -> Any:
        place = cgutils.alloca_once(builder, lanes.type)
        builder.store(lanes, place)
        return builder.ptrtoint(place, context.get_value_type(types.intp))

    return primitive(types.intp, (value,), emit)


@intrinsic
def _element_type(_: Any, value: Any) -> Any:
    kind = types.NumberClass(value.element)
    return primitive(kind, (value,), lambda context, *_: context.get_dummy_value())


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    return primitive(types.void, (types.intp,), lambda _, b, at: prefetch_line(b, at, 0, level=1))


@inlined
def copy(target: int, source: int, size_bytes: int) -> None:
    """Any size is copied whole, and rounded up to 16 on both sides."""
    done = 0
    while done + 16 < size_bytes:
        store(target + done, load(_DOUBLE, source + done))
        done += 32
    if done < size_bytes:
        store(target + done, load(_SINGLE, source + done))


@inlined
def fill(target: int, pattern: int, size_bytes: int) -> None:
    """Repeat four bytes. The size is rounded up to 16."""
    done = 0
    while done < size_bytes:
        store(target + done, splat(_PATTERN, pattern))
        done += 16


@inlined
def store_lanes(target: int, stride: int, lanes: Any, count: int) -> None:
    """The first `count` of 16 lanes, `stride` bytes apart."""
    if stride == _lane_bytes(lanes) and count == 16:
        store(target, lanes)
    else:
        at = _spill(lanes)
        for index in range(count):
            store(target + index * stride, item(_element_type(lanes), at, index))
