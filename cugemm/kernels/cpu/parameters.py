"""The records through which Python tells the CPU kernels what to do, and their scratch layout.

Addresses, sizes and strides are int64, and strides are in bytes.
"""

from enum import IntEnum

import numpy as np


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


# A step is `blocks` runs of `block_size` pixels, rows or tiles, each in `parts` of its channels.
STEP = _record(
    """
    operation blocks block_size parts
    source source_stride source_height source_width source_channels source_is_float
    target target_stride target_height target_width target_channels target_is_float
    kernel_height kernel_width stride_y stride_x dilation_y dilation_x pad_top pad_left pad_value
    depth in_place part_table byte_limit
    channel_table activation residual residual_stride
    port port_channels port_plane_bytes zero_point table
    scores scores_stride bins first_anchor
    """,
    "scale residual_scale residual_zero_point",
)

# The output channels that one register tile covers. `limit_N` is the largest activation for
# which N steps of vpmaddubsw provably stay within int16.
PART = _record("channel channels weights word_weights limit_2 limit_4")

# An input or output: its address for the first sample, and the distance to the next.
PORT = _record("address sample_bytes")

# What `detect` adds. The picture's fields are those of a Letterbox.
PICTURE = _record(
    "pixels row_bytes top left height width rows columns table kept", floats="logit_floor"
)

JOB = _record("steps step_count counters lanes scratch scratch_bytes picture pause stamp")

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
MAX_BLOCK_PIXELS = 640
MAX_BLOCK_TILES = MAX_BLOCK_PIXELS // 16

# One thread's scratch: target pixel numbers, tile peaks, sums, then whatever the step stages.
SUMS_ROW_BYTES = 16 * 4
SUMS_PLANE_BYTES = (MAX_BLOCK_PIXELS + 1) * SUMS_ROW_BYTES
PIXELS_OFFSET = 0
PEAKS_OFFSET = PIXELS_OFFSET + 4 * MAX_BLOCK_PIXELS + CACHE_LINE_BYTES
SUMS_OFFSET = PEAKS_OFFSET + MAX_BLOCK_PIXELS
STAGE_OFFSET = SUMS_OFFSET + 3 * SUMS_PLANE_BYTES

# Kernels may read, and ignore, this many pixels past the end of a buffer.
OVERREAD_PIXELS = 16
