"""Helpers for writing LLVM IR inside Numba intrinsics."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import cgutils

INT32 = ir.IntType(32)

# Numba compiles for the machine it runs on, and would abort at another's instruction. So it sees
# ordinary calls under this prefix, which `undefer` turns into the real thing for the real target.
_DEFERRED = "cugemm.deferred."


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
    same = instruction(builder, f"asm.{constraints}.{kinds[0]}", result, *registers)
    return [builder.extract_value(same, i) for i in range(len(kinds))] if len(kinds) > 1 else [same]


def instruction(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Call an LLVM intrinsic that only the target may have."""
    llvm.add_symbol(_DEFERRED + name, 1)  # satisfies Numba's linker; that copy is never run
    return call(builder, _DEFERRED + name, result, *values)


def undefer(module_text: str) -> str:
    text = re.sub(rf'^declare .*@"{_DEFERRED}asm.*', "", module_text, flags=re.MULTILINE)
    text = re.sub(rf'@"{_DEFERRED}asm\.([^.]*)\.[^"]*"', r'asm sideeffect "", "\1"', text)
    return text.replace(_DEFERRED, "")


def split(builder: Any, value: Any, lanes: int) -> list[Any]:
    starts = range(0, value.type.count, lanes)
    return [shuffle(builder, value, value, range(start, start + lanes)) for start in starts]


def concatenate(builder: Any, parts: list[Any]) -> Any:
    """One vector from a power of two of them."""
    while len(parts) > 1:
        both = range(2 * parts[0].type.count)
        parts = [shuffle(builder, a, b, both) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def prefetch_line(builder: Any, address: Any, offset_bytes: int, level: int) -> None:
    """Ask for a line in the first- or second-level cache. A bad address is harmless."""
    at = pointer(builder, address, ir.IntType(8), offset_bytes)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), at, INT32(0), INT32(4 - level), INT32(1))
