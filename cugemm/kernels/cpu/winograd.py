"""Exact integer Winograd F(4x4, 3x3): 36 multiplies for 16 outputs, in place of 144.

Transformed inputs (at most 100 * 255) and weights (144 * 128) fit int16. The int32 result wraps,
but equals 576 times the sum modulo 2^32, so sums below 2^25 come back exactly.

Staged inputs are int16 [36, tile group, channel // 16, ROWS, 16]; products are int32
[36, tile, 16].
"""

from typing import Any

from numba import int16, int32

from cugemm.kernels.cpu.epilogue import finish
from cugemm.kernels.cpu.memory import BYTES, copy, fill
from cugemm.kernels.cpu.parameters import (
    PIXELS_OFFSET,
    STAGE_OFFSET,
    SUMS_OFFSET,
    SUMS_ROW_BYTES,
)
from cugemm.kernels.cpu.target import inlined, kernel
from cugemm.kernels.cpu.tile import ROWS, multiplier
from cugemm.kernels.cpu.vector import Vector, convert, load, store

_WORDS = Vector(int16, 16)
_HALF_ROW = Vector(int32, 8)
_NINTH = pow(9, -1, 2**32)
_CHUNK_BYTES = ROWS * 32
_multiply = multiplier("vpmaddwd", 16, unroll=8)


@inlined
def _block_tiles(step: Any, block: int) -> tuple[int, int]:
    first = block * step.block_size
    tiles = ((step.target_height + 3) >> 2) * ((step.target_width + 3) >> 2)
    return first, min(step.block_size, tiles - first)


@inlined
def _position_bytes(step: Any) -> int:
    # An odd number of cache lines keeps the 36 positions out of each other's cache sets.
    return (step.block_size * step.source_channels * 2 + 63) & ~63 | 64


@inlined
def _spread(target: int, stride: int, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any) -> None:
    """Store B^T times six inputs."""
    even, odd = e - (c << 2), d - (b << 2)
    store(target + stride, even + odd)
    store(target + 2 * stride, even - odd)
    even, odd = e - c, d - b
    store(target, ((a - c) << 2) + even)
    store(target + 3 * stride, even + (odd + odd))
    store(target + 4 * stride, even - (odd + odd))
    store(target + 5 * stride, (f - d) - (odd << 2))


@inlined
def _collect(source: int, stride: int) -> tuple[Any, Any, Any, Any]:
    """A^T times six products. The last gets the 4 that its weights had no room for."""
    b, c = load(_HALF_ROW, source + stride), load(_HALF_ROW, source + 2 * stride)
    d, e = load(_HALF_ROW, source + 3 * stride), load(_HALF_ROW, source + 4 * stride)
    near_sum, near_gap, far_sum, far_gap = b + c, b - c, d + e, (d - e) << 1
    return (
        load(_HALF_ROW, source) + near_sum + far_sum,
        near_gap + far_gap,
        near_sum + (far_sum << 2),
        near_gap + ((far_gap + load(_HALF_ROW, source + 5 * stride)) << 2),
    )


@inlined
def _widened(address: int) -> Any:
    return convert(load(BYTES, address), int16)


@inlined
def _transform_input(
    corner: int, row_bytes: int, stride: int, target: int, position_bytes: int, spare: int
) -> None:
    """One 6x6 patch of 16 channels."""
    for row in range(6):
        at = corner + row * row_bytes
        a, b, c = _widened(at), _widened(at + stride), _widened(at + 2 * stride)
        d, e, f = _widened(at + 3 * stride), _widened(at + 4 * stride), _widened(at + 5 * stride)
        _spread(spare + 32 * row, 192, a, b, c, d, e, f)
    for column in range(6):
        at = spare + 192 * column
        a, b, c = load(_WORDS, at), load(_WORDS, at + 32), load(_WORDS, at + 64)
        d, e, f = load(_WORDS, at + 96), load(_WORDS, at + 128), load(_WORDS, at + 160)
        _spread(target + column * position_bytes, 6 * position_bytes, a, b, c, d, e, f)


@kernel
def _copy_patch(step: Any, top: int, left: int, patch: int) -> None:
    channels, width = step.source_channels, step.source_width
    for y in range(top, top + 6):
        for x in range(left, left + 6):
            if 0 <= y < step.source_height and 0 <= x < width:
                copy(patch, step.source + (y * width + x) * step.source_stride, channels)
            else:
                fill(patch, step.pad_value, channels)
            patch += channels


@inlined
def _number_pixels(step: Any, y: int, x: int, pixels: int) -> None:
    height, width = step.target_height, step.target_width
    for row in range(y, y + 4):
        for column in range(x, x + 4):
            store(pixels, int32(row * width + column if row < height and column < width else -1))
            pixels += 4


@kernel
def stage(step: Any, block: int, scratch: int) -> None:
    first, count = _block_tiles(step, block)
    channels, position_bytes = step.source_channels, _position_bytes(step)
    staged = scratch + STAGE_OFFSET
    patch = staged + 36 * position_bytes
    y, x = divmod(4 * first, (step.target_width + 3) & ~3)
    y *= 4
    for tile in range(count):
        _number_pixels(step, y, x, scratch + PIXELS_OFFSET + 64 * tile)
        top, left = y - step.pad_top, x - step.pad_left
        if 0 <= top <= step.source_height - 6 and 0 <= left <= step.source_width - 6:
            stride, row_bytes = step.source_stride, step.source_width * step.source_stride
            corner = step.source + top * row_bytes + left * stride
        else:
            _copy_patch(step, top, left, patch)
            corner, stride, row_bytes = patch, channels, 6 * channels
        row = tile % ROWS
        target = staged + (tile - row) * channels * 2 + 32 * row
        for k in range(0, channels, 16):
            spare = scratch + SUMS_OFFSET
            _transform_input(corner + k, row_bytes, stride, target, position_bytes, spare)
            target += _CHUNK_BYTES
        x += 4
        if x >= step.target_width:
            y, x = y + 4, 0


@inlined
def _transform_output(
    products: int, position_bytes: int, offset: Any, sums: int, spare: int
) -> None:
    """One tile of 8 channels."""
    for column in range(6):
        a, b, c, d = _collect(products + column * position_bytes, 6 * position_bytes)
        store(spare + 32 * column, a)
        store(spare + 32 * column + 192, b)
        store(spare + 32 * column + 384, c)
        store(spare + 32 * column + 576, d)
    for row in range(4):
        a, b, c, d = _collect(spare + 192 * row, 32)
        at = sums + 4 * row * SUMS_ROW_BYTES
        store(at, (a * _NINTH >> 6) + offset)
        store(at + SUMS_ROW_BYTES, (b * _NINTH >> 6) + offset)
        store(at + 2 * SUMS_ROW_BYTES, (c * _NINTH >> 6) + offset)
        store(at + 3 * SUMS_ROW_BYTES, (d * _NINTH >> 6) + offset)


@kernel
def compute(step: Any, part: Any, block: int, scratch: int) -> None:
    _, count = _block_tiles(step, block)
    channels, staged_bytes = step.source_channels, _position_bytes(step)
    staged, weights = scratch + STAGE_OFFSET, part.word_weights
    products = staged + 36 * staged_bytes + 64 * channels
    product_bytes = step.block_size * SUMS_ROW_BYTES | 64
    zeros = step.table + 4 * step.target_channels
    for position in range(36):
        source, target = staged + position * staged_bytes, products + position * product_bytes
        for tile in range(0, count, ROWS):
            rows, sums = source + tile * channels * 2, target + tile * SUMS_ROW_BYTES
            _multiply(rows, 32, _CHUNK_BYTES, weights, channels >> 4, zeros, sums)
        weights += 32 * channels

    sums = scratch + SUMS_OFFSET
    spare = sums + 16 * ROWS * SUMS_ROW_BYTES
    for group in range(0, count, ROWS):
        tiles = min(ROWS, count - group)
        for half in range(2 * tiles):
            tile, within = half >> 1, 32 * (half & 1)
            offset = load(_HALF_ROW, step.table + 4 * part.channel + within)
            source = products + (group + tile) * SUMS_ROW_BYTES + within
            target = sums + 16 * tile * SUMS_ROW_BYTES + within
            _transform_output(source, product_bytes, offset, target, spare)
        finish(step, sums, scratch + PIXELS_OFFSET + 64 * group, 16 * tiles, part.channel)
