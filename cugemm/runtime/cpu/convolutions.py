"""Choosing a convolution's kernel, or the several that do it together."""

from dataclasses import replace

import numpy as np

from cugemm.kernels.cpu.isa import InstructionSet
from cugemm.kernels.cpu.parameters import MAX_BLOCK_PIXELS
from cugemm.plan import FLOAT32, UINT8, UINT16, Activation, Buffer, Conv, Epilogue, divide_up
from cugemm.runtime.cpu.encoded import TYPE_NAMES, Encoded
from cugemm.runtime.cpu.epilogues import encode_epilogue, encode_window
from cugemm.runtime.cpu.gemm import direct_cycles, encode_gemm, encode_one_pixel, link_weights
from cugemm.runtime.cpu.rectangles import encode_shallow, is_shallow
from cugemm.runtime.cpu.sparse import encode_sparse, highest_density
from cugemm.runtime.cpu.winograd import encode_winograd, suits_winograd, winograd_cycles


def encode_conv(step: Conv, isa: InstructionSet, lanes: int) -> list[Encoded]:
    if halves := _halves(step):
        return [record for half in halves for record in encode_conv(half, isa, lanes)]
    winograd = suits_winograd(step, isa)
    if step.source.dtype == UINT16 and (winograd or not isa.word_dot or not _is_one_sum(step)):
        return _encode_byte_planes(step, isa, lanes, winograd)
    if is_shallow(step, isa):
        return [encode_shallow(step, isa, lanes)]
    dense = _encode_dense(step, isa, lanes, winograd)
    cycles = winograd_cycles(step, isa) if winograd else direct_cycles(step, isa)
    if density := highest_density(step, isa, lanes, cycles):
        return encode_sparse(step, isa, dense, density)
    return [dense]


def _halves(step: Conv) -> list[Conv]:
    """Two steps for a run of groups whose first 16 channels have no input in common with the rest.

    Lowering makes runs of 32 to fill a GPU's tile. Here that would double the multiplies.
    """
    weights, half = step.weights, step.source.channels // 2
    if len(weights) != 32 or half % 16:
        return []
    if weights[:16, ..., half:].any() or weights[16:, ..., :half].any():
        return []
    runs = ((slice(0, 16), slice(0, half)), (slice(16, 32), slice(half, 2 * half)))
    return [
        replace(
            step,
            source=step.source.part(read),
            target=step.target.part(written),
            weights=weights[written, ..., read].copy(),
            epilogue=step.epilogue.part(written),
        )
        for written, read in runs
    ]


def encode_for_stacking(step: Conv, isa: InstructionSet, records: list[Encoded]) -> Encoded | None:
    """The step as one matrix product, if it can be. That may be among the records that it has."""
    if step.source.is_thin or any("then_finish" in each.kernels for each in records):
        return None
    for each in records:
        if each.kernels.get("stage") == "gemm.stage" and each.views["target"] == step.target:
            return each
    encoded = _begin(step, lanes=1)
    encode_gemm(encoded, step, isa)
    link_weights([encoded])
    return encoded


def _begin(step: Conv, lanes: int) -> Encoded:
    encoded = Encoded("conv", lanes)
    encode_epilogue(encoded, step, float_sums=step.source.dtype == FLOAT32)
    encode_window(encoded, step)
    return encoded


def _encode_dense(step: Conv, isa: InstructionSet, lanes: int, winograd: bool) -> Encoded:
    encoded, floats = _begin(step, lanes), step.source.dtype == FLOAT32
    one_pixel = step.is_pointwise and step.target.pixels == 1 and not step.source.is_thin
    if isa.word_dot and one_pixel and not floats:
        encode_one_pixel(encoded, step, isa)
    elif winograd:
        encode_winograd(encoded, step, isa)
    else:
        encode_gemm(encoded, step, isa)
    return encoded


def _is_one_sum(step: Conv) -> bool:
    """Whether one int32 sum of whole words is what joining the two bytes' sums would give.

    It is if float32 holds each of those exactly, and the total cannot overflow.
    """
    rows = step.weights.reshape(step.target.channels, -1)
    reach = 255 * np.stack([np.minimum(rows, 0), np.maximum(rows, 0)]).sum(axis=2, dtype=np.int64)
    low, high = reach + step.epilogue.sum_offset, reach + step.high_sum_offset
    return bool(np.abs([low, high]).max() <= 2**24 and np.abs(256 * high + low).max() < 2**31)


def _encode_byte_planes(
    step: Conv, isa: InstructionSet, lanes: int, winograd: bool
) -> list[Encoded]:
    """A uint16 source as two uint8 maps, each with a convolution of its own."""
    low, high = (Buffer(*step.source.shape, UINT8).view() for _ in range(2))
    split = Encoded("split", lanes, views={"source": step.source, "target": low, "other": high})
    pixels = step.source.pixels
    if step.source.is_thin:  # four pixels count as one
        pixels = divide_up(pixels, 4)
        split.set(source_stride=32, target_channels=16)
    split.cut("moves.split_words", pixels, MAX_BLOCK_PIXELS)

    offset, low_sums = step.epilogue.sum_offset, Buffer(*step.target.shape, FLOAT32).view()
    ones = np.ones(len(offset), np.float32)
    plain = Epilogue(offset, ones, 0 * ones, Activation.NONE, None, ones, 0 * offset)
    lower = replace(
        step, source=low, target=low_sums, pad_value=step.pad_value & 255, epilogue=plain
    )
    rule = replace(step.epilogue, sum_offset=step.high_sum_offset)
    upper = replace(step, source=high, pad_value=step.pad_value >> 8, epilogue=rule)
    first, second = (_encode_dense(each, isa, lanes, winograd) for each in (lower, upper))
    second.views["other"] = low_sums
    then_finish = f"epilogue.to_{TYPE_NAMES[step.target.dtype]}"
    second.kernels.update(finish="epilogue.join_low_bytes", then_finish=then_finish)
    second.set(finish_channels=16, sums_are_floats=True, needs_clamp=True)
    second.label = f"twice {second.label}"
    return [split, first, second]
