"""The one primitive that differs between instruction sets: a dot product into int32 lanes.

A `Dot` takes one pixel's running totals and, for each step, its activations and a register of
weights per total. A lane of those holds four bytes or two words; all are typed as int32 vectors.
"""

from collections.abc import Callable, Iterable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from cugemm.kernels.cpu.vector import barrier, call

# Numba compiles for the machine it runs on, and would abort at another's instruction. So it sees
# ordinary calls under this prefix, which the build removes before compiling for the real target.
DEFERRED = "cugemm.deferred."

Steps = Iterable[tuple[Any, list[Any]]]
Dot = Callable[[Any, list[Any], Steps], list[Any]]


def _instruction(builder: Any, name: str, result: Any, *values: Any) -> Any:
    llvm.add_symbol(DEFERRED + name, 1)  # satisfies Numba's linker; that copy is never run
    return call(builder, DEFERRED + name, result, *values)


def _as(builder: Any, bits: int, *values: Any) -> list[Any]:
    kind = ir.VectorType(ir.IntType(bits), values[0].type.count * 32 // bits)
    return [builder.bitcast(value, kind) for value in values]


def _each(dot: Callable[[Any, Any, Any, Any], Any]) -> Dot:
    """A dot product on a row of totals, from one on a single total."""

    def on_row(builder: Any, totals: list[Any], steps: Steps) -> list[Any]:
        for activations, weights in steps:
            pairs = zip(totals, weights, strict=True)
            totals = [dot(builder, total, activations, column) for total, column in pairs]
        return totals

    return on_row


def _vpmaddwd(builder: Any, total: Any, activations: Any, weights: Any) -> Any:
    """int16 by int16."""
    words = _as(builder, 16, activations, weights)
    sums = _instruction(builder, "llvm.x86.avx2.pmadd.wd", total.type, *words)
    # Left alone, LLVM regroups the additions, which takes more registers than AVX2 has.
    return barrier(builder, [builder.add(total, sums)])[0]


def _vpmaddubsw(builder: Any, totals: list[Any], steps: Steps) -> list[Any]:
    """uint8 by int8. Exact only if the products of all the steps add up within int16."""
    words = ir.VectorType(ir.IntType(16), 16)
    partials = [words(None)] * len(totals)
    for activations, weights in steps:
        for index, column in enumerate(weights):
            operands = _as(builder, 8, activations, column)
            sums = _instruction(builder, "llvm.x86.avx2.pmadd.ub.sw", words, *operands)
            partials[index] = builder.add(partials[index], sums)
        partials = barrier(builder, partials)
    ones = totals[0].type(0x10001)
    return [_vpmaddwd(builder, t, ones, part) for t, part in zip(totals, partials, strict=True)]


def _vpdpbusd(builder: Any, total: Any, activations: Any, weights: Any) -> Any:
    """uint8 by int8."""
    # LLVM 22 retyped these operands from int32 to bytes.
    operands = _as(builder, 8 if llvm.llvm_version_info[0] >= 22 else 32, activations, weights)
    name = f"llvm.x86.avx512.vpdpbusd.{32 * total.type.count}"
    return _instruction(builder, name, total.type, total, *operands)


def _sdot(builder: Any, total: Any, activations: Any, weights: Any) -> Any:
    """(uint8 - 128) by int8: Arm has no mixed-sign form before i8mm. Planning adds the 128 back."""
    unsigned, weights = _as(builder, 8, activations, weights)
    signed = builder.xor(unsigned, unsigned.type(-128))
    name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
    return _instruction(builder, name, total.type, total, weights, signed)


def _portable(builder: Any, total: Any, activations: Any, weights: Any) -> Any:
    """uint8 by int8, for any target."""
    for shift in (total.type(bits) for bits in (24, 16, 8, 0)):
        unsigned = builder.lshr(builder.shl(activations, shift), total.type(24))
        signed = builder.ashr(builder.shl(weights, shift), total.type(24))
        total = builder.add(total, builder.mul(unsigned, signed))
    return total


DOTS: dict[str, Dot] = {
    "vpmaddwd": _each(_vpmaddwd),
    "vpmaddubsw": _vpmaddubsw,
    "vpdpbusd": _each(_vpdpbusd),
    "sdot": _each(_sdot),
    "portable": _each(_portable),
}
