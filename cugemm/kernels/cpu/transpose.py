"""Between a cell in each vector and a cell in each lane."""

from typing import Any

from numba import float32

from cugemm.kernels.cpu.memory import load, prefetch, store
from cugemm.kernels.cpu.target import inlined
from cugemm.kernels.cpu.vector import Vector, join, picker

_FOUR = Vector(float32, 4)
_zip_low, _zip_high = (
    picker([lane + start for start in range(0, 16, 4) for lane in (i, 16 + i, i + 1, 17 + i)])
    for i in (0, 2)
)


@inlined
def _every_fourth_cell(at: int, stride: int) -> Any:
    low = join(load(_FOUR, at), load(_FOUR, at + 4 * stride))
    return join(low, join(load(_FOUR, at + 8 * stride), load(_FOUR, at + 12 * stride)))


@inlined
def transpose(source: int, stride: int, channels: int, target: int) -> None:
    """float32 [16 cells, channels] to [channels, 16 cells], in 4x4 squares."""
    for channel in range(0, channels, 4):
        for line in range(4):  # an equal share of the next cells
            prefetch(source + 16 * stride + 64 * (channel + line))
        at, row = source + 4 * channel, target + 64 * channel
        a, b = _every_fourth_cell(at, stride), _every_fourth_cell(at + stride, stride)
        c = _every_fourth_cell(at + 2 * stride, stride)
        d = _every_fourth_cell(at + 3 * stride, stride)
        even, odd = _zip_low(a, c), _zip_low(b, d)
        store(row, _zip_low(even, odd))
        store(row + 64, _zip_high(even, odd))
        even, odd = _zip_high(a, c), _zip_high(b, d)
        store(row + 128, _zip_low(even, odd))
        store(row + 192, _zip_high(even, odd))
