"""Turning a plan's steps into the kernels' records."""

import numpy as np

from cugemm import plan
from cugemm.kernels.cpu.isa import InstructionSet
from cugemm.kernels.cpu.parameters import LINED_UP_PIXELS, MAX_BLOCK_PIXELS, PIECE
from cugemm.plan import FLOAT32, Step, View
from cugemm.runtime.cpu import tensors
from cugemm.runtime.cpu.convolutions import encode_conv
from cugemm.runtime.cpu.encoded import TYPE_NAMES, Encoded, bias_of, pattern_of
from cugemm.runtime.cpu.epilogues import encode_rule, encode_window, sum_start
from cugemm.runtime.cpu.rectangles import encode_depthwise

_INGEST_BLOCK_PIXELS = 8192
_EMIT_BLOCK_PIXELS = 1024
_DECODE_BLOCK_CELLS = 64
_BLOCK_ROWS = 2
_RESIZE_BLOCK_ROWS = 16
_VALUES_BLOCK_BYTES = 32_000
_RUN_PIXELS = 8  # a multiple of every instruction set's


def encode(step: Step, isa: InstructionSet, lanes: int) -> list[Encoded]:
    """The records that do a step, in order."""
    if isinstance(step, plan.Conv):
        return encode_conv(step, isa, lanes)
    encoded = Encoded(type(step).__name__.lower(), lanes)
    match step:
        case plan.Depthwise():
            encode_depthwise(encoded, step, isa)
        case plan.Rescale() | plan.Multiply() | plan.AveragePool() | plan.Resize():
            _encode_values(encoded, step)
        case plan.Elementwise():
            tensors.encode_elementwise(encoded, step)
        case plan.Reduce() | plan.Softmax():
            tensors.encode_rows(encoded, step)
        case plan.MatMul():
            tensors.encode_matmul(encoded, step, isa)
        case plan.Ingest() | plan.Emit():
            _encode_tensor_port(encoded, step)
        case plan.Decode() | plan.DecodeAnchors():
            _encode_head(encoded, step)
        case _:
            _encode_move(encoded, step, isa)
    return [encoded]


def _strides_bytes(view: View) -> tuple[int, int]:
    """From row to row, and from pixel to pixel."""
    pixel_bytes = view.pixel_stride * view.dtype.itemsize
    return view.width * pixel_bytes, pixel_bytes


def _encode_values(
    encoded: Encoded, step: plan.Rescale | plan.Multiply | plan.AveragePool | plan.Resize
) -> None:
    encode_rule(encoded, step)
    kernel, terms = "values.rescale", 1
    match step:
        case plan.Multiply(factor=factor):
            kernel, encoded.views["other"] = "values.multiply", factor.source
            zero_point = factor.zero_point - bias_of(factor.source.dtype)
            encoded.set(scale=factor.scale, other_zero_point=zero_point)
            if factor.source.pixels > 1:
                pixels = np.arange(factor.source.pixels, dtype=np.int32)
                pixels = pixels.reshape(factor.source.shape[:2])
                pixels = np.broadcast_to(pixels, step.target.shape[:2]).ravel()
                encoded.set(columns=encoded.keep(np.pad(pixels, (0, _RUN_PIXELS))))
        case plan.AveragePool():
            kernel, terms = "values.average_pool", step.kernel[0] * step.kernel[1]
            encode_window(encoded, step)
            encoded.set(pad_value=step.pad_value - bias_of(step.source.dtype))
            encoded.set(weights=encoded.keep(step.factors))
        case plan.Resize():
            kernel = "values.resize"
            for name, stride in zip(("rows", "columns"), _strides_bytes(step.source), strict=True):
                taps = getattr(step, name)
                table = np.column_stack([taps.indices * stride, taps.shares.view(np.int32)])
                encoded.fields[name] = encoded.keep(table)
    if isinstance(step, plan.Resize):
        encoded.cut(kernel, step.target.height, _RESIZE_BLOCK_ROWS)
        encoded.staging_bytes = 64 * (2 * step.target.width + _RUN_PIXELS)
    else:
        pixel_bytes = sum(
            each.channels * each.dtype.itemsize for each in (*step.reads, step.target)
        )
        most = max(_VALUES_BLOCK_BYTES // pixel_bytes, 8 * _RUN_PIXELS)
        encoded.cut(kernel, step.target.pixels, most, _RUN_PIXELS)
        encoded.staging_bytes = 64 * _RUN_PIXELS
    encoded.cut_channels(step.target.channels, step.target.channels)
    encoded.set(table=encoded.keep(sum_start(step, terms)))


def _encode_move(encoded: Encoded, step: plan.MoveStep, isa: InstructionSet) -> None:
    source, target, size = step.source, step.target, step.source.dtype.itemsize
    encoded.views.update(source=source, target=target)
    encoded.set(pixel_bytes=target.channels * size)
    match step:
        case plan.MaxPool():
            encode_window(encoded, step)
            encoded.cut(f"moves.max_pool_{TYPE_NAMES[source.dtype]}", target.height, _BLOCK_ROWS)
            encoded.staging_bytes = source.width * source.channels * size
        case plan.Upsample():
            encoded.cut("moves.move_pixels", target.height, _BLOCK_ROWS)
            for axis, name in enumerate(("rows", "columns")):
                indices = np.arange(target.shape[axis], dtype=np.int32) // step.factor[axis]
                encoded.fields[name] = encoded.keep(indices * _strides_bytes(source)[axis])
        case plan.MovePixels():
            encoded.cut("moves.move_pixels", target.height, _BLOCK_ROWS)
            encoded.set(pad_value=pattern_of(step.fill, target.dtype))
            for name, stride in zip(("rows", "columns"), _strides_bytes(source), strict=True):
                indices, channels = getattr(step, name).T
                offsets = np.where(indices < 0, -1, indices * stride + channels * size)
                encoded.fields[name] = encoded.keep(offsets.astype(np.int32))
        case plan.MoveChannels():
            encoded.cut("moves.move_channels", target.pixels, MAX_BLOCK_PIXELS, isa.run_pixels)
            pieces = _pieces(step.channels[:, None] * size + np.arange(size))
            encoded.set(table=encoded.keep(pieces), depth=len(pieces))
        case plan.Lookup() if isa.word_dot:
            encoded.cut("moves.lookup", target.pixels, MAX_BLOCK_PIXELS, isa.run_pixels)
            rows = np.pad(step.table.reshape(2, 8, 16), [(0, 0), (1, 0), (0, 0)])
            encoded.set(table=encoded.keep(rows[:, 1:] ^ rows[:, :-1]))
        case plan.Lookup():
            encoded.cut("moves.lookup_one_by_one", target.pixels, MAX_BLOCK_PIXELS)
            encoded.set(table=encoded.keep(step.table))


def _pieces(source_bytes: np.ndarray) -> np.ndarray:
    """PIECE records, from where in a source pixel each byte of the target's comes."""
    pieces = []
    for wanted in source_bytes.reshape(-1, 16):
        missing = np.ones(16, bool)
        while missing.any():
            offset = wanted[missing].min()
            found = missing & (wanted < offset + 16)
            missing &= ~found
            pieces.append((np.where(found, wanted - offset, 128), offset, not missing.any()))
    return np.array(pieces, PIECE)


def _encode_tensor_port(encoded: Encoded, step: plan.Ingest | plan.Emit) -> None:
    if isinstance(step, plan.Ingest):
        view = encoded.views["target"] = step.target
        channels = step.channels
        encoded.cut(f"ingest.to_{TYPE_NAMES[view.dtype]}", view.pixels, _INGEST_BLOCK_PIXELS, 16)
        encoded.set(scale=step.inverse_step, zero_point=step.zero_point)
        affine = np.full((view.channels, 2), (1, -0.0), np.float32)  # which changes no value
        if step.affine is not None:
            affine[:channels] = step.affine.T
        encoded.set(table=encoded.keep(affine))
        encoded.staging_bytes = 4 * 4 * LINED_UP_PIXELS
    else:
        view = encoded.views["source"] = step.source
        channels = len(step.channels)
        is_planar = view.pixels > 1 and not step.channels_last
        kernel = "outputs.emit_planes" if is_planar else "outputs.emit_pixels"
        encoded.cut(kernel, view.pixels, _EMIT_BLOCK_PIXELS, 16)
        encoded.staging_bytes = 2 * 64 * view.channels
        encoded.set(table=encoded.keep(step.channels.astype(np.int32)))
        encoded.set(scale=step.scale, zero_point=step.zero_point - bias_of(view.dtype))
    channel_bytes, pixel_bytes = (4, 4 * channels) if step.channels_last else (4 * view.pixels, 4)
    encoded.memories.append(step.port)
    encoded.set(port_channels=channels)
    encoded.set(port_channel_bytes=channel_bytes, port_pixel_bytes=pixel_bytes)


def encode_letterbox(step: plan.Ingest, lanes: int) -> Encoded:
    """What takes the step's place when the input is a picture."""
    encoded, target = Encoded("letterbox", lanes, views={"target": step.target}), step.target
    encoded.cut("letterbox.letterbox", target.height, _INGEST_BLOCK_PIXELS // target.width)
    filler = pattern_of(step.zero_point, target.dtype)
    encoded.set(pad_value=filler, pad_pixel=encoded.keep(np.array([filler], np.int32)))
    encoded.staging_bytes = 4 * target.width + 64
    return encoded


def _encode_head(encoded: Encoded, step: plan.Decode | plan.DecodeAnchors) -> None:
    encoded.memories.append(step.port)
    encoded.set(first_anchor=step.first_anchor, scale=step.stride)
    if isinstance(step, plan.Decode):
        encoded.views.update(source=step.boxes, other=step.scores)
        encoded.cut("outputs.decode", step.boxes.pixels, _DECODE_BLOCK_CELLS, grain=16)
        centres = np.indices(step.boxes.shape[:2], np.int32)[::-1].ravel()
        encoded.set(table=encoded.keep(np.pad(centres, (0, 16))), bins=step.bins)
        encoded.set(port_channels=step.port.shape[0], port_channel_bytes=4 * step.port.shape[1])
        encoded.staging_bytes = 64 * max(step.boxes.channels, step.scores.channels)
    else:
        encoded.views["source"] = step.source
        encoded.cut("outputs.decode_anchors", step.source.pixels, _DECODE_BLOCK_CELLS)
        sizes = np.tile(step.sizes, 8).astype(FLOAT32)  # a vector for each
        encoded.set(table=encoded.keep(sizes), bins=len(sizes), port_channels=step.port.shape[1])
