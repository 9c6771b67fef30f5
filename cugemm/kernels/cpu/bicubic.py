"""An antialiased resize of RGB bytes: across, then down, in integers."""

from typing import Any

from numba import int32, uint8

from cugemm.kernels.cpu.memory import load, store
from cugemm.kernels.cpu.target import inlined, kernel
from cugemm.kernels.cpu.vector import Vector, convert, maximum, minimum, picker, splat

_BITS = 22  # after the weights' binary point
_FOUR_PIXELS, _FOUR_WEIGHTS, _FOUR_SUMS = Vector(uint8, 12), Vector(int32, 4), Vector(int32, 16)
_RUN, _RUN_SUMS = Vector(uint8, 32), Vector(int32, 32)

_widen = picker([3 * tap + min(channel, 2) for tap in range(4) for channel in range(4)])
_spread = picker([tap for tap in range(4) for _ in range(4)])
_even, _odd = (picker([8 * pair + at + c for pair in range(4) for c in range(4)]) for at in (0, 4))
_narrow = picker([4 * pixel + channel for pixel in range(4) for channel in range(3)])


@inlined
def _to_bytes(sums: Any) -> Any:
    return convert(minimum(maximum(sums + (1 << _BITS - 1) >> _BITS, 0), 255), uint8)


@inlined
def _products(row: int, record: int, tap: int) -> Any:
    pixels = load(_FOUR_PIXELS, row + 3 * (load(int32, record) + tap))
    weights = load(_FOUR_WEIGHTS, record + 4 + 4 * tap)
    return convert(_widen(pixels, pixels), int32) * _spread(weights, weights)


@inlined
def _add_pairs(first: Any, second: Any) -> Any:
    return _even(first, second) + _odd(first, second)


@inlined
def _across(row: int, table: int, taps: int, width: int, target: int) -> None:
    size = 4 + 4 * taps
    for x in range(0, width, 4):
        record = table + x * size
        a = b = c = d = splat(_FOUR_SUMS, 0)
        for tap in range(0, taps, 4):
            a = a + _products(row, record, tap)
            b = b + _products(row, record + size, tap)
            c = c + _products(row, record + 2 * size, tap)
            d = d + _products(row, record + 3 * size, tap)
        pixels = _to_bytes(_add_pairs(_add_pairs(a, b), _add_pairs(c, d)))
        store(target + 3 * x, _narrow(pixels, pixels))


@inlined
def _down(rows: int, row_bytes: int, weights: int, taps: int, target: int) -> None:
    for start in range(0, row_bytes, 32):
        sums = splat(_RUN_SUMS, 0)
        for tap in range(taps):
            values = convert(load(_RUN, rows + tap * row_bytes + start), int32)
            sums = sums + values * load(int32, weights + 4 * tap)
        store(target + start, _to_bytes(sums))


@kernel
def resize(
    source: int,
    source_row_bytes: int,
    columns: int,
    column_taps: int,
    rows: int,
    row_taps: int,
    between: int,
    target: int,
    height: int,
    width: int,
) -> None:
    """`columns` and `rows` hold, for each of the target's, its first tap and then its weights.

    `width` is a multiple of 32, and the taps of 4. `between` has room for the rows that are read.
    """
    row_bytes, size = 3 * width, 4 + 4 * row_taps
    first, end = load(int32, rows), load(int32, rows + (height - 1) * size) + row_taps
    for y in range(first, end):
        row = source + y * source_row_bytes
        _across(row, columns, column_taps, width, between + (y - first) * row_bytes)
    for y in range(height):
        record = rows + y * size
        top = between + (load(int32, record) - first) * row_bytes
        _down(top, row_bytes, record + 4, row_taps, target + y * row_bytes)
