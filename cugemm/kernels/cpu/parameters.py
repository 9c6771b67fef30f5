"""The records through which Python tells the CPU kernels what to do, and their scratch layout.

Addresses, sizes and strides are int64, and strides are in bytes.
"""

from enum import IntEnum

import numpy as np

from cugemm.kernels.cpu.isa import TILE_ROWS


class Operation(IntEnum):
    INGEST = 0
    LETTERBOX = 1
    GEMM = 2
    WINOGRAD = 3
    RESCALE = 4
    MAX_POOL = 5
    UPSAMPLE = 6
    DECODE = 7
    EMIT = 8


def _record(integers: str, floats: str = "") -> np.dtype:
    fields = [(name, "i8") for name in integers.split()] + [(name, "f4") for name in floats.split()]
    return np.dtype(fields, align=True)


# A step's `total` pixels, rows or tiles are cut at multiples of `grain` into near-equal `blocks` of
# at most `block_size`. Each block is done in `parts` of its channels.
STEP = _record(
    """
    operation total grain blocks block_size parts
    source source_stride source_height source_width source_channels source_is_float
    target target_stride target_height target_width target_channels target_is_float
    kernel_height kernel_width stride_y stride_x dilation_y dilation_x pad_top pad_left pad_value
    depth pointwise last_top last_left tap_offsets row_offsets pad_pixel part_table byte_limit
    channel_table activation may_pass_int32 residual residual_stride
    port port_channels port_plane_bytes zero_point table
    scores scores_stride bins first_anchor
    """,
    "scale residual_scale residual_zero_point",
)

# The output channels that one register tile covers. `limit_N` is the largest activation for
# which N steps of vpmaddubsw provably stay within int16.
PART = _record("channel channels weights word_weights limit_2 limit_4")

# Where a register tile finds its bytes: corner + pixel * pixel_bytes + offsets[step].
TILE = _record("corner pixel_bytes offsets peak")

# An input or output: its address for the first sample, and the distance to the next.
PORT = _record("address sample_bytes")

# What `detect` adds. Rows from `tail_row` on are read from `tail`, a copy that may be overread.
# `top` to `columns` are those of a Letterbox, and a `table` of 0 leaves the pixels as they are.
PICTURE = _record(
    "pixels row_bytes tail_row tail top left height width rows columns table kept",
    floats="logit_floor",
)
RESIZE_PIXELS = 8  # made at once, so `columns` is padded to a multiple

# `epoch` counts the passes made so far.
JOB = _record("epoch steps step_count counters lanes scratch scratch_bytes picture pause stamp")

# The epilogue's numbers for 16 output channels.
CHANNELS = np.dtype(
    [
        ("scale", "f4", 16),
        ("bias", "f4", 16),
        ("inverse_step", "f4", 16),
        ("zero_point", "i4", 16),
    ]
)

CACHE_LINE_BYTES = 64
MAX_BLOCK_PIXELS = 120
MAX_BLOCK_TILES = 25
MAX_TILE_CHANNELS = 64

# One thread's scratch: target pixel numbers, TILE records, sums, then whatever the step stages.
SUMS_ROW_BYTES = 16 * 4
SUMS_PLANE_BYTES = (MAX_BLOCK_PIXELS + 1) * SUMS_ROW_BYTES
PIXELS_OFFSET = 0
TILES_OFFSET = PIXELS_OFFSET + 4 * 16 * (MAX_BLOCK_TILES + 1)
SUMS_OFFSET = TILES_OFFSET + MAX_BLOCK_PIXELS // TILE_ROWS * TILE.itemsize
STAGE_OFFSET = SUMS_OFFSET + MAX_TILE_CHANNELS // 16 * SUMS_PLANE_BYTES

WINOGRAD_PLANE_BYTES = 36 * SUMS_ROW_BYTES  # one tile's products for 16 channels

# Kernels may read, and ignore, this many pixels past the end of a buffer.
OVERREAD_PIXELS = 16
