"""Choosing a convolution's kernel and blocks, and packing its weights for them."""

from dataclasses import replace

import numpy as np

from cugemm.kernels.cpu import weights as analysis
from cugemm.kernels.cpu.isa import TILE_ROWS, InstructionSet
from cugemm.kernels.cpu.parameters import (
    CACHE_LINE_BYTES,
    MAX_BLOCK_PIXELS,
    MAX_BLOCK_TILES,
    WINOGRAD_PLANE_BYTES,
)
from cugemm.plan import (
    FLOAT32,
    UINT8,
    UINT16,
    Activation,
    Buffer,
    Conv,
    Epilogue,
    divide_up,
    round_up,
)
from cugemm.runtime.cpu.encoded import TYPE_NAMES, Encoded
from cugemm.runtime.cpu.epilogues import encode_epilogue, encode_window
from cugemm.runtime.cpu.gemm import cut_for_tiles, encode_gemm, encode_one_pixel, link_weights
from cugemm.runtime.cpu.rectangles import encode_shallow, is_shallow
from cugemm.runtime.cpu.sparse import encode_sparse, highest_density

# Measured on Zen 5.
_BLOCK_TILES = 25
_NEAR_WEIGHT_BYTES, _FAR_WEIGHT_BYTES = 280_000, 2_000_000
_BYTES_PER_CYCLE = 4  # from the last-level cache or from memory, when other programs share them
_LEAST_WINOGRAD_GAIN = 1.05  # for which to hold its weights
_WINOGRAD_SPEEDUP = 1.4, 3.2  # where bytes are multiplied twice as fast as words, and elsewhere


def encode_conv(step: Conv, isa: InstructionSet, lanes: int) -> list[Encoded]:
    if halves := _halves(step):
        return [record for half in halves for record in encode_conv(half, isa, lanes)]
    winograd = bool(isa.word_dot) and _suits_winograd(step, isa)
    if step.source.dtype == UINT16 and (winograd or not isa.word_dot or not _is_one_sum(step)):
        return _encode_byte_planes(step, isa, lanes)
    if is_shallow(step, isa):
        return [encode_shallow(step, isa, lanes)]
    dense = _encode_dense(step, isa, lanes)
    cycles = _winograd_cycles(step, isa) if winograd else _direct_cycles(step, isa)
    if density := highest_density(step, isa, lanes, cycles):
        return encode_sparse(step, isa, dense, density)
    return [dense]


def _halves(step: Conv) -> list[Conv]:
    """Two steps for a run of groups whose first 16 channels have no input in common with the rest.

    Lowering makes runs of 32 to fill a GPU's tile. Here that would double the multiplies.
    """
    weights, half = step.weights, step.source.channels // 2
    if len(weights) != 32 or half % 16:
        return []
    if weights[:16, ..., half:].any() or weights[16:, ..., :half].any():
        return []
    runs = ((slice(0, 16), slice(0, half)), (slice(16, 32), slice(half, 2 * half)))
    return [
        replace(
            step,
            source=step.source.part(read),
            target=step.target.part(written),
            weights=weights[written, ..., read].copy(),
            epilogue=step.epilogue.part(written),
        )
        for written, read in runs
    ]


def encode_for_stacking(step: Conv, isa: InstructionSet, records: list[Encoded]) -> Encoded | None:
    """The step as one matrix product, if it can be. That may be among the records that it has."""
    if step.source.is_thin or any("then_finish" in each.kernels for each in records):
        return None
    for each in records:
        if each.kernels.get("stage") == "gemm.stage" and each.views["target"] == step.target:
            return each
    encoded = _begin(step, lanes=1)
    encode_gemm(encoded, step, isa)
    link_weights([encoded])
    return encoded


def _begin(step: Conv, lanes: int) -> Encoded:
    encoded = Encoded("conv", lanes)
    encode_epilogue(encoded, step, float_sums=step.source.dtype == FLOAT32)
    encode_window(encoded, step)
    return encoded


def _encode_dense(step: Conv, isa: InstructionSet, lanes: int) -> Encoded:
    encoded, floats = _begin(step, lanes), step.source.dtype == FLOAT32
    one_pixel = step.is_pointwise and step.target.pixels == 1 and not step.source.is_thin
    if isa.word_dot and one_pixel and not floats:
        encode_one_pixel(encoded, step, isa)
    elif isa.word_dot and step.source.dtype == UINT8 and _suits_winograd(step, isa):
        _encode_winograd(encoded, step, isa)
    else:
        encode_gemm(encoded, step, isa)
    return encoded


def _is_one_sum(step: Conv) -> bool:
    """Whether one int32 sum of whole words is what joining the two bytes' sums would give.

    It is if float32 holds each of those exactly, and the total cannot overflow.
    """
    rows = step.weights.reshape(step.target.channels, -1)
    reach = 255 * np.stack([np.minimum(rows, 0), np.maximum(rows, 0)]).sum(axis=2, dtype=np.int64)
    low, high = reach + step.epilogue.sum_offset, reach + step.high_sum_offset
    return bool(np.abs([low, high]).max() <= 2**24 and np.abs(256 * high + low).max() < 2**31)


def _encode_byte_planes(step: Conv, isa: InstructionSet, lanes: int) -> list[Encoded]:
    """A uint16 source as two uint8 maps, each with a convolution of its own."""
    low, high = (Buffer(*step.source.shape, UINT8).view() for _ in range(2))
    split = Encoded("split", lanes, views={"source": step.source, "target": low, "other": high})
    pixels = step.source.pixels
    if step.source.is_thin:  # four pixels count as one
        pixels = divide_up(pixels, 4)
        split.set(source_stride=32, target_channels=16)
    split.cut("moves.split_words", pixels, MAX_BLOCK_PIXELS)

    offset, low_sums = step.epilogue.sum_offset, Buffer(*step.target.shape, FLOAT32).view()
    ones = np.ones(len(offset), np.float32)
    plain = Epilogue(offset, ones, 0 * ones, Activation.NONE, None, ones, 0 * offset)
    lower = replace(
        step, source=low, target=low_sums, pad_value=step.pad_value & 255, epilogue=plain
    )
    rule = replace(step.epilogue, sum_offset=step.high_sum_offset)
    upper = replace(step, source=high, pad_value=step.pad_value >> 8, epilogue=rule)
    first, second = _encode_dense(lower, isa, lanes), _encode_dense(upper, isa, lanes)
    second.views["other"] = low_sums
    then_finish = f"epilogue.to_{TYPE_NAMES[step.target.dtype]}"
    second.kernels.update(finish="epilogue.join_low_bytes", then_finish=then_finish)
    second.set(finish_channels=16, sums_are_floats=True, needs_clamp=True)
    second.label = f"twice {second.label}"
    return [split, first, second]


def _suits_winograd(step: Conv, isa: InstructionSet) -> bool:
    return (
        (step.kernel, step.stride, step.dilation) == ((3, 3), (1, 1), (1, 1))
        and not step.source.is_thin
        and step.source.dtype != FLOAT32
        and _LEAST_WINOGRAD_GAIN * _winograd_cycles(step, isa) < _direct_cycles(step, isa)
        and analysis.suits_winograd(step.weights)
    )


def _direct_cycles(step: Conv, isa: InstructionSet) -> float:
    return step.macs / (isa.lanes * (3 if isa.may_saturate else 8))


def _winograd_cycles(step: Conv, isa: InstructionSet) -> float:
    """On a small map, fetching its 8 times larger weights takes longer than it saves."""
    fetched_bytes = 8 * step.weights.size
    fetching = 0 if fetched_bytes < _NEAR_WEIGHT_BYTES else fetched_bytes / _BYTES_PER_CYCLE
    made_share = 16 * round_up(_tiles(step), 4) / step.target.pixels  # tiles overhang a small map
    return max(
        fetching, made_share * _direct_cycles(step, isa) / _WINOGRAD_SPEEDUP[isa.may_saturate]
    )


def _tiles(step: Conv) -> int:
    return divide_up(step.target.height, 4) * divide_up(step.target.width, 4)


def _encode_winograd(encoded: Encoded, step: Conv, isa: InstructionSet) -> None:
    channels, tiles = step.source.channels, _tiles(step)
    # Each block reads all the weights, so those that no nearby cache holds get larger blocks.
    most = MAX_BLOCK_TILES if 8 * step.weights.size > _FAR_WEIGHT_BYTES else _BLOCK_TILES
    # A shorter tile is a little slower, but may leave fewer of its rows idle.
    rows = 4 if 1.1 * round_up(tiles, 4) < round_up(tiles, TILE_ROWS) else TILE_ROWS
    kernel = "winograd.in_fours" if rows == 4 else "winograd.in_fives"
    _, block_size = encoded.cut(kernel, tiles, most, rows)

    transformed = encoded.allocate((step.target.channels, 36 * channels), np.int16)
    for run in cut_for_tiles(encoded, step, isa, channels // 2):
        analysis.winograd_weights(step.weights[run], transformed[run].reshape(6, 6, -1))
    parts, encoded.weights = encoded.parts, transformed
    parts["word_weights"] = transformed.ctypes.data + parts["channel"] * channels * 72

    offsets_then_zeros = np.pad(step.epilogue.sum_offset, (0, isa.tile_channels))
    encoded.set(table=encoded.keep(offsets_then_zeros))
    encoded.set(pad_pixel=encoded.keep(np.full(channels, step.pad_value, np.uint8)))
    widest = int(parts["channels"].max())
    tile_bytes = 72 * channels + CACHE_LINE_BYTES + widest // 16 * WINOGRAD_PLANE_BYTES
    encoded.staging_bytes = block_size * tile_bytes
    encoded.label = f"winograd_s16s16_{rows}x{widest}_{isa.name}"
