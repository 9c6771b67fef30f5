"""Choosing a tile from a layer's shape and the GPU alone.

The cost model counts work and divides it by nominal rates. None of its constants was measured on
a GPU: it ranks tiles, and its result is not a time to report. `cugemm sweep` measures.
"""

from functools import lru_cache
from math import prod

from cugemm.kernels.cuda.gpu import Gpu
from cugemm.kernels.cuda.tiles import BLOCKS, UNIT_BYTES, Layout, Shape, block_layouts, divide_up

_LAUNCH_CLOCKS = 3000
_LOAD_LATENCY_CLOCKS = 600
_BARRIER_CLOCKS = 50
_L2_BYTES_PER_CLOCK = 24  # for each multiprocessor, when all of them load
_EPILOGUE_CLOCKS_PER_VALUE = 0.18
_INSTRUCTIONS_PER_CLOCK = 2  # of whole warps: address arithmetic runs at half the issue rate
_HALF_SPEED_WARPS = 3  # with this many resident, a multiprocessor waits half of the time


def registers(layout: Layout) -> int:
    """An estimate for one thread, fitted to what NVRTC 13.0 allots on sm_75."""
    sums = layout.warp_pixels * layout.warp_channels // 32
    in_flight = 0 if layout.is_async or layout.slices == 1 else 4 * layout.turns
    return min(48 + sums + in_flight + layout.patch_turns, 255)


def _product_clocks(layout: Layout, gpu: Gpu, units: int, channels: int) -> float:
    """One block's products over `units` of depth: arithmetic, and reading shared memory."""
    block, engine = layout.tile.block, layout.shape.engine
    depth = units * (UNIT_BYTES if engine else UNIT_BYTES // 4)
    arithmetic = block.pixels * channels * depth / gpu.macs_per_clock(engine)
    rows = block.pixels * block.warps_n + channels * block.warps_m
    # ldmatrix delivers each unit once, and a plain load to four lanes or more.
    reading = rows * units * UNIT_BYTES * (1 if engine.is_mma else 2) / _shared_rate(gpu)
    return max(arithmetic, reading) + min(arithmetic, reading) / 4


def _shared_rate(gpu: Gpu) -> int:
    return 64 if gpu.capability == 75 else 128


def cost(layout: Layout, gpu: Gpu) -> float:
    """Modelled clocks from one launch to the next."""
    block, warps = layout.tile.block, layout.threads // 32
    slice_bytes = (layout.patch_units + layout.weight_units) * UNIT_BYTES
    products = _product_clocks(layout, gpu, layout.slice_units, block.channels)
    staging = slice_bytes / _shared_rate(gpu) * (1 if layout.is_async else 2)
    per_slice = max(products + staging, slice_bytes / _L2_BYTES_PER_CLOCK)
    set_up = (100 + (60 if layout.shape.is_thin else 25) * layout.patch_turns) * warps
    once = (
        set_up / _INSTRUCTIONS_PER_CLOCK
        + layout.constant_bytes / _L2_BYTES_PER_CLOCK
        + block.pixels * (block.channels + layout.next_channels) * _EPILOGUE_CLOCKS_PER_VALUE
    )
    if layout.next_channels:
        once += _product_clocks(layout, gpu, block.channels // UNIT_BYTES, layout.next_channels)

    blocks = divide_up(prod(layout.grid), gpu.multiprocessors)  # on the busiest multiprocessor
    room = gpu.resident_blocks(layout.threads, registers(layout), layout.shared_bytes)
    together = max(1, min(blocks, room))
    busy = blocks * (layout.slices * per_slice + once)
    busy *= 1 + _HALF_SPEED_WARPS / (together * warps)

    # Nothing hides the first slice's loads; later ones hide behind the products before them.
    ahead = max(layout.tile.buffers - 1, 1) if layout.is_async else 1
    uncovered = max(0, _LOAD_LATENCY_CLOCKS / ahead - together * products)
    barriers = _BARRIER_CLOCKS * (2 if layout.tile.buffers == 1 else 1)
    waiting = _LOAD_LATENCY_CLOCKS + slice_bytes / _L2_BYTES_PER_CLOCK
    waiting += (layout.slices - 1) * (uncovered + barriers)
    return _LAUNCH_CLOCKS + busy + waiting * (1 + (blocks / together - 1) / together)


def ranked(shape: Shape, gpu: Gpu) -> list[Layout]:
    """Each block's cheapest layout, cheapest first; then all the others, likewise."""
    firsts, others = [], []
    for block in BLOCKS:
        priced = [(cost(each, gpu), each.tile, each) for each in block_layouts(shape, block, gpu)]
        priced.sort()
        firsts += priced[:1]
        others += priced[1:]
    return [layout for _, _, layout in sorted(firsts) + sorted(others)]


@lru_cache(maxsize=4096)
def choose(shape: Shape, gpu: Gpu) -> Layout | None:
    """None only if the shape includes a next layer, and no block can hold both."""
    return next(iter(ranked(shape, gpu)), None)
