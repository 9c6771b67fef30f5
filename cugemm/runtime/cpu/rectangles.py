"""Choosing the blocks of depthwise and shallow convolutions, and laying out their taps."""

import math

import numpy as np

from cugemm.kernels.cpu.isa import InstructionSet
from cugemm.plan import FLOAT32, UINT8, Conv, Depthwise, Pair, divide_up
from cugemm.runtime.cpu.encoded import TYPE_NAMES, Encoded, pattern_of
from cugemm.runtime.cpu.epilogues import encode_rule, encode_window, sum_start
from cugemm.runtime.cpu.gemm import conv_start

_LEAST_ROWS = 7  # in fewer, too much of what is staged is the rim
_WIDEST_GAP = 8  # likewise, between taps or pixels (an estimate)
# Measured on Zen 5.
_DEPTHWISE_PIXELS = 224
_BLOCK_BYTES = 24_000
_MOST_TAPS = 56


def encode_depthwise(encoded: Encoded, step: Depthwise, isa: InstructionSet) -> None:
    dtype = step.source.dtype
    if dtype == FLOAT32 or not isa.word_dot:
        kernel, lane_rows = "on_floats" if dtype == FLOAT32 else "on_integers", 1
    elif dtype == UINT8 and isa.has_exact_byte_dot:
        kernel, lane_rows = "in_fours", 4
    else:
        kernel, lane_rows = "in_pairs", 2
    weights = _lane_weights(step.weights, lane_rows)
    stride_y, tap_rows = step.stride[0], step.dilation[0] * lane_rows
    row_step = math.gcd(stride_y, tap_rows) if len(weights) > 1 else stride_y
    down = np.arange(len(weights)) * tap_rows // row_step
    pixel_bytes = 4 * min(step.target.channels, isa.run_channels)
    most = _DEPTHWISE_PIXELS * 64 // (pixel_bytes * step.stride[1])
    block, rows = _block_size(step, most, isa, encoded.lanes), (stride_y // row_step, down)
    taps = _encode_blocks(encoded, step, f"rectangles.depthwise_{kernel}", block, rows, pixel_bytes)
    start = sum_start(step, 0 if dtype == FLOAT32 else step.weights.sum((0, 1), dtype=np.int64))
    _encode_taps(encoded, step, isa, taps.ravel(), weights.reshape(taps.size, -1), start)
    padding = np.full(isa.run_channels, pattern_of(step.pad_value, dtype), np.int32)
    encoded.set(row_step=row_step, pad_pixel=encoded.keep(padding))


def _lane_weights(weights: np.ndarray, lane_rows: int) -> np.ndarray:
    """[rows / lane_rows, columns, c] of four bytes each."""
    if weights.dtype == FLOAT32:
        return weights
    wide = weights.astype(f"i{4 // lane_rows}")
    wide = np.pad(wide, [(0, -len(weights) % lane_rows), (0, 0), (0, 0)])
    return np.stack([wide[row::lane_rows] for row in range(lane_rows)], -1).view(np.int32)[..., 0]


def _dense_weights(step: Conv) -> np.ndarray:
    """[taps, n] of four bytes each."""
    wide = step.weights.astype(f"i{step.source.dtype.itemsize}")
    return wide.reshape(len(wide), -1).view(np.int32).T


def is_shallow(step: Conv, isa: InstructionSet) -> bool:
    """Whether a sum takes so few instructions that the epilogue is much of the work."""
    dtype = step.source.dtype
    has_dot = isa.has_exact_byte_dot if dtype == UINT8 else dtype != FLOAT32 and bool(isa.word_dot)
    return bool(
        has_dot
        and step.target.pixels >= isa.run_pixels
        and max(*step.dilation, *step.stride) <= _WIDEST_GAP
        # On wider kernels a stem saves taps by dropping a picture's fourth channel.
        and not (step.source.is_thin and step.kernel[1] > 3 and step.weights[..., 2].any())
        # Unless most of them are filler, more taps than this need no counting.
        and step.weights[0].size * dtype.itemsize <= 16 * _MOST_TAPS
        and np.count_nonzero(_dense_weights(step).any(axis=1)) <= _MOST_TAPS
    )


def encode_shallow(step: Conv, isa: InstructionSet, lanes: int) -> Encoded:
    source, target, run = step.source, step.target, isa.run_pixels
    size, kind = source.dtype.itemsize, TYPE_NAMES[source.dtype]
    encoded = Encoded(f"conv_{'u8s8' if size == 1 else 's16s16'}_{run}x16_{isa.name}", lanes)
    pixel_bytes = source.channels * size
    used_bytes = pixel_bytes * math.prod(step.stride) + target.channels * target.dtype.itemsize
    most = max(_BLOCK_BYTES // used_bytes, _LEAST_ROWS * run)
    if step.is_pointwise:
        encoded.cut(f"rectangles.pointwise_on_{kind}", target.pixels, most, run)
        corners = np.arange(run, dtype=np.int64) * source.pixel_stride * size
        encoded.set(pointwise=True, row_offsets=encoded.keep(corners))
        taps = np.zeros(1, np.int32)
    else:
        rows = (step.stride[0], np.arange(step.kernel[0]) * step.dilation[0])
        block, kernel = _block_size(step, most, isa, lanes), f"rectangles.shallow_on_{kind}"
        taps = _encode_blocks(encoded, step, kernel, block, rows, pixel_bytes)
        encoded.set(pad_value=pattern_of(step.pad_value, source.dtype))
    taps = (taps.reshape(-1, 1) + np.arange(0, pixel_bytes, 4)).ravel()
    _encode_taps(encoded, step, isa, taps, _dense_weights(step), conv_start(step))
    return encoded


def _block_size(step: Conv | Depthwise, most: int, isa: InstructionSet, lanes: int) -> Pair:
    """Near-equal rectangles of about `most` pixels, so as to stay in the first-level cache."""
    height, width = step.target.shape[:2]
    across = divide_up(width, max(most // min(height, _LEAST_ROWS), isa.run_pixels))
    if across > 1:
        width = divide_up(width, across * isa.run_pixels) * isa.run_pixels
    bands = divide_up(height, max(most // width, 1))
    if height >= _LEAST_ROWS * lanes:  # so that a thread has the band that it had a step ago
        bands = divide_up(bands, lanes) * lanes
    return divide_up(height, bands), width


def _encode_blocks(
    encoded: Encoded,
    step: Conv | Depthwise,
    kernel: str,
    block: Pair,
    staged_rows: tuple[int, np.ndarray],
    pixel_bytes: int,
) -> np.ndarray:
    """Returns the taps' offsets in the stage, by row and column.

    `staged_rows` has how far apart the target's rows are there, and the row of each tap.
    """
    (height, width), (apart, down) = block, staged_rows
    across = divide_up(step.target.width, width)
    encoded.cut(kernel, divide_up(step.target.height, height) * across, 1)
    encode_window(encoded, step)
    right = np.arange(step.kernel[1]) * step.dilation[1]
    rows, columns = np.arange(height) * apart, np.arange(width) * step.stride[1]
    staged_height, staged_width = rows[-1] + down[-1] + 1, columns[-1] + right[-1] + 1
    corners = pixel_bytes * (rows[:, None] * staged_width + columns).astype(np.int64).ravel()
    encoded.set(
        pixel_bytes=pixel_bytes,
        blocks_across=across,
        block_height=height,
        block_width=width,
        staged_height=staged_height,
        staged_width=staged_width,
        row_offsets=encoded.keep(np.pad(corners, (0, 8))),
    )
    encoded.staging_bytes = int(pixel_bytes * staged_height * staged_width) + 64
    return pixel_bytes * (down[:, None] * staged_width + right)


def _encode_taps(
    encoded: Encoded,
    step: Conv | Depthwise,
    isa: InstructionSet,
    offsets: np.ndarray,
    weights: np.ndarray,
    start: np.ndarray,
) -> None:
    """`weights` is [taps, channels]. Taps that only read filler channels are left out."""
    channels, keeps_all = step.target.channels, isinstance(step, Depthwise) or not weights.any()
    used = np.flatnonzero(weights.any(axis=1) | keeps_all)
    encode_rule(encoded, step)
    encoded.cut_channels(channels, channels, isa.run_channels)
    groups = np.split(weights[used], range(isa.run_channels, channels, isa.run_channels), axis=1)
    encoded.set(
        depth=len(used),
        tap_offsets=encoded.keep(offsets[used].astype(np.int32)),
        weights=encoded.keep(np.concatenate(groups, axis=None)),
        table=encoded.keep(start),
    )
