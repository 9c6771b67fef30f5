"""What a step's kernel finds through its scratch, and how it hands its sums to the epilogue."""

from typing import Any

import numba
from numba import float32, int16, int32, int64, uint8

from cugemm.kernels.cpu import parameters
from cugemm.kernels.cpu.atomics import call_kernel
from cugemm.kernels.cpu.memory import load, prefetch, record_at, store
from cugemm.kernels.cpu.parameters import PIXELS_OFFSET
from cugemm.kernels.cpu.target import inlined
from cugemm.kernels.cpu.vector import Vector, convert, if_greater, lane_numbers

TASK, PART, TILE, PICTURE, _PORT = (
    numba.from_dtype(getattr(parameters, name))
    for name in ("TASK", "PART", "TILE", "PICTURE", "PORT")
)
TILE_BYTES = parameters.TILE.itemsize
_CHANNELS_BYTES = parameters.CHANNELS.itemsize
BYTES, WORDS, INTEGERS, FLOATS = (Vector(element, 16) for element in (uint8, int16, int32, float32))


@inlined
def part_of(scratch: int) -> Any:
    return record_at(PART, record_at(TASK, scratch).part)


@inlined
def picture_of(scratch: int) -> Any:
    return record_at(PICTURE, record_at(TASK, scratch).picture)


@inlined
def memory_address(step: Any, index: int, scratch: int) -> int:
    """Of one of the step's whole tensors, for the current sample."""
    port = record_at(_PORT, load(int64, step.memories + 8 * index))
    return port.address + record_at(TASK, scratch).sample * port.sample_bytes


@inlined
def load_integers(address: int, size: int) -> Any:
    """16 stored bytes or words."""
    if size == 1:
        return convert(load(BYTES, address), int32)
    return convert(load(WORDS, address), int32)


@inlined
def load_floats(address: int, size: int) -> Any:
    """16 stored values of any type."""
    return load(FLOATS, address) if size == 4 else convert(load_integers(address, size), float32)


@inlined
def number_pixels(scratch: int, first: int, count: int) -> None:
    """Note that the block's sums belong to `count` consecutive target pixels."""
    for start in range(0, count, 16):
        rows = lane_numbers(INTEGERS) + start
        store(scratch + PIXELS_OFFSET + 4 * start, if_greater(count, rows, rows + first, -1))


@inlined
def number_row(step: Any, y: int, x: int, count: int, pixels: int) -> None:
    """Likewise within one row, dropping those beyond its end. 16 more are dropped."""
    end, first = min(step.target_width, x + count), y * step.target_width
    for start in range(0, count + 16, 16):
        columns = lane_numbers(INTEGERS) + (x + start)
        store(pixels + 4 * start, if_greater(end, columns, columns + first, -1))


@inlined
def prepare_finish(step: Any, channel: int, channels: int) -> None:
    """Fetch the epilogue's numbers, which were last read an inference ago."""
    numbers = step.channel_table + (channel >> 4) * _CHANNELS_BYTES
    for at in range(numbers, numbers + (channels >> 4) * _CHANNELS_BYTES, 64):
        prefetch(at)


@inlined
def finish(step: Any, sums: int, pixels: int, count: int, channel: int) -> None:
    call_kernel(step.finish, (step, sums, pixels, count, channel))
