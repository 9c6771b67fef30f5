"""What each step computes, on one sample: the specification that all kernels match to the byte.

Feature maps are [height, width, channels] arrays.
"""

from collections.abc import Iterator

import numpy as np

from cugemm.kernels import arithmetic
from cugemm.plan import UINT8, Conv, Decode, Emit, Ingest, MaxPool, Pair, Rescale, Upsample


def stored_input(step: Ingest, values: np.ndarray) -> np.ndarray:
    """float32 input values of any shape, as the step's target holds them."""
    if step.target.dtype != UINT8:
        return values
    return arithmetic.quantize(values, step.inverse_step, step.zero_point)


def ingest(step: Ingest, tensor: np.ndarray) -> np.ndarray:
    values = np.zeros(step.target.shape, np.float32)
    values[..., : len(tensor)] = tensor.transpose(1, 2, 0)
    return stored_input(step, values)


def _taps(
    step: Conv | MaxPool, source: np.ndarray, dilation: Pair, fill: float
) -> Iterator[tuple[Pair, np.ndarray]]:
    """For each position in the kernel, the source pixel that every target pixel sees there."""
    spans = [(step.target.shape[axis] - 1) * step.stride[axis] + 1 for axis in (0, 1)]
    reach = [spans[axis] + (step.kernel[axis] - 1) * dilation[axis] for axis in (0, 1)]
    pads = [(pad, max(0, reach[i] - pad - source.shape[i])) for i, pad in enumerate(step.padding)]
    padded = np.pad(source, [*pads, (0, 0)], constant_values=fill)
    for row, column in np.ndindex(step.kernel):
        shifted = padded[row * dilation[0] :, column * dilation[1] :]
        yield (row, column), shifted[: spans[0] : step.stride[0], : spans[1] : step.stride[1]]


def conv_sums(step: Conv, source: np.ndarray) -> np.ndarray:
    # float64 holds every int32 exactly, and unlike integers it has a fast matrix product.
    sums = np.zeros((step.target.pixels, step.target.channels))
    for (row, column), pixels in _taps(step, source, step.dilation, step.pad_value):
        weights = step.weights[:, row, column].astype(np.float64)
        sums += pixels.astype(np.float64).reshape(len(sums), -1) @ weights.T
    return sums.reshape(step.target.shape)


def epilogue(step: Conv | Rescale, sums: np.ndarray, residual: np.ndarray | None) -> np.ndarray:
    rule = step.epilogue
    values = arithmetic.fma((sums + rule.sum_offset).astype(np.float32), rule.scale, rule.bias)
    values = arithmetic.activate(values, rule.activation)
    if rule.residual is not None and residual is not None:
        centred = residual.astype(np.float32) - np.float32(rule.residual.zero_point)
        values = arithmetic.fma(centred, np.float32(rule.residual.scale), values)
    if step.target.dtype != UINT8:
        return values
    return arithmetic.quantize(values, rule.inverse_step, rule.zero_point)


def conv(step: Conv, source: np.ndarray, residual: np.ndarray | None = None) -> np.ndarray:
    return epilogue(step, conv_sums(step, source), residual)


def rescale(step: Rescale, source: np.ndarray, residual: np.ndarray | None = None) -> np.ndarray:
    return epilogue(step, source, residual)


def max_pool(step: MaxPool, source: np.ndarray) -> np.ndarray:
    lowest = 0 if source.dtype == UINT8 else -np.inf
    return np.max([pixels for _, pixels in _taps(step, source, (1, 1), lowest)], axis=0)


def upsample(step: Upsample, source: np.ndarray) -> np.ndarray:
    return source.repeat(step.factor[0], axis=0).repeat(step.factor[1], axis=1)


def decode(step: Decode, boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """[4 + classes, cells]: centre x, centre y, width, height in input pixels, then scores."""
    half = np.float32(0.5)
    logits = boxes[..., : 4 * step.bins].reshape(-1, 4, step.bins)
    distances = arithmetic.expected_bin(logits).T
    centres = np.indices(boxes.shape[:2], np.float32)[::-1].reshape(2, -1) + half
    near, far = centres - distances[:2], centres + distances[2:]
    cells = np.concatenate([(near + far) * half, far - near])
    classes = arithmetic.sigmoid(scores[..., : step.classes].reshape(-1, step.classes).T)
    return np.concatenate([cells * np.float32(step.stride), classes])


def emit(step: Emit, source: np.ndarray) -> np.ndarray:
    values = source[..., step.channels].transpose(2, 0, 1).astype(np.float32)
    return (values - np.float32(step.zero_point)) * np.float32(step.scale)
