"""The records through which Python tells the CPU kernels what to do, and their scratch layout.

Addresses, sizes and strides are int64, and strides are in bytes. A stored value's type is given by
its size in bytes. A uint16 lies in memory as the int16 that is WORD_BIAS less, which is what the
dot products and the saturating conversions take.
"""

import numpy as np

from cugemm.kernels.cpu.isa import TILE_ROWS

WORD_BIAS = 32768


def _record(integers: str, floats: str = "") -> np.dtype:
    fields = [(name, "i8") for name in integers.split()] + [(name, "f4") for name in floats.split()]
    return np.dtype(fields, align=True)


# A step's `total` pixels, rows or tiles are cut at multiples of `grain` into near-equal `blocks` of
# at most `block_size`. Each block is done in `parts` of its channels, by calling
# `kernel(step, first, end, scratch)`. That ends in `finish(step, sums, pixels, count, channel)`.
# A step with a `gate` is skipped unless the byte there is `gate_value`. `other` is a third view,
# and `memories` lists the PORT records of whole tensors. `sample` counts within a batch's group.
STEP = _record(
    """
    kernel total grain blocks block_size parts part_table gate gate_value stage sample
    source source_stride source_size source_height source_width source_channels
    target target_stride target_size target_height target_width target_channels
    residual residual_stride residual_size other other_stride other_size memories
    finish finish_channels then_finish
    channel_table activation residual_first sums_are_floats needs_clamp
    kernel_height kernel_width stride_y stride_x dilation_y dilation_x pad_top pad_left pad_value
    depth pixel_bytes pointwise last_top last_left tap_offsets row_offsets pad_pixel byte_limit
    table rows columns weights block_height block_width staged_height staged_width row_step
    blocks_across offsets_offset values_offset links link_count link_offset
    port_channels port_channel_bytes port_pixel_bytes zero_point bins first_anchor
    axes shape tensors operands instructions
    """,
    "scale residual_scale residual_zero_point other_zero_point low high",
)

# The output channels that one register tile covers. `limit_N` is the largest activation for
# which N steps of vpmaddubsw provably stay within int16. `ahead` is the weights to prefetch.
PART = _record("channel channels weights word_weights limit_2 limit_4 ahead ahead_bytes")

# What a thread's scratch begins with. Unless `fresh`, it still holds what this block staged.
# `own_steps` are the records of a whole plan, in an arena that only this thread uses.
TASK = _record("sample part fresh picture own_steps")

# Where a register tile finds its bytes: corner + pixel * pixel_bytes + offsets[step].
TILE = _record("corner pixel_bytes offsets peak")

# A tensor's address for the first sample, and the distance to the next.
PORT = _record("address sample_bytes")

# A strided tensor within one of the step's `memories`. `strides` has an int64 for each axis.
TENSOR = _record("offset size strides")

# The 16 bytes at `offset` in a source pixel, shuffled by `indices`.
PIECE = np.dtype([("indices", "u1", 16), ("offset", "i4"), ("is_last", "i4")])

# Of an Elementwise. Its places are offsets in bytes: into the stage, or if negative into its
# constants. IN_REGISTERS is the last instruction's value, or a result that only the next one needs.
INSTRUCTION = _record("operation result a b c zero_point")
IN_REGISTERS = -1
QUANTIZE = -1  # an operation beside the plan's
TILE_ELEMENTS = 512

# What a picture adds. Rows from `tail_row` on are read from `tail`, a copy that may be overread.
# `top` to `columns` are those of a Letterbox, and a `table` of 0 leaves the pixels as they are.
# With `has_size`, it is as large as the input already.
PICTURE = _record(
    "pixels row_bytes tail_row tail top left height width rows columns has_size table kept",
    floats="logit_floor",
)
RESIZE_PIXELS = 8  # made at once, so `columns` is padded to a multiple

# `epoch` counts the passes made so far, and `begun` those of a call under way as well.
JOB = _record(
    "begun epoch steps step_count counters lanes scratch scratch_bytes picture pause stamp"
)

# The epilogue's numbers for 16 output channels.
CHANNELS = np.dtype(
    [
        ("scale", "f4", 16),
        ("bias", "f4", 16),
        ("inverse_step", "f4", 16),
        ("zero_point", "i4", 16),
        ("slope", "f4", 16),
    ]
)

CACHE_LINE_BYTES = 64
MAX_BLOCK_PIXELS = 120
MAX_BLOCK_TILES = 40
MAX_TILE_CHANNELS = 64
LINED_UP_PIXELS = 256  # of an input whose channels are last
MAX_SPARSE_PIXELS = 400
SAMPLED_PIXELS = 48  # that stand for a whole map, when its zeros are counted
LINE_CHANNELS = 64  # whose weights for one input fill a cache line

# One thread's scratch: its TASK, target pixel numbers, TILE records, sums, then what a step stages.
SUMS_ROW_BYTES = 16 * 4
SUMS_PLANE_BYTES = (MAX_BLOCK_PIXELS + 1) * SUMS_ROW_BYTES
PIXELS_OFFSET = CACHE_LINE_BYTES
TILES_OFFSET = PIXELS_OFFSET + 4 * 16 * (MAX_BLOCK_TILES + 1)
SUMS_OFFSET = TILES_OFFSET + MAX_BLOCK_PIXELS // TILE_ROWS * TILE.itemsize
STAGE_OFFSET = SUMS_OFFSET + MAX_TILE_CHANNELS // 16 * SUMS_PLANE_BYTES

WINOGRAD_PLANE_BYTES = 36 * SUMS_ROW_BYTES  # one tile's products for 16 channels

# Kernels may read, and ignore, this many pixels past the end of a map, and bytes past any tensor.
OVERREAD_PIXELS = 16
OVERREAD_BYTES = 256
