"""The ways to cut a convolution into blocks, and the shared memory that each needs.

A unit is 16 bytes of one pixel. staging.cuh describes the slices and planes counted here.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from cugemm.kernels.cuda.gpu import Engine, Gpu
from cugemm.plan import Pair, divide_up, round_up

UNIT_BYTES = 16
TABLE_BYTES_PER_CHANNEL = 20
_BANK_UNITS = 8  # shared memory's 32 banks span this many units
# Odd counts and powers of two: for the others, no pitch keeps stores free of bank conflicts.
_PLANES = (1, 2, 3, 4, 5, 7, 8, 9, 11, 13, 15, 16)

# These bound a kernel's registers and code size. The tests check that nothing spills.
_MOST_UNITS_IN_FLIGHT = 14  # for each thread
_MOST_UNROLLED_MMAS = 640
_MOST_SHARED_BYTES = 100 * 1024
_MOST_ASYNC_BUFFERS = 3


class Block(NamedTuple):
    """A block's share of the output, and how its warps divide that."""

    pixels: int
    channels: int
    warps_m: int
    warps_n: int

    def __str__(self) -> str:
        return f"{self.pixels}x{self.channels}/{self.warps_m * self.warps_n}"


BLOCKS = (
    Block(16, 64, 1, 4),
    Block(16, 80, 1, 5),
    Block(32, 32, 2, 2),
    Block(32, 64, 2, 2),
    Block(32, 128, 2, 4),
    Block(64, 16, 4, 1),
    Block(64, 32, 4, 1),
    Block(64, 48, 4, 1),
    Block(64, 64, 2, 2),
    Block(64, 80, 4, 1),
    Block(64, 128, 2, 4),
    Block(128, 16, 4, 1),
    Block(128, 32, 4, 1),
    Block(128, 48, 4, 1),
    Block(128, 64, 2, 2),
    Block(128, 64, 4, 2),
    Block(128, 80, 4, 1),
    Block(128, 128, 2, 4),
    Block(256, 16, 4, 1),
    Block(256, 32, 4, 1),
    Block(256, 64, 4, 2),
)


@dataclass(frozen=True)
class Shape:
    """All that the choice of a tile depends on, other than the GPU."""

    engine: Engine
    batch: int
    size: Pair  # of the target
    channels: int  # of the target
    depth_units: int  # at one tap. A thin source's taps are whole kernel rows.
    taps: Pair
    stride: Pair
    dilation: Pair
    is_flat: bool = False  # a plain GEMM, whose pixels over the whole batch form one row
    is_thin: bool = False
    is_wide: bool = False  # its source is uint16, so `channels` counts two columns for each
    keeps_order: bool = False  # its floats are added tap by tap, as on a CPU
    upsampled_units: Pair = (0, 0)  # where in the depth a coarser map starts, and its length
    next_channels: int = 0  # of a 1x1 convolution in the same launch

    @property
    def mnk(self) -> tuple[int, int, int]:
        depth = self.taps[0] * self.taps[1] * self.depth_units * self.engine.unit_values
        return (self.batch * self.size[0] * self.size[1], self.channels, depth)


class Tile(NamedTuple):
    block: Block
    columns: int  # the block's pixels form rows of this length
    planes: int
    buffers: int
    walks_taps: bool  # one tap a slice, for windows too large to stage whole

    def __str__(self) -> str:
        """Such as `64x32/4 32B 8r 2b`: the block, bytes of depth a slice, rows, buffers."""
        pixels = self.block.pixels
        rows = f" {pixels // self.columns}r" if self.columns < pixels else ""
        walk = " taps" if self.walks_taps else ""
        return f"{self.block} {self.planes * UNIT_BYTES}B{rows} {self.buffers}b{walk}"


def _plane_residue(planes: int) -> int:
    """The plane pitch, modulo the banks, at which eight neighbouring threads' stores all differ."""
    return pow(planes, -1, _BANK_UNITS) if planes % 2 else max(_BANK_UNITS // planes, 1)


class Layout:
    """What follows from a tile on a shape: the kernel's constants, its grid and its memory."""

    def __init__(self, shape: Shape, tile: Tile, gpu: Gpu) -> None:
        self.shape, self.tile, self._gpu = shape, tile, gpu
        block = tile.block
        self.threads = 32 * block.warps_m * block.warps_n
        self.rows = block.pixels // tile.columns
        self.warp_pixels = block.pixels // block.warps_m
        self.warp_channels = block.channels // block.warps_n
        self.next_channels = round_up(shape.next_channels, 16 * block.warps_n)
        self.next_warp_channels = self.next_channels // block.warps_n
        # cp.async moves whole units, and a thin unit is gathered from four pixels.
        self.is_async = gpu.has_async_copies and not shape.is_thin

        self.window = (1, 1) if tile.walks_taps else shape.taps
        # Along an axis with one tap, the patch holds only the pixels that outputs see.
        self.stride = [shape.stride[axis] if self.window[axis] > 1 else 1 for axis in (0, 1)]
        self.dilation = [shape.dilation[axis] if self.window[axis] > 1 else 1 for axis in (0, 1)]
        self.patch_rows, self.patch_columns = (
            (side - 1) * self.stride[axis] + (self.window[axis] - 1) * self.dilation[axis] + 1
            for axis, side in enumerate((self.rows, tile.columns))
        )
        self.phase_pitch = divide_up(self.patch_columns, self.stride[1])
        self.row_pitch = self.phase_pitch * self.stride[1]
        slots = self.patch_rows * self.row_pitch
        self.plane_pitch = slots + (_plane_residue(tile.planes) - slots) % _BANK_UNITS
        # Half a warp hands over four pixels of two units at once.
        self.handover_pitch = block.pixels + _BANK_UNITS // 2

        self.slice_units = self.window[0] * self.window[1] * tile.planes
        self.slices = shape.taps[0] * shape.taps[1] * shape.depth_units // self.slice_units
        self.patch_units = slots * tile.planes
        # multiply.cuh sorts uint16 into low and high bytes, which share their weights.
        self.halves = 2 if shape.is_wide else 1
        self.product_units = self.window[0] * self.window[1] * divide_up(tile.planes, self.halves)
        self.weight_units = self.product_units * block.channels // self.halves
        self.constant_bytes = (block.channels + self.next_channels) * TABLE_BYTES_PER_CHANNEL
        self.constant_bytes += self.next_channels * block.channels

    @property
    def shared_bytes(self) -> int:
        buffer_units = self.plane_pitch * self.tile.planes + self.weight_units
        handover_bytes = self.handover_pitch * self.tile.block.channels if self.next_channels else 0
        buffers_bytes = self.tile.buffers * buffer_units * UNIT_BYTES
        return self.constant_bytes + max(buffers_bytes, handover_bytes)

    @property
    def patch_turns(self) -> int:
        return divide_up(self.patch_units, self.threads)

    @property
    def turns(self) -> int:
        """Units that each thread moves for one slice."""
        return self.patch_turns + divide_up(self.weight_units, self.threads)

    @property
    def slice_mmas(self) -> int:
        """One warp's products for one slice, counted as m8n8k16."""
        return self.product_units * self.warp_pixels * self.warp_channels // 64

    @property
    def shares_rows(self) -> bool:
        """Whether a warp loads each row of the patch once for all the window's rows."""
        return (
            self.shape.engine == Engine.M8N8K16
            and not self.shape.is_wide
            and self.tile.columns == 8
            and self.window[0] in (3, 5)
            and self.stride[0] == self.dilation[0] == 1
        )

    @property
    def registers(self) -> int:
        """Enough for one thread, going by what NVRTC 13.0 allots."""
        sums = self.warp_pixels * max(self.warp_channels, self.next_warp_channels) // 32
        in_flight = 0 if self.is_async else 4 * self.turns
        both = max(sums, in_flight) if self.slices == 1 else sums + in_flight
        operands = 0 if self.shape.engine.is_mma else 16 + self.warp_pixels
        operands += (self.halves - 1) * self.warp_pixels // 2
        return min((72 if self.is_async else 56) + both + operands + self.patch_turns, 255)

    @property
    def min_blocks(self) -> int:
        return max(1, self._gpu.resident_blocks(self.threads, self.registers, self.shared_bytes))

    @property
    def grid(self) -> tuple[int, int, int]:
        shape, block = self.shape, self.tile.block
        across_channels = divide_up(shape.channels, block.channels)
        if shape.is_flat:
            return (divide_up(shape.mnk[0], block.pixels), across_channels, 1)
        tiles = divide_up(shape.size[0], self.rows) * divide_up(shape.size[1], self.tile.columns)
        return (tiles, across_channels, shape.batch)

    def fits(self) -> bool:
        return (
            self.shared_bytes <= min(self._gpu.block_shared_bytes, _MOST_SHARED_BYTES)
            and self.turns <= _MOST_UNITS_IN_FLIGHT
            and (self.slice_mmas <= _MOST_UNROLLED_MMAS or not self.shape.engine.is_mma)
            and self.warp_pixels * self.next_warp_channels <= 32 * 80
        )


def block_layouts(shape: Shape, block: Block, gpu: Gpu) -> list[Layout]:
    """Every way in which this block can run the shape on this GPU."""
    if shape.next_channels and block.channels < shape.channels:
        return []
    if shape.is_wide and block.channels // block.warps_n % 32:  # a lane needs runs of eight
        return []
    # Eight pixels in a row, or a multiple, keep ldmatrix free of bank conflicts.
    widths = (block.pixels,) if shape.is_flat or shape.size[0] == 1 else (8, 16)
    depths = (shape.depth_units, *shape.upsampled_units)
    planes = [n for n in _PLANES if all(depth % n == 0 for depth in depths)]

    def layouts(walks_taps: bool) -> Iterator[Layout]:
        for columns, count in product(widths, planes):
            single = Layout(shape, Tile(block, columns, count, 1, walks_taps), gpu)
            interleaves = single.window != (1, 1) and single.slices > 1
            if not single.fits() or (shape.keeps_order and interleaves):
                continue
            # Registers hold the next slice on the way to a single buffer; cp.async needs a second.
            if single.slices == 1 or not single.is_async:
                yield single
            most_buffers = min(single.slices, _MOST_ASYNC_BUFFERS if single.is_async else 2)
            for buffers in range(2, most_buffers + 1):
                layout = Layout(shape, single.tile._replace(buffers=buffers), gpu)
                if layout.fits():
                    yield layout

    return list(layouts(walks_taps=False)) or list(layouts(walks_taps=True))
