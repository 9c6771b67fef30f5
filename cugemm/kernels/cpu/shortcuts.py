"""Vector operations for which x86 has a shorter way than LLVM finds. All have a portable form."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, int16, int32, uint8
from numba.extending import intrinsic

from cugemm.kernels.cpu.emitting import (
    INT32,
    barrier,
    broadcast,
    call,
    concatenate,
    instruction,
    primitive,
    shuffle,
    split,
)
from cugemm.kernels.cpu.target import ISA, inlined
from cugemm.kernels.cpu.vector import Vector, maximum, minimum, reinterpret

IS_X86 = ISA.architecture == "x86_64"
_AVX512 = IS_X86 and ISA.lanes == 16
_EVERY_LANE, _USUAL_ROUNDING = ir.IntType(16)(-1), INT32(4)


def _in_step(builder: Any, lanes: Any) -> Any:
    if not IS_X86:
        return lanes
    return concatenate(builder, barrier(builder, split(builder, lanes, ISA.lanes)))


@intrinsic
def in_step(_: Any, value: Any) -> Any:
    """The same 32-bit lanes, with all their registers computed before anything later.

    LLVM would finish one register's chain of operations before starting the next. An x86 core
    cannot look far enough ahead to overlap such chains, but runs interleaved ones at full rate.
    """

    return primitive(value, (value,), lambda _, builder, lanes: _in_step(builder, lanes))


def polynomial(coefficients: np.ndarray) -> Any:
    """Make `evaluate(x)`: Horner's rule, in step."""

    @intrinsic
    def evaluate(_: Any, value: Any) -> Any:
        def emit(_: Any, builder: Any, x: Any) -> Any:
            result, *rest = (x.type(number) for number in coefficients.tolist())
            for added in rest:
                result = call(builder, f"llvm.fma.v{value.lanes}f32", x.type, x, result, added)
                result = _in_step(builder, result)
            return result

        return primitive(value, (value,), emit)

    return evaluate


@intrinsic
def _vrangeps(_: Any, value: Any, limit: Any) -> Any:
    def emit(_: Any, builder: Any, lanes: Any, limit: Any) -> Any:
        name, limits = "llvm.x86.avx512.mask.range.ps.512", broadcast(builder, limit, 16)
        smaller_size = INT32(0b1010)
        rest = (limits, smaller_size, limits, _EVERY_LANE, _USUAL_ROUNDING)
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
def shuffle_bytes(_: Any, table: Any, indices: Any) -> Any:
    """Within each 16 bytes, the table's at an index's low four bits, or 0 if its top bit is set."""

    def on_register(builder: Any, values: Any, places: Any) -> Any:
        if IS_X86:
            name = "llvm.x86.avx512.pshuf.b.512" if _AVX512 else "llvm.x86.avx2.pshuf.b"
            return instruction(builder, name, values.type, values, places)
        picked = zeros = values.type(None)
        low = builder.and_(places, places.type(15))
        for lane in map(INT32, range(16)):
            value = builder.extract_element(values, builder.extract_element(low, lane))
            picked = builder.insert_element(picked, value, lane)
        return builder.select(builder.icmp_signed("<", places, zeros), zeros, picked)

    def emit(_: Any, builder: Any, *vectors: Any) -> Any:
        pairs = zip(
            *(split(builder, each, 4 * ISA.lanes if IS_X86 else 16) for each in vectors),
            strict=True,
        )
        return concatenate(builder, [on_register(builder, *pair) for pair in pairs])

    return primitive(table, (table, indices), emit)


def _round(builder: Any, floats: Any) -> Any:
    kind = ir.VectorType(INT32, ISA.lanes)
    if not _AVX512:
        return instruction(builder, "llvm.x86.avx.cvt.ps2dq.256", kind, floats)
    rest = (kind(None), _EVERY_LANE, _USUAL_ROUNDING)
    return instruction(builder, "llvm.x86.avx512.mask.cvtps2dq.512", kind, floats, *rest)


def _put_in_order(builder: Any, packed: Any, sources: int) -> Any:
    """Packing works within each 128 bits, which leaves groups of four values out of order."""
    count = sources * ISA.lanes // 4
    groups = builder.bitcast(packed, ir.VectorType(ir.IntType(128 // sources), count))
    order = [start + source for source in range(sources) for start in range(0, count, sources)]
    return builder.bitcast(shuffle(builder, groups, groups, order), packed.type)


def _narrow(builder: Any, mnemonic: str, bits: int, registers: list[Any]) -> list[Any]:
    name = f"llvm.x86.avx512.{mnemonic}.512" if _AVX512 else f"llvm.x86.avx2.{mnemonic}"
    kind = ir.VectorType(ir.IntType(bits), 32 * ISA.lanes // bits)
    pairs = zip(registers[::2], registers[1::2], strict=True)
    return [instruction(builder, name, kind, *pair) for pair in pairs]


@intrinsic
def round_by_packing_words(_: Any, steps: Any, added: Any) -> Any:
    """`arithmetic.round_to_words` on x86, for an even number of registers."""

    def emit(_: Any, builder: Any, floats: Any, integers: Any) -> Any:
        pairs = zip(*(split(builder, each, ISA.lanes) for each in (floats, integers)), strict=True)
        rounded = barrier(builder, [builder.add(_round(builder, x), more) for x, more in pairs])
        packed = _narrow(builder, "packssdw", 16, rounded)
        return concatenate(builder, [_put_in_order(builder, each, 2) for each in packed])

    return primitive(Vector(int16, steps.lanes), (steps, added), emit)


@intrinsic
def round_by_packing(_: Any, steps: Any, zero_point: Any) -> Any:
    """`arithmetic.round_to_bytes` on x86, for a multiple of four registers."""

    def emit(_: Any, builder: Any, floats: Any, zeros: Any) -> Any:
        rounded = barrier(builder, [_round(builder, x) for x in split(builder, floats, ISA.lanes)])
        pairs = zip(
            _narrow(builder, "packssdw", 16, rounded),
            _narrow(builder, "packssdw", 16, split(builder, zeros, ISA.lanes)),
            strict=True,
        )
        add = f"llvm.sadd.sat.v{2 * ISA.lanes}i16"
        words = [call(builder, add, word.type, word, zero) for word, zero in pairs]
        packed = _narrow(builder, "packuswb", 8, words)
        return concatenate(builder, [_put_in_order(builder, each, 4) for each in packed])

    return primitive(Vector(uint8, steps.lanes), (steps, zero_point), emit)
