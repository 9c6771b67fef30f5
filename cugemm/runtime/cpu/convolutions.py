"""Choosing a convolution's kernel and blocks, and packing its weights for them."""

import numpy as np

from cugemm.kernels.cpu import weights as analysis
from cugemm.kernels.cpu.isa import TILE_ROWS, InstructionSet
from cugemm.kernels.cpu.parameters import (
    CACHE_LINE_BYTES,
    MAX_BLOCK_PIXELS,
    MAX_BLOCK_TILES,
    PART,
    WINOGRAD_PLANE_BYTES,
    Operation,
)
from cugemm.kernels.packing import pack
from cugemm.plan import Conv, divide_up
from cugemm.runtime.cpu.encoded import Encoded

# Measured on Zen 5, except the first, which is from Zen 3.
_GEMM_BLOCK_BYTES = 12_000
_LEAST_GEMM_BLOCK_PIXELS = 80
_WINOGRAD_BLOCK_BYTES = 480_000
_NEAR_WEIGHT_BYTES = 280_000
_BYTES_PER_CYCLE = 6  # from the last-level cache or from memory, when other programs share them
_LEAST_STEPS_FOR_WIDEST_TILE = 48  # after fewer, its 20 stores stall the next tile


def encode_conv(encoded: Encoded, step: Conv, isa: InstructionSet) -> None:
    if isa.word_dot and _winograd_pays(step, isa) and _suits_winograd(step):
        _encode_winograd(encoded, step, isa)
    else:
        _encode_gemm(encoded, step, isa)


def _cut_channels(
    encoded: Encoded, step: Conv, isa: InstructionSet, blocks: int, steps: int
) -> np.ndarray:
    """PART records for near-equal runs of the output channels, enough to occupy every lane."""
    most = (
        isa.tile_channels if steps >= _LEAST_STEPS_FOR_WIDEST_TILE else min(isa.tile_channels, 48)
    )
    planes, sharers = step.target.channels // 16, divide_up(encoded.lanes, blocks)
    count = min(planes, divide_up(divide_up(step.target.channels, most), sharers) * sharers)
    edges = np.arange(count + 1) * planes // count * 16
    parts = encoded.allocate((count,), PART)
    parts["channel"], parts["channels"] = edges[:-1], np.diff(edges)
    encoded.set(parts=count, part_table=parts.ctypes.data)
    return parts


def _runs(parts: np.ndarray) -> list[slice]:
    return [slice(first, first + n) for first, n in parts[["channel", "channels"]].tolist()]


def _encode_gemm(encoded: Encoded, step: Conv, isa: InstructionSet) -> None:
    matrix = step.weights.reshape(step.target.channels, -1)
    depth = matrix.shape[1]
    most = min(max(_GEMM_BLOCK_BYTES // depth, _LEAST_GEMM_BLOCK_PIXELS), MAX_BLOCK_PIXELS)
    blocks, block_size = encoded.cut(Operation.GEMM, step.target.pixels, most, TILE_ROWS)
    parts = _cut_channels(encoded, step, isa, blocks, depth // 4)

    packed = encoded.allocate(matrix.shape, np.int8)
    for run in _runs(parts):
        tile = pack(matrix[run], run.stop - run.start, depth if isa.byte_dot == "loops" else 4)
        packed[run] = tile.reshape(-1, depth)
    parts["weights"] = packed.ctypes.data + parts["channel"] * depth
    start = step.epilogue.sum_offset
    if isa.byte_dot == "sdot":
        start = start + 128 * matrix.sum(axis=1, dtype=np.int32)
    if isa.may_saturate:
        words = encoded.keep(pack(matrix.astype(np.int16), 16, 2))
        parts["word_weights"] = words + parts["channel"] * depth * 2
        encoded.set(byte_limit=-1)
        if not step.source.is_thin:
            single, parts["limit_2"], parts["limit_4"] = analysis.activation_limits(matrix)
            encoded.set(byte_limit=int(single.min()))

    _encode_patches(encoded, step, in_place=isa.byte_dot != "loops")
    encoded.set(depth=depth, table=encoded.keep(start))
    encoded.staging_bytes = (3 if isa.may_saturate else 1) * block_size * depth + 256
    encoded.kernel = f"conv_u8s8_{TILE_ROWS}x{parts['channels'].max()}_{isa.name}"


def _encode_patches(encoded: Encoded, step: Conv, *, in_place: bool) -> None:
    """Where each step's bytes are, and which tiles lie wholly inside the source."""
    source, (stride_x, pad_left) = step.source, (step.stride[1], step.padding[1])
    down, right = (np.arange(step.kernel[axis]) * step.dilation[axis] for axis in (0, 1))
    taps = (down[:, None] * source.width + right) * source.pixel_stride
    offsets = (taps.reshape(-1, 1) + np.arange(0, source.channels, 4)).astype(np.int32)
    last_left = min(source.width - 1 - right[-1], (step.target.width - 1) * stride_x - pad_left)
    encoded.set(
        tap_offsets=encoded.keep(offsets),
        row_offsets=encoded.keep(np.arange(0, 4 * offsets.size, 4, dtype=np.int32)),
        pointwise=step.is_pointwise,
        last_top=source.height - 1 - down[-1] if in_place else -1,
        last_left=last_left - (TILE_ROWS - 1) * stride_x,
        dilation_y=step.dilation[0],
        dilation_x=step.dilation[1],
        pad_value=step.pad_value,
    )


def _suits_winograd(step: Conv) -> bool:
    return (
        (step.kernel, step.stride, step.dilation) == ((3, 3), (1, 1), (1, 1))
        and not step.source.is_thin
        and analysis.suits_winograd(step.weights)
    )


def _winograd_pays(step: Conv, isa: InstructionSet) -> bool:
    """On a small map, fetching its 8 times larger weights takes longer than it saves."""
    macs_per_cycle = isa.lanes * (3 if isa.may_saturate else 8)
    direct_cycles = step.macs / macs_per_cycle
    fetched_bytes = 8 * step.weights.size
    return fetched_bytes < _NEAR_WEIGHT_BYTES or fetched_bytes / _BYTES_PER_CYCLE < direct_cycles


def _encode_winograd(encoded: Encoded, step: Conv, isa: InstructionSet) -> None:
    channels = step.source.channels
    tiles = divide_up(step.target.height, 4) * divide_up(step.target.width, 4)
    most = min(_WINOGRAD_BLOCK_BYTES // (72 * channels), MAX_BLOCK_TILES)
    blocks, block_size = encoded.cut(Operation.WINOGRAD, tiles, most, TILE_ROWS)
    parts = _cut_channels(encoded, step, isa, blocks, channels // 2)

    transformed = encoded.allocate((step.target.channels, 36 * channels), np.int16)
    for run in _runs(parts):
        analysis.winograd_weights(step.weights[run], transformed[run].reshape(6, 6, -1))
    parts["word_weights"] = transformed.ctypes.data + parts["channel"] * channels * 72

    offsets_then_zeros = np.pad(step.epilogue.sum_offset, (0, isa.tile_channels))
    encoded.set(table=encoded.keep(offsets_then_zeros))
    encoded.set(pad_pixel=encoded.keep(np.full(channels, step.pad_value, np.uint8)))
    widest = int(parts["channels"].max())
    tile_bytes = 72 * channels + CACHE_LINE_BYTES + widest // 16 * WINOGRAD_PLANE_BYTES
    encoded.staging_bytes = block_size * tile_bytes
    encoded.kernel = f"winograd_s16s16_{TILE_ROWS}x{widest}_{isa.name}"
