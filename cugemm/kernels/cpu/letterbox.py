"""A picture into the arena: the twin of kernels/letterbox.py, then the pixel table."""

from typing import Any

from numba import int32, uint8

from cugemm.kernels.cpu.memory import fill, gatherer, load, store, store_words
from cugemm.kernels.cpu.parameters import RESIZE_PIXELS, STAGE_OFFSET
from cugemm.kernels.cpu.target import inlined, kernel
from cugemm.kernels.cpu.vector import Vector, convert, picker, splat
from cugemm.kernels.letterbox import PAD_PIXEL

_WORDS = Vector(int32, 16)
_TAPS = Vector(int32, 4 * RESIZE_PIXELS)
_PIXELS = range(RESIZE_PIXELS)

# A pixel's right tap either follows its left one or has no weight, so one load gets both.
_gather_pairs = gatherer(Vector(uint8, 8), RESIZE_PIXELS, index_stride_bytes=16)
_left, _right = (picker([8 * x + at + c for x in _PIXELS for c in range(4)]) for at in (0, 3))
_left_weight, _right_weight = (
    picker([4 * x + at for x in _PIXELS for _ in range(4)]) for at in (2, 3)
)


@inlined
def _row_address(picture: Any, row: int) -> int:
    if row >= picture.tail_row:
        return picture.tail + (row - picture.tail_row) * picture.row_bytes
    return picture.pixels + row * picture.row_bytes


@inlined
def _blend(row: int, columns: int, weight: int) -> Any:
    """One source row's share of some pixels, four lanes to each."""
    pairs, taps = _gather_pairs(row, columns, 3), load(_TAPS, columns)
    left = convert(_left(pairs, pairs), int32) * _left_weight(taps, taps)
    right = convert(_right(pairs, pairs), int32) * _right_weight(taps, taps)
    return ((left + right) >> 4) * weight >> 16


@inlined
def _resize_row(picture: Any, taps: int, target: int) -> None:
    upper = _row_address(picture, load(int32, taps))
    lower = _row_address(picture, load(int32, taps + 4))
    upper_weight, lower_weight = load(int32, taps + 8), load(int32, taps + 12)
    columns = picture.columns
    for x in range(0, picture.width, RESIZE_PIXELS):
        total = _blend(upper, columns + 16 * x, upper_weight) + 2
        if lower_weight:
            total = total + _blend(lower, columns + 16 * x, lower_weight)
        store(target + 4 * x, convert(total >> 2, uint8))


@kernel
def letterbox(step: Any, picture: Any, y: int, scratch: int) -> None:
    """One target row, made in the scratch with four bytes to a pixel."""
    width, row, done = step.target_width, scratch + STAGE_OFFSET, 0
    if picture.top <= y < picture.top + picture.height:
        fill(row, PAD_PIXEL, 4 * picture.left)
        _resize_row(picture, picture.rows + 16 * (y - picture.top), row + 4 * picture.left)
        done = picture.left + picture.width
    fill(row + 4 * done, PAD_PIXEL, 4 * (width - done))
    table = picture.table
    if table:
        for pixel in range(row, row + 4 * width, 4):
            for channel in range(3):
                value = load(uint8, pixel + channel)
                store(pixel + channel, load(uint8, table + 256 * channel + value))

    stride, filler = step.target_stride, splat(_WORDS, step.zero_point * 0x01010101)
    for group in range(0, step.target_channels, 4):
        target = step.target + y * width * stride + group
        for x in range(0, width, 16):
            words = filler if group else load(_WORDS, row + 4 * x) & 0xFFFFFF | filler << 24
            store_words(target + x * stride, stride, words, min(16, width - x))
