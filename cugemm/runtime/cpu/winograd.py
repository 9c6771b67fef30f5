"""Whether a 3x3 convolution gains from Winograd's transform, and its records if so."""

import numpy as np

from cugemm.kernels.cpu import weights as analysis
from cugemm.kernels.cpu.isa import TILE_ROWS, InstructionSet
from cugemm.kernels.cpu.parameters import CACHE_LINE_BYTES, MAX_BLOCK_TILES, WINOGRAD_PLANE_BYTES
from cugemm.plan import FLOAT32, Conv, round_up
from cugemm.runtime.cpu.encoded import Encoded
from cugemm.runtime.cpu.gemm import cut_for_tiles, direct_cycles

# Measured on Zen 5.
_BLOCK_TILES = 25
_NEAR_WEIGHT_BYTES, _FAR_WEIGHT_BYTES = 280_000, 2_000_000
_BYTES_PER_CYCLE = 4  # from the last-level cache or from memory, when other programs share them
_LEAST_GAIN = 1.05  # that is worth the memory for its weights
_SPEEDUP = 1.4, 3.2  # where bytes are multiplied twice as fast as words, and elsewhere


def suits_winograd(step: Conv, isa: InstructionSet) -> bool:
    return (
        bool(isa.word_dot)
        and (step.kernel, step.stride) == ((3, 3), (1, 1))
        and not step.source.is_thin
        and step.source.dtype != FLOAT32
        and _LEAST_GAIN * winograd_cycles(step, isa) < direct_cycles(step, isa)
        and analysis.suits_winograd(step.weights)
    )


def winograd_cycles(step: Conv, isa: InstructionSet) -> float:
    """On a small map, fetching its 8 times larger weights takes longer than it saves."""
    fetched_bytes = 8 * step.weights.size
    fetching = 0 if fetched_bytes < _NEAR_WEIGHT_BYTES else fetched_bytes / _BYTES_PER_CYCLE
    made_share = 16 * round_up(_tiles(step), 4) / step.target.pixels  # tiles overhang a small map
    return max(fetching, made_share * direct_cycles(step, isa) / _SPEEDUP[isa.may_saturate])


def _tiles_along(step: Conv, axis: int) -> int:
    whole, rest = divmod(step.target.shape[axis], 4 * step.dilation[axis])
    return whole * step.dilation[axis] + min(rest, step.dilation[axis])


def _tiles(step: Conv) -> int:
    return _tiles_along(step, 0) * _tiles_along(step, 1)


def encode_winograd(encoded: Encoded, step: Conv, isa: InstructionSet) -> None:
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
    encoded.set(table=encoded.keep(offsets_then_zeros), blocks_across=_tiles_along(step, 1))
    encoded.set(pad_pixel=encoded.keep(np.full(channels, step.pad_value, np.uint8)))
    widest = int(parts["channels"].max())
    tile_bytes = 72 * channels + CACHE_LINE_BYTES + widest // 16 * WINOGRAD_PLANE_BYTES
    encoded.staging_bytes = block_size * tile_bytes
    encoded.label = f"winograd_s16s16_{rows}x{widest}_{isa.name}"
