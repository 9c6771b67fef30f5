"""A convolution of a few pixels on several samples at once, so that its tiles are full.

It is `gemm`'s, with one block and this stage and finish. `links` has each sample's own record.
"""

from typing import Any

from cugemm.kernels.cpu import parameters
from cugemm.kernels.cpu.gemm import gather, widen_if_needed
from cugemm.kernels.cpu.isa import TILE_ROWS
from cugemm.kernels.cpu.memory import record_at
from cugemm.kernels.cpu.parameters import STAGE_OFFSET, SUMS_ROW_BYTES, TILES_OFFSET
from cugemm.kernels.cpu.target import STEP_RECORD, kernel
from cugemm.kernels.cpu.task import TILE, TILE_BYTES, finish, number_pixels

_STEP_BYTES = parameters.STEP.itemsize


@kernel
def stage(step: Any, first: int, count: int, scratch: int) -> None:
    each, depth, rows = step.target_height * step.target_width, step.depth, scratch + STAGE_OFFSET
    number_pixels(scratch, 0, each)
    for sample in range(step.link_count):
        own = record_at(STEP_RECORD, step.links + sample * _STEP_BYTES)
        gather(own, 0, 0, each, rows + sample * each * depth)
    for pixel in range(0, count, TILE_ROWS):
        tile = record_at(TILE, scratch + TILES_OFFSET + pixel // TILE_ROWS * TILE_BYTES)
        tile.corner, tile.pixel_bytes, tile.offsets = rows + pixel * depth, depth, step.row_offsets
        widen_if_needed(step, tile, pixel, scratch)


@kernel
def finish_each(step: Any, sums: int, pixels: int, count: int, channel: int) -> None:
    each = step.target_height * step.target_width
    for sample in range(step.link_count):
        own = record_at(STEP_RECORD, step.links + sample * _STEP_BYTES)
        finish(own, sums + sample * each * SUMS_ROW_BYTES, pixels, each, channel)
