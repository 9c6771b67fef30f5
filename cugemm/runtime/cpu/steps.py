"""Turning a plan's steps into the kernels' records."""

import numpy as np

from cugemm.kernels.cpu.isa import InstructionSet
from cugemm.kernels.cpu.parameters import CHANNELS, MAX_BLOCK_PIXELS, Operation
from cugemm.plan import Conv, Decode, Emit, Epilogue, Ingest, MaxPool, Rescale, Step, Upsample
from cugemm.runtime.cpu.convolutions import encode_conv
from cugemm.runtime.cpu.encoded import Encoded

_INGEST_BLOCK_PIXELS = 8192
_DECODE_BLOCK_CELLS = 64
_BLOCK_ROWS = 2


def encode(step: Step, isa: InstructionSet, lanes: int) -> Encoded:
    encoded = Encoded(type(step).__name__.lower(), lanes)
    if isinstance(step, Conv | MaxPool):
        encoded.set(kernel_height=step.kernel[0], kernel_width=step.kernel[1])
        encoded.set(stride_y=step.stride[0], stride_x=step.stride[1])
        encoded.set(pad_top=step.padding[0], pad_left=step.padding[1])
    if isinstance(step, Conv | Rescale):
        _encode_epilogue(encoded, step)
    match step:
        case Conv():
            encode_conv(encoded, step, isa)
        case Rescale():
            encoded.cut(Operation.RESCALE, step.target.pixels, MAX_BLOCK_PIXELS)
            encoded.set(table=encoded.keep(step.epilogue.sum_offset))
        case MaxPool():
            encoded.cut(Operation.MAX_POOL, step.target.height, _BLOCK_ROWS)
            encoded.staging_bytes = step.source.width * step.source.channels
        case Upsample():
            encoded.cut(Operation.UPSAMPLE, step.target.height, _BLOCK_ROWS)
            encoded.set(stride_y=step.factor[0], stride_x=step.factor[1])
        case Ingest():
            encoded.cut(Operation.INGEST, step.target.pixels, _INGEST_BLOCK_PIXELS, grain=16)
            encoded.set(scale=step.inverse_step, zero_point=step.zero_point)
            encoded.staging_bytes = 4 * step.target.width + 64  # for the letterbox in its place
        case Decode():
            encoded.cut(Operation.DECODE, step.boxes.pixels, _DECODE_BLOCK_CELLS, grain=16)
            centres = np.indices(step.boxes.shape[:2], np.int32)[::-1].ravel()
            encoded.set(table=encoded.keep(np.pad(centres, (0, 16))))
            encoded.set(bins=step.bins, first_anchor=step.first_anchor, scale=step.stride)
            encoded.staging_bytes = 64 * max(step.boxes.channels, step.scores.channels)
        case Emit():
            encoded.cut(Operation.EMIT, step.source.pixels, MAX_BLOCK_PIXELS)
            encoded.set(table=encoded.keep(step.channels.astype(np.int32)))
            encoded.set(scale=step.scale, zero_point=step.zero_point)
    if isinstance(step, Ingest | Decode | Emit):
        channels, *plane = step.port.shape
        encoded.set(port_channels=channels, port_plane_bytes=4 * int(np.prod(plane)))
    return encoded


def _encode_epilogue(encoded: Encoded, step: Conv | Rescale) -> None:
    table = encoded.allocate((step.target.channels // 16,), CHANNELS)
    for name in CHANNELS.names or ():
        table[name] = getattr(step.epilogue, name).reshape(-1, 16)
    encoded.set(channel_table=table.ctypes.data, activation=step.epilogue.activation)
    encoded.set(may_pass_int32=_most_steps(step.epilogue) >= 2**30)
    if residual := step.epilogue.residual:
        encoded.set(residual_scale=residual.scale, residual_zero_point=residual.zero_point)


def _most_steps(rule: Epilogue) -> float:
    """A bound on the size of what is rounded, for any int32 sum."""
    added = 255 * abs(rule.residual.scale) if rule.residual else 0
    sizes = 2**31 * np.abs(rule.scale, dtype=np.float64) + np.abs(rule.bias) + added + 1
    return (sizes * np.abs(rule.inverse_step)).max()
