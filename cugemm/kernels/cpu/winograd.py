"""Exact integer Winograd F(4x4, 3x3): 36 multiplies for 16 outputs, in place of 144.

Transformed inputs (at most 100 * 255) and weights (144 * 128) fit int16. The int32 result wraps,
but equals 576 times the sum modulo 2^32, so sums below 2^25 come back exactly.

Staged inputs are int16 [tile, 36, channel]; products are int32 [tile, channel // 16, 36, 16].
"""

from functools import partial
from typing import Any

from numba import int16, int32, int64, uint8

from cugemm.kernels.cpu.isa import TILE_ROWS
from cugemm.kernels.cpu.memory import load, record_at, store
from cugemm.kernels.cpu.parameters import (
    CACHE_LINE_BYTES,
    PIXELS_OFFSET,
    STAGE_OFFSET,
    SUMS_OFFSET,
    SUMS_ROW_BYTES,
    WINOGRAD_PLANE_BYTES,
)
from cugemm.kernels.cpu.target import ISA, inlined, kernel
from cugemm.kernels.cpu.task import BYTES, INTEGERS, TASK, finish, part_of, prepare_finish
from cugemm.kernels.cpu.tile import for_any_width, multiplier
from cugemm.kernels.cpu.vector import Vector, convert, if_greater, lane_numbers, splat

_LANES = ISA.lanes
_PRODUCTS = Vector(int32, _LANES)
_INPUTS = Vector(uint8, 2 * _LANES)  # one register, once widened
_ADDRESSES = Vector(int64, 8)
_PREFETCH_SHARE = 4  # each tile asks for this fraction of the next position's weights
_NINTH = pow(9, -1, 2**32)


@inlined
def _staged_tile_bytes(step: Any) -> int:
    # The extra line keeps the tiles that are multiplied together out of each other's cache sets.
    return 72 * step.source_channels + CACHE_LINE_BYTES


@inlined
def _spread(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any) -> tuple[Any, ...]:
    """B^T times six inputs."""
    near_even, near_odd = e - (c << 2), d - (b << 2)
    even, odd = e - c, d - b
    return (
        ((a - c) << 2) + even,
        near_even + near_odd,
        near_even - near_odd,
        even + (odd + odd),
        even - (odd + odd),
        (f - d) - (odd << 2),
    )


@inlined
def _widened(kind: Any, address: int, channel: int) -> Any:
    return convert(load(kind, load(int64, address) + channel), int16)


@inlined
def _spread_row(kind: Any, row: int, channel: int) -> tuple[Any, ...]:
    return _spread(
        _widened(kind, row, channel),
        _widened(kind, row + 8, channel),
        _widened(kind, row + 16, channel),
        _widened(kind, row + 24, channel),
        _widened(kind, row + 32, channel),
        _widened(kind, row + 40, channel),
    )


@inlined
def _store_column(target: int, stride: int, values: Any) -> None:
    for index in range(6):
        store(target + index * stride, values[index])


@inlined
def _transform_input(kind: Any, patch: int, channel: int, target: int, stride: int) -> None:
    """Some channels of one 6x6 patch, given as int64 [6, 8] addresses of its pixels."""
    a, b = _spread_row(kind, patch, channel), _spread_row(kind, patch + 64, channel)
    c, d = _spread_row(kind, patch + 128, channel), _spread_row(kind, patch + 192, channel)
    e, f = _spread_row(kind, patch + 256, channel), _spread_row(kind, patch + 320, channel)
    target, down = target + 2 * channel, 6 * stride
    _store_column(target, down, _spread(a[0], b[0], c[0], d[0], e[0], f[0]))
    _store_column(target + stride, down, _spread(a[1], b[1], c[1], d[1], e[1], f[1]))
    _store_column(target + 2 * stride, down, _spread(a[2], b[2], c[2], d[2], e[2], f[2]))
    _store_column(target + 3 * stride, down, _spread(a[3], b[3], c[3], d[3], e[3], f[3]))
    _store_column(target + 4 * stride, down, _spread(a[4], b[4], c[4], d[4], e[4], f[4]))
    _store_column(target + 5 * stride, down, _spread(a[5], b[5], c[5], d[5], e[5], f[5]))


@inlined
def _locate_patch(step: Any, top: int, left: int, patch: int) -> None:
    """Pixels outside the source all point at one that holds the padding."""
    width, stride = step.source_width, step.source_stride
    columns = lane_numbers(_ADDRESSES) * step.dilation_x + left
    padding, down = splat(_ADDRESSES, step.pad_pixel), step.dilation_y
    addresses = columns * stride + (step.source + top * width * stride)
    for row in range(6):
        inside = if_greater(0, columns, padding, if_greater(width, columns, addresses, padding))
        store(patch + 64 * row, inside if 0 <= top + row * down < step.source_height else padding)
        addresses = addresses + down * width * stride


@inlined
def _number_pixels(step: Any, y: int, x: int, pixels: int) -> None:
    height, width, places = step.target_height, step.target_width, lane_numbers(INTEGERS)
    rows, columns = (places >> 2) * step.dilation_y + y, (places & 3) * step.dilation_x + x
    numbers = if_greater(width, columns, rows * width + columns, -1)
    store(pixels, if_greater(height, rows, numbers, -1))


@inlined
def _tile_start(index: int, dilation: int) -> int:
    """A tile's outputs lie `dilation` apart, so that many tiles interleave."""
    return 4 * index - 3 * (index % dilation if dilation > 1 else 0)


@kernel
def _stage(step: Any, first: int, count: int, scratch: int) -> None:
    patches = scratch + SUMS_OFFSET
    row, column = divmod(first, step.blocks_across)
    for tile in range(count):
        y, x = _tile_start(row, step.dilation_y), _tile_start(column, step.dilation_x)
        _number_pixels(step, y, x, scratch + PIXELS_OFFSET + 64 * tile)
        _locate_patch(step, y - step.pad_top, x - step.pad_left, patches + 384 * tile)
        column += 1
        if column == step.blocks_across:
            row, column = row + 1, 0

    channels, tile_bytes = step.source_channels, _staged_tile_bytes(step)
    whole = channels & -(2 * _LANES)
    for tile in range(count):
        patch, target = patches + 384 * tile, scratch + STAGE_OFFSET + tile * tile_bytes
        for channel in range(0, whole, 2 * _LANES):
            _transform_input(_INPUTS, patch, channel, target, 2 * channels)
        if _LANES > 8 and whole < channels:
            _transform_input(BYTES, patch, whole, target, 2 * channels)


@inlined
def _collect(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any) -> tuple[Any, ...]:
    """A^T times six products. The last gets the 4 that its weights had no room for."""
    near_sum, near_gap, far_sum, far_gap = b + c, b - c, d + e, (d - e) << 1
    return (
        a + near_sum + far_sum,
        near_gap + far_gap,
        near_sum + (far_sum << 2),
        near_gap + ((far_gap + f) << 2),
    )


@inlined
def _collect_column(products: int, column: int) -> tuple[Any, ...]:
    at, down = products + column * SUMS_ROW_BYTES, 6 * SUMS_ROW_BYTES
    return _collect(
        load(_PRODUCTS, at),
        load(_PRODUCTS, at + down),
        load(_PRODUCTS, at + 2 * down),
        load(_PRODUCTS, at + 3 * down),
        load(_PRODUCTS, at + 4 * down),
        load(_PRODUCTS, at + 5 * down),
    )


@inlined
def _store_sums(sums: int, row: int, offset: Any, values: Any) -> None:
    for index in range(4):
        store(sums + (4 * row + index) * SUMS_ROW_BYTES, (values[index] * _NINTH >> 6) + offset)


@inlined
def _transform_output(products: int, offset: Any, sums: int) -> None:
    """One register of one tile's channels."""
    a, b = _collect_column(products, 0), _collect_column(products, 1)
    c, d = _collect_column(products, 2), _collect_column(products, 3)
    e, f = _collect_column(products, 4), _collect_column(products, 5)
    _store_sums(sums, 0, offset, _collect(a[0], b[0], c[0], d[0], e[0], f[0]))
    _store_sums(sums, 1, offset, _collect(a[1], b[1], c[1], d[1], e[1], f[1]))
    _store_sums(sums, 2, offset, _collect(a[2], b[2], c[2], d[2], e[2], f[2]))
    _store_sums(sums, 3, offset, _collect(a[3], b[3], c[3], d[3], e[3], f[3]))


def _products_maker(rows: int, channels: int) -> Any:
    product_bytes = channels // 16 * WINOGRAD_PLANE_BYTES
    multiply = multiplier(
        ISA.word_dot,
        channels,
        rows=rows,
        unroll=8,
        ahead_bytes=32 * channels // _PREFETCH_SHARE,
        sums_strides=(product_bytes, WINOGRAD_PLANE_BYTES),
    )

    @kernel
    def make_products(step: Any, weights: int, count: int, staged: int, products: int) -> None:
        depth_bytes, tile_bytes = 2 * step.source_channels, _staged_tile_bytes(step)
        zeros, weight_bytes = step.table + 4 * step.target_channels, depth_bytes * channels
        for _ in range(36):
            # These weights are 8 times the size of direct ones, and come from far away.
            ahead = weights + weight_bytes
            for tile in range(0, count, rows):
                source, sums = staged + tile * tile_bytes, products + tile * product_bytes
                multiply(source, tile_bytes, 0, depth_bytes, weights, ahead, zeros, sums)
                ahead += weight_bytes // _PREFETCH_SHARE
            staged += depth_bytes
            products += SUMS_ROW_BYTES
            weights += weight_bytes

    return make_products


@kernel
def _finish_products(step: Any, part: Any, count: int, products: int, scratch: int) -> None:
    sums, planes = scratch + SUMS_OFFSET, part.channels >> 4
    prepare_finish(step, part.channel, part.channels)
    for group in range(0, count, TILE_ROWS):
        tiles = min(TILE_ROWS, count - group)
        for plane in range(planes):
            channel = part.channel + 16 * plane
            for tile in range(tiles):
                source = products + ((group + tile) * planes + plane) * WINOGRAD_PLANE_BYTES
                target = sums + 16 * tile * SUMS_ROW_BYTES
                for within in range(0, SUMS_ROW_BYTES, 4 * _LANES):
                    offset = load(_PRODUCTS, step.table + 4 * channel + within)
                    _transform_output(source + within, offset, target + within)
            finish(step, sums, scratch + PIXELS_OFFSET + 64 * group, 16 * tiles, channel)


def _convolver(rows: int) -> Any:
    make_products = for_any_width(partial(_products_maker, rows), ISA.tile_channels)

    @kernel
    def convolve(step: Any, first: int, end: int, scratch: int) -> None:
        part, count, staged = part_of(scratch), end - first, scratch + STAGE_OFFSET
        if record_at(TASK, scratch).fresh:
            _stage(step, first, count, scratch)
        products = staged + step.block_size * _staged_tile_bytes(step)
        make_products(part.channels, step, part.word_weights, count, staged, products)
        _finish_products(step, part, count, products, scratch)

    return convolve


# By the number of tiles that are multiplied together.
in_fives, in_fours = _convolver(TILE_ROWS), _convolver(4)
