"""The one primitive that differs between instruction sets: a dot product into int32 lanes.

Each takes the builder, the running totals, and a list of (activations, weights) registers. A
lane of each holds four bytes or two words. All values are typed as int32 vectors.
"""

from collections.abc import Callable, Iterable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from cugemm.kernels.cpu.vector import INT32, call, shuffle

# Numba compiles for the machine it runs on, and would abort at another's instruction. So it sees
# ordinary calls under this prefix, which the build removes before compiling for the real target.
DEFERRED = "cugemm.deferred."

Operands = Iterable[tuple[Any, Any]]


def _instruction(builder: Any, name: str, result: Any, *values: Any) -> Any:
    llvm.add_symbol(DEFERRED + name, 1)  # satisfies Numba's linker; that copy is never run
    return call(builder, DEFERRED + name, result, *values)


def _as(builder: Any, bits: int, *values: Any) -> list[Any]:
    kind = ir.VectorType(ir.IntType(bits), values[0].type.count * 32 // bits)
    return [builder.bitcast(value, kind) for value in values]


def _pinned(builder: Any, total: Any) -> Any:
    """Keep LLVM from regrouping the additions, which needs more registers than AVX2 has."""
    return builder.asm(ir.FunctionType(total.type, [total.type]), "", "=x,0", [total], True)


def vpmaddwd(builder: Any, total: Any, operands: Operands) -> Any:
    """int16 by int16."""
    for pair in operands:
        words = _as(builder, 16, *pair)
        sums = _instruction(builder, "llvm.x86.avx2.pmadd.wd", total.type, *words)
        total = _pinned(builder, builder.add(total, sums))
    return total


def vpmaddubsw(builder: Any, total: Any, operands: Operands) -> Any:
    """uint8 by int8. Exact only if all the operands' products add up within int16."""
    words = ir.VectorType(ir.IntType(16), 16)
    partial = words(None)
    for pair in operands:
        sums = _instruction(builder, "llvm.x86.avx2.pmadd.ub.sw", words, *_as(builder, 8, *pair))
        partial = builder.add(partial, sums)
    return vpmaddwd(builder, total, [(builder.bitcast(partial, total.type), total.type(0x10001))])


def vpdpbusd(builder: Any, total: Any, operands: Operands) -> Any:
    """uint8 by int8."""
    name = f"llvm.x86.avx512.vpdpbusd.{32 * total.type.count}"
    for pair in operands:
        # LLVM 22 retyped these operands from int32 to bytes.
        values = _as(builder, 8 if llvm.llvm_version_info[0] >= 22 else 32, *pair)
        total = _instruction(builder, name, total.type, total, *values)
    return total


def sdot(builder: Any, total: Any, operands: Operands) -> Any:
    """(uint8 - 128) by int8: Arm has no mixed-sign form before i8mm. Packing adds the 128 back."""
    for pair in operands:
        activations, weights = _as(builder, 8, *pair)
        signed = builder.xor(activations, activations.type(-128))
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        total = _instruction(builder, name, total.type, total, weights, signed)
    return total


def portable(builder: Any, total: Any, operands: Operands) -> Any:
    """uint8 by int8, for any target."""
    wide = ir.VectorType(INT32, 4 * total.type.count)
    for pair in operands:
        activations, weights = _as(builder, 8, *pair)
        products = builder.mul(builder.zext(activations, wide), builder.sext(weights, wide))
        for byte in range(4):
            column = shuffle(builder, products, products, range(byte, wide.count, 4))
            total = builder.add(total, column)
    return total


DOTS: dict[str, Callable[[Any, Any, Operands], Any]] = {
    dot.__name__: dot for dot in (vpmaddwd, vpmaddubsw, vpdpbusd, sdot, portable)
}
