"""The records of a convolution that runs as a matrix product."""

from collections.abc import Sequence

import numpy as np

from cugemm.kernels.cpu.isa import TILE_ROWS, InstructionSet
from cugemm.kernels.cpu.parameters import LINE_CHANNELS, MAX_BLOCK_PIXELS
from cugemm.kernels.cpu.weights import activation_limits
from cugemm.kernels.packing import pack
from cugemm.plan import FLOAT32, UINT8, UINT16, Conv, View, divide_up
from cugemm.runtime.cpu.encoded import TYPE_NAMES, Encoded, pattern_of
from cugemm.runtime.cpu.epilogues import sum_start

# Measured on Zen 5, except the first, which is from Zen 3.
_BLOCK_BYTES = 12_000
_LEAST_BLOCK_PIXELS = 80
_LEAST_STEPS_FOR_WIDEST_TILE = 48  # after fewer, its 20 stores stall the next tile
_MOST_AHEAD_BYTES = 200_000
_LABELS = {UINT8: "u8s8", UINT16: "s16s16", FLOAT32: "f32"}


def direct_cycles(step: Conv, isa: InstructionSet) -> float:
    return step.macs / (isa.lanes * (3 if isa.may_saturate else 8))


def cut_for_tiles(encoded: Encoded, step: Conv, isa: InstructionSet, steps: int) -> list[slice]:
    """Cut the target's channels into parts, and return each one's."""
    most = isa.matmul_columns if step.source.dtype == FLOAT32 else isa.tile_channels
    if steps < _LEAST_STEPS_FOR_WIDEST_TILE:
        most = min(most, 48)
    parts = encoded.cut_channels(step.target.channels, most)
    return [slice(first, first + n) for first, n in parts[["channel", "channels"]].tolist()]


def encode_gemm(encoded: Encoded, step: Conv, isa: InstructionSet) -> None:
    dtype, weights = step.source.dtype, step.weights
    in_place = isa.byte_dot != "loops" or dtype != UINT8
    is_stem = step.source.is_thin and step.dilation[1] == 1 and not weights[..., 3].any()
    if is_stem and in_place and dtype != FLOAT32:
        _encode_stem(encoded, step, isa)
        return
    if dtype == UINT16:
        # Half of a group of 16 channels is a whole turn of the loop, and is often only filler.
        unused = 0 if step.source.is_thin or weights[..., -8:].any() else 8
        weights = weights[..., : step.source.channels - unused].astype(np.int16)
    matrix = weights.reshape(step.target.channels, -1)
    depth = matrix[0].nbytes
    most = min(max(_BLOCK_BYTES // depth, _LEAST_BLOCK_PIXELS), MAX_BLOCK_PIXELS)
    _, block_size = encoded.cut(f"gemm.on_{TYPE_NAMES[dtype]}", step.target.pixels, most, TILE_ROWS)
    _encode_weights(encoded, step, isa, matrix, dtype)
    _encode_patches(encoded, step, weights.shape[3] * dtype.itemsize, in_place=in_place)
    encoded.staging_bytes = block_size * depth + 256
    if _crowds_cache(step.target) and not (encoded.parts["channels"] % 32).any():
        encoded.kernels["finish"] = "epilogue.to_bytes_by_32"
        encoded.set(finish_channels=32)

    if isa.may_saturate and dtype == UINT8:
        parts, words = encoded.parts, encoded.keep(pack(matrix.astype(np.int16), 16, 2))
        parts["word_weights"] = words + parts["channel"] * depth * 2
        encoded.set(byte_limit=-1)
        if not step.source.is_thin:
            single, parts["limit_2"], parts["limit_4"] = activation_limits(matrix)
            encoded.set(byte_limit=int(single.min()))
        encoded.staging_bytes *= 3


def _crowds_cache(target: View) -> bool:
    """Whether a block's pixels share so few cache sets that each pass fetches them again."""
    return target.dtype == UINT8 and target.pixel_stride % 256 == 0


def _encode_weights(
    encoded: Encoded, step: Conv, isa: InstructionSet, matrix: np.ndarray, dtype: np.dtype
) -> None:
    """`dtype` is that of the activations as the tiles read them."""
    depth, packed = matrix[0].nbytes, encoded.allocate(matrix.shape, matrix.dtype)
    run = depth if (isa.byte_dot, dtype) == ("loops", UINT8) else 4 // dtype.itemsize
    for channels in cut_for_tiles(encoded, step, isa, depth // 4):
        tile = pack(matrix[channels], channels.stop - channels.start, run)
        packed[channels] = tile.reshape(-1, matrix.shape[1])
    encoded.parts["weights"] = packed.ctypes.data + encoded.parts["channel"] * depth
    encoded.weights = packed
    start = conv_start(step)
    if (isa.byte_dot, dtype) == ("sdot", UINT8):
        start = start + 128 * matrix.sum(axis=1, dtype=np.int32)
    encoded.set(depth=depth, table=encoded.keep(start))
    widest = encoded.parts["channels"].max()
    encoded.label = f"conv_{_LABELS[dtype]}_{TILE_ROWS}x{widest}_{isa.name}"


def conv_start(step: Conv) -> np.ndarray:
    """int32: what each channel's sum begins at."""
    if step.source.dtype != UINT16:
        return step.epilogue.sum_offset
    weight_sums = step.weights.sum(axis=(1, 2, 3), dtype=np.int64)
    return sum_start(step, weight_sums) + 256 * step.high_sum_offset


def _encode_patches(encoded: Encoded, step: Conv, pixel_bytes: int, *, in_place: bool) -> None:
    """Where each step's bytes are, and which tiles lie wholly inside the source."""
    source, (stride_x, pad_left) = step.source, (step.stride[1], step.padding[1])
    down, right = (np.arange(step.kernel[axis]) * step.dilation[axis] for axis in (0, 1))
    taps = (down[:, None] * source.width + right) * source.pixel_stride * source.dtype.itemsize
    offsets = (taps.reshape(-1, 1) + np.arange(0, pixel_bytes, 4)).astype(np.int32)
    last_left = min(source.width - 1 - right[-1], (step.target.width - 1) * stride_x - pad_left)
    encoded.kernels["stage"] = "gemm.stage"
    encoded.set(
        pixel_bytes=pixel_bytes,
        tap_offsets=encoded.keep(offsets),
        row_offsets=encoded.keep(np.arange(0, 4 * offsets.size, 4, dtype=np.int32)),
        pointwise=step.is_pointwise,
        last_top=source.height - 1 - down[-1] if in_place else -1,
        last_left=last_left - (TILE_ROWS - 1) * stride_x,
        pad_value=pattern_of(step.pad_value, source.dtype),
    )


def _encode_stem(encoded: Encoded, step: Conv, isa: InstructionSet) -> None:
    widens = isa.may_saturate and step.source.dtype == UINT8  # pictures span the whole byte
    dtype = UINT16 if widens else step.source.dtype
    height, width = step.target.shape[:2]
    across = divide_up(width, MAX_BLOCK_PIXELS)
    segment = divide_up(width, across * TILE_ROWS) * TILE_ROWS
    kernel, total = f"gemm.on_{TYPE_NAMES[dtype]}", height * across * segment
    _, block_size = encoded.cut(kernel, total, MAX_BLOCK_PIXELS, segment)

    rows = step.weights[..., :3].reshape(step.target.channels, step.kernel[0], -1)
    rows = np.pad(rows, [(0, 0), (0, 0), (0, -rows.shape[2] % (4 // dtype.itemsize))])
    rows = rows.astype(f"i{dtype.itemsize}")
    _encode_weights(encoded, step, isa, rows.reshape(len(rows), -1), dtype)

    staged_width = (segment - 1) * step.stride[1] + step.kernel[1]
    row_bytes = divide_up(3 * dtype.itemsize * staged_width, 64) * 64 + 64
    offsets = np.arange(step.kernel[0])[:, None] * row_bytes + np.arange(0, rows[0, 0].nbytes, 4)
    encoded.kernels["stage"] = "stem.stage"
    encoded.set(
        pixel_bytes=3 * dtype.itemsize,
        blocks_across=across,
        block_width=segment,
        staged_width=staged_width,
        row_step=row_bytes,
        tap_offsets=encoded.keep(offsets.astype(np.int32)),
        pad_value=step.pad_value * 0x10001 if widens else pattern_of(step.pad_value, dtype),
    )
    encoded.staging_bytes = block_size // segment * step.kernel[0] * row_bytes


def encode_one_pixel(encoded: Encoded, step: Conv, isa: InstructionSet) -> None:
    channels = step.target.channels
    encoded.cut("one_pixel.convolve", 1, 1)
    parts = encoded.cut_channels(channels, channels, LINE_CHANNELS)
    weights = encoded.keep(pack(step.weights.reshape(channels, -1), LINE_CHANNELS, 2))
    encoded.weights = encoded.arrays[-1]
    parts["weights"] = weights + parts["channel"] * step.source.channels
    encoded.set(table=encoded.keep(np.pad(conv_start(step), (0, LINE_CHANNELS))))
    encoded.staging_bytes = 2 * step.source.channels
    encoded.label = f"conv_s16s8_1x{LINE_CHANNELS}_{isa.name}"


def link_weights(encoded: Sequence[Encoded]) -> None:
    """Tell each part of a direct convolution which weights come after its own."""
    weighted = [(each, each.weights) for each in encoded if each.weights is not None]
    for (each, own), (_, following) in zip(weighted, weighted[1:] + weighted[:1], strict=True):
        parts = each.parts
        parts["ahead"] = [*parts["weights"][1:], following.ctypes.data]
        sizes = parts["channels"][1:] * own[0].nbytes
        parts["ahead_bytes"] = [*sizes, min(following.nbytes, _MOST_AHEAD_BYTES)]
