"""Vector operations for which x86 has a shorter way than LLVM finds. All have a portable form."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, int32, uint8
from numba.extending import intrinsic

from cugemm.kernels.cpu.emitting import (
    INT32,
    barrier,
    broadcast,
    concatenate,
    instruction,
    primitive,
    shuffle,
    split,
)
from cugemm.kernels.cpu.target import ISA, inlined
from cugemm.kernels.cpu.vector import Vector, convert, maximum, minimum, reinterpret

_X86 = ISA.architecture == "x86_64"
_AVX512 = _X86 and ISA.lanes == 16


@intrinsic
def in_step(_: Any, value: Any) -> Any:
    """The same 32-bit lanes, with all their registers computed before anything later.

    LLVM would finish one register's chain of operations before starting the next. An x86 core
    cannot look far enough ahead to overlap such chains, but runs interleaved ones at full rate.
    """

    def emit(_: Any, builder: Any, lanes: Any) -> Any:
        if not _X86:
            return lanes
        return concatenate(builder, barrier(builder, split(builder, lanes, ISA.lanes)))

    return primitive(value, (value,), emit)


@intrinsic
def _vrangeps(_: Any, value: Any, limit: Any) -> Any:
    def emit(_: Any, builder: Any, lanes: Any, limit: Any) -> Any:
        name, limits = "llvm.x86.avx512.mask.range.ps.512", broadcast(builder, limit, 16)
        smaller_size, every_lane, usual_rounding = INT32(0b1010), ir.IntType(16)(-1), INT32(4)
        rest = (limits, smaller_size, limits, every_lane, usual_rounding)
        parts = [instruction(builder, name, x.type, x, *rest) for x in split(builder, lanes, 16)]
        return concatenate(builder, parts)

    return primitive(value, (value, float32), emit)


@inlined
def limited_size(x: Any, limit: float) -> Any:
    """min(|x|, limit). `x` is not NaN."""
    if _AVX512:
        return _vrangeps(x, limit)
    limit_bits = np.float32(limit).view(np.int32)
    return reinterpret(minimum(reinterpret(x, int32) & 0x7FFFFFFF, limit_bits), float32)


@inlined
def positive_part(x: Any) -> Any:
    if _AVX512:
        return maximum(x, 0)
    # Comparing floats by their bits leaves the multiply pipes to the polynomial.
    return reinterpret(maximum(reinterpret(x, int32), 0), float32)


@intrinsic
def _pack(_: Any, value: Any) -> Any:
    def pack(builder: Any, name: str, bits: int, registers: list[Any]) -> list[Any]:
        name = f"llvm.x86.avx512.{name}.512" if _AVX512 else f"llvm.x86.avx2.{name}"
        kind = ir.VectorType(ir.IntType(bits), 32 * ISA.lanes // bits)
        pairs = zip(registers[::2], registers[1::2], strict=True)
        return [instruction(builder, name, kind, *pair) for pair in pairs]

    def emit(_: Any, builder: Any, lanes: Any) -> Any:
        words = pack(builder, "packssdw", 16, split(builder, lanes, ISA.lanes))
        # Packing works within each 128 bits, which leaves groups of four bytes out of order.
        order = [start + source for source in range(4) for start in range(0, ISA.lanes, 4)]
        ordered = []
        for packed in pack(builder, "packuswb", 8, words):
            groups = builder.bitcast(packed, ir.VectorType(INT32, ISA.lanes))
            ordered.append(builder.bitcast(shuffle(builder, groups, groups, order), packed.type))
        return concatenate(builder, ordered)

    return primitive(Vector(uint8, value.lanes), (value,), emit)


@inlined
def cap_to_bytes(steps: Any) -> Any:
    """min(steps, 255) as uint8, for a multiple of four registers of int32 that are not negative."""
    if _X86:
        return _pack(steps)
    return convert(minimum(steps, 255), uint8)
