"""Moving runs of bytes whose length is a multiple of 16."""

from numba import uint8

from cugemm.kernels.cpu.target import inlined
from cugemm.kernels.cpu.vector import Vector, load, splat, store

BYTES = Vector(uint8, 16)
_DOUBLE = Vector(uint8, 32)


@inlined
def copy(target: int, source: int, size_bytes: int) -> None:
    """Any size is copied whole, and rounded up to 16 on both sides."""
    done = 0
    while done + 16 < size_bytes:
        store(target + done, load(_DOUBLE, source + done))
        done += 32
    if done < size_bytes:
        store(target + done, load(BYTES, source + done))


@inlined
def fill(target: int, value: int, size_bytes: int) -> None:
    done = 0
    while done < size_bytes:
        store(target + done, splat(BYTES, value))
        done += 16
