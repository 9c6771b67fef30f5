"""What the steps that end in an epilogue have in common."""

import math

import numpy as np

from cugemm.kernels.cpu.parameters import CHANNELS
from cugemm.plan import (
    FLOAT32,
    AveragePool,
    Conv,
    Depthwise,
    Epilogue,
    EpilogueStep,
    MaxPool,
    Multiply,
    Rescale,
    Resize,
    largest_value,
)
from cugemm.runtime.cpu.encoded import TYPE_NAMES, Encoded, bias_of


def encode_epilogue(encoded: Encoded, step: EpilogueStep, *, float_sums: bool) -> None:
    """For a kernel that leaves its sums in the scratch."""
    encode_rule(encoded, step)
    encoded.kernels["finish"] = f"epilogue.to_{TYPE_NAMES[step.target.dtype]}"
    encoded.set(finish_channels=16, sums_are_floats=float_sums)


def encode_rule(encoded: Encoded, step: EpilogueStep) -> None:
    rule = step.epilogue
    table = encoded.allocate((step.target.channels // 16,), CHANNELS)
    for name in CHANNELS.names or ():
        if (values := getattr(rule, name)) is not None:
            table[name] = values.reshape(-1, 16)
    encoded.views.update(source=step.source, target=step.target)
    encoded.set(channel_table=table.ctypes.data)
    encoded.set(activation=rule.activation, low=rule.limits[0], high=rule.limits[1])
    encoded.set(needs_clamp=not _rounds_within_int32(rule, _largest_sum(step)))
    if added := rule.residual:
        encoded.views["residual"] = added.source
        encoded.set(residual_scale=added.scale, residual_first=added.before_activation)
        encoded.set(residual_zero_point=added.zero_point - bias_of(added.source.dtype))


def _largest_sum(step: EpilogueStep) -> float:
    if any(view.dtype == FLOAT32 for view in step.reads):
        return math.inf
    value = largest_value(step.source.dtype) + int(np.abs(step.epilogue.sum_offset).max())
    match step:
        case Rescale() | Resize():
            return value
        case Multiply(factor=factor):
            return value * largest_value(factor.source.dtype) * abs(factor.scale)
        case Depthwise():
            heaviest = np.abs(step.weights.astype(np.int32)).sum(axis=(0, 1)).max()
            return value + largest_value(step.source.dtype) * int(heaviest)
        case AveragePool():
            return 2**31 * float(np.abs(step.factors).max())
    return 2**31


def _rounds_within_int32(rule: Epilogue, largest_sum: float) -> bool:
    if largest_sum == math.inf:
        return False
    sizes = largest_sum * np.abs(rule.scale, dtype=np.float64) + np.abs(rule.bias) + 1
    if added := rule.residual:
        sizes += 65535 * abs(added.scale)
    if rule.slope is not None:
        sizes *= np.maximum(np.abs(rule.slope), 1)
    sizes = np.maximum(sizes, max(rule.limits[0], -rule.limits[1]))
    return bool((sizes * np.abs(rule.inverse_step)).max() < 2**30)


def sum_start(step: EpilogueStep, weight_sums: int | np.ndarray = 1) -> np.ndarray:
    """int32: the offset, and what sums lack because of the way that uint16 lies in memory."""
    lacking = bias_of(step.source.dtype) * np.asarray(weight_sums, np.int64)
    return (step.epilogue.sum_offset + lacking).astype(np.int32)


def encode_window(encoded: Encoded, step: Conv | Depthwise | AveragePool | MaxPool) -> None:
    encoded.set(kernel_height=step.kernel[0], kernel_width=step.kernel[1])
    encoded.set(stride_y=step.stride[0], stride_x=step.stride[1])
    encoded.set(pad_top=step.padding[0], pad_left=step.padding[1])
    if isinstance(step, Conv | Depthwise):
        encoded.set(dilation_y=step.dilation[0], dilation_x=step.dilation[1])
