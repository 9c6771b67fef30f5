"""Turning a plan's steps into the kernels' records: which kernel, which blocks, which weights."""

from dataclasses import dataclass, field

import numpy as np

from cugemm.kernels.cpu import weights as analysis
from cugemm.kernels.cpu.isa import InstructionSet
from cugemm.kernels.cpu.parameters import (
    CACHE_LINE_BYTES,
    CHANNELS,
    MAX_BLOCK_PIXELS,
    MAX_BLOCK_TILES,
    PART,
    SUMS_ROW_BYTES,
    Operation,
)
from cugemm.kernels.packing import pack
from cugemm.plan import Conv, Decode, Emit, Ingest, MaxPool, Rescale, Step, Upsample

# Measured on Zen 3 (32 KiB of first-level and 512 KiB of second-level cache a core).
_GEMM_BLOCK_BYTES = 12_000
_GEMM_BLOCK_PIXELS = (40, 120)
_WINOGRAD_BLOCK_BYTES = 240_000
_WINOGRAD_BLOCK_TILES = 25
_PORT_BLOCK_PIXELS = 2048
_DECODE_BLOCK_CELLS = 64


def aligned_empty(shape: int | tuple[int, ...], dtype: type | np.dtype = np.uint8) -> np.ndarray:
    """An array that starts on a cache line, so that no vector in it straddles two."""
    size_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.empty(size_bytes + CACHE_LINE_BYTES, np.uint8)
    return raw[-raw.ctypes.data % CACHE_LINE_BYTES :][:size_bytes].view(dtype).reshape(shape)


def _ceil_div(total: int, size: int) -> int:
    return -(-total // size)


@dataclass
class Encoded:
    """A step's record, less the addresses in the arena, and the arrays that it points into."""

    kernel: str
    fields: dict[str, float] = field(default_factory=dict)
    arrays: list[np.ndarray] = field(default_factory=list)
    staging_bytes: int = 0

    def set(self, **fields: float) -> None:
        self.fields.update(fields)

    def keep(self, values: np.ndarray) -> int:
        """The address of an aligned copy that lives as long as this does."""
        self.arrays.append(aligned_empty(values.shape, values.dtype))
        self.arrays[-1][...] = values
        return self.arrays[-1].ctypes.data

    def cut(self, operation: Operation, total: int, block_size: int = 1, parts: int = 1) -> None:
        blocks = _ceil_div(total, block_size)
        self.set(operation=operation, blocks=blocks, block_size=block_size, parts=parts)


def encode(step: Step, isa: InstructionSet) -> Encoded:
    encoded = Encoded(type(step).__name__.lower())
    if isinstance(step, Conv | MaxPool):
        encoded.set(kernel_height=step.kernel[0], kernel_width=step.kernel[1])
        encoded.set(stride_y=step.stride[0], stride_x=step.stride[1])
        encoded.set(pad_top=step.padding[0], pad_left=step.padding[1])
    if isinstance(step, Conv | Rescale):
        _encode_epilogue(encoded, step)
    match step:
        case Conv() if isa.multiplies_words and _suits_winograd(step):
            _encode_winograd(encoded, step, isa)
        case Conv():
            _encode_gemm(encoded, step, isa)
        case Rescale():
            encoded.cut(Operation.RESCALE, _pixels(step.target.shape), _GEMM_BLOCK_PIXELS[1])
            encoded.set(table=encoded.keep(step.epilogue.sum_offset))
        case MaxPool():
            encoded.cut(Operation.MAX_POOL, step.target.height)
            encoded.staging_bytes = step.source.width * step.source.channels
        case Upsample():
            encoded.cut(Operation.UPSAMPLE, step.target.height)
            encoded.set(stride_y=step.factor[0], stride_x=step.factor[1])
        case Ingest():
            encoded.cut(Operation.INGEST, _pixels(step.target.shape), _PORT_BLOCK_PIXELS)
            encoded.set(scale=step.inverse_step, zero_point=step.zero_point)
        case Decode():
            cells = _pixels(step.boxes.shape)
            encoded.cut(Operation.DECODE, cells, _DECODE_BLOCK_CELLS)
            centres = np.indices(step.boxes.shape[:2], np.int32)[::-1].ravel()
            encoded.set(table=encoded.keep(np.pad(centres, (0, 16))), depth=cells)
            encoded.set(bins=step.bins, first_anchor=step.first_anchor, scale=step.stride)
            encoded.staging_bytes = 64 * max(step.boxes.channels, step.scores.channels)
        case Emit():
            encoded.cut(Operation.EMIT, _pixels(step.source.shape), _GEMM_BLOCK_PIXELS[1])
            encoded.set(table=encoded.keep(step.channels.astype(np.int32)))
            encoded.set(scale=step.scale, zero_point=step.zero_point)
    if isinstance(step, Ingest | Decode | Emit):
        channels, *plane = step.port.shape
        encoded.set(port_channels=channels, port_plane_bytes=4 * int(np.prod(plane)))
    return encoded


def _pixels(shape: tuple[int, ...]) -> int:
    return shape[0] * shape[1]


def _encode_epilogue(encoded: Encoded, step: Conv | Rescale) -> None:
    table = np.empty(step.target.channels // 16, CHANNELS)
    for name in CHANNELS.names or ():
        table[name] = getattr(step.epilogue, name).reshape(-1, 16)
    encoded.set(channel_table=encoded.keep(table), activation=step.epilogue.activation)
    if residual := step.epilogue.residual:
        encoded.set(residual_scale=residual.scale, residual_zero_point=residual.zero_point)


def _parts(channels: int, most: int) -> np.ndarray:
    """The output channels in near-equal runs of at most `most`."""
    parts = np.zeros(_ceil_div(channels, most), PART)
    edges = np.arange(len(parts) + 1) * (channels // 16) // len(parts) * 16
    parts["channel"], parts["channels"] = edges[:-1], np.diff(edges)
    return parts


def _even_block(total: int, most: int, rows: int) -> int:
    """A block size in whole register tiles, of about `most`, that leaves no small last block."""
    groups = _ceil_div(total, rows)
    return _ceil_div(groups, _ceil_div(groups, max(1, most // rows))) * rows


def _encode_gemm(encoded: Encoded, step: Conv, isa: InstructionSet) -> None:
    matrix = step.weights.reshape(step.target.channels, -1)
    depth = matrix.shape[1]
    parts = _parts(len(matrix), isa.tile_channels)
    packed = [
        pack(matrix[first : first + count], count, depth if isa.dot == "loops" else 4).ravel()
        for first, count in parts[["channel", "channels"]].tolist()
    ]
    parts["weights"] = encoded.keep(np.concatenate(packed)) + parts["channel"] * depth
    start = step.epilogue.sum_offset
    if isa.dot == "sdot":
        start = start + 128 * matrix.sum(axis=1, dtype=np.int32)
    if isa.multiplies_words:
        words = encoded.keep(pack(matrix.astype(np.int16), 16, 2))
        parts["word_weights"] = words + parts["channel"] * depth * 2
        encoded.set(byte_limit=-1)
        if depth % 16 == 0:
            single, parts["limit_2"], parts["limit_4"] = analysis.activation_limits(matrix)
            encoded.set(byte_limit=int(single.min()))

    pixels = _pixels(step.target.shape)
    most = min(int(np.clip(_GEMM_BLOCK_BYTES // depth, *_GEMM_BLOCK_PIXELS)), MAX_BLOCK_PIXELS)
    block = _even_block(pixels, most, isa.tile_rows)
    encoded.cut(Operation.GEMM, pixels, block, len(parts))
    pointwise = (step.kernel, step.stride, step.padding) == ((1, 1), (1, 1), (0, 0))
    encoded.set(in_place=pointwise and step.source.shape[:2] == step.target.shape[:2])
    encoded.set(depth=depth, dilation_y=step.dilation[0], dilation_x=step.dilation[1])
    encoded.set(pad_value=step.pad_value, part_table=encoded.keep(parts), table=encoded.keep(start))
    encoded.staging_bytes = 3 * block * depth + 256
    encoded.kernel = f"conv_u8s8_{isa.tile_rows}x{parts['channels'].max()}_{isa.name}"


def _winograd_tiles(step: Conv) -> int:
    return _ceil_div(step.target.height, 4) * _ceil_div(step.target.width, 4)


def _suits_winograd(step: Conv) -> bool:
    return (
        (step.kernel, step.stride, step.dilation) == ((3, 3), (1, 1), (1, 1))
        and not step.source.is_thin
        and analysis.suits_winograd(step.weights)
    )


def _encode_winograd(encoded: Encoded, step: Conv, isa: InstructionSet) -> None:
    channels, tiles = step.source.channels, _winograd_tiles(step)
    parts = _parts(step.target.channels, 16)
    transformed = aligned_empty((len(parts), 6, 6, channels * 16), np.int16)
    analysis.winograd_weights(step.weights, transformed)
    encoded.arrays.append(transformed)
    parts["word_weights"] = transformed.ctypes.data + parts["channel"] * channels * 72

    most = min(_WINOGRAD_BLOCK_BYTES // (72 * channels), _WINOGRAD_BLOCK_TILES, MAX_BLOCK_TILES)
    block = _even_block(tiles, most, isa.tile_rows)
    encoded.cut(Operation.WINOGRAD, tiles, block, len(parts))
    offsets_then_zeros = encoded.keep(np.pad(step.epilogue.sum_offset, (0, 16)))
    encoded.set(pad_value=step.pad_value, part_table=encoded.keep(parts), table=offsets_then_zeros)
    encoded.staging_bytes = 36 * (block * (2 * channels + SUMS_ROW_BYTES) + 256) + 64 * channels
    encoded.kernel = f"winograd_s16s16_{isa.tile_rows}x16_{isa.name}"
