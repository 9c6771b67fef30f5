"""Moving channels that lie far from zero, such as air pressure or a filter that is all bias.

A grid must hold zero, so they would waste it. Their readers add the distance back in their biases.
"""

from dataclasses import replace

import numpy as np

from cugemm.graph import layers
from cugemm.graph.layers import Layer, Network
from cugemm.plan import Activation
from cugemm.quantize.calibration import Calibration
from cugemm.quantize.gains import by_weight, input_with
from cugemm.quantize.statistics import Ranges

# A channel's distance from zero: for an input over its own range, else over its tensor's widest.
_FAR_INPUT, _FAR_RESULT = 4, 16
_IDENTITY_ABOVE = {
    Activation.RELU: 0,
    Activation.LEAKY: 0,
    Activation.HARD_SWISH: 3,
    Activation.SILU: 20,
}


def _shift_of(layer: Layer, ranges: Ranges) -> np.ndarray:
    low, high = ranges.low, ranges.high
    distance, width = np.maximum(low, -high), high - low
    if isinstance(layer, layers.Input):
        return np.where(distance > _FAR_INPUT * width, -(low + high) / 2, 0)
    if not isinstance(layer, layers.Arithmetic) or layer.has_residual or not width.any():
        return np.zeros_like(low)
    is_far = distance > _FAR_RESULT * width.max()
    if layer.activation == Activation.NONE:
        return np.where(is_far, -(low + high) / 2, 0)
    lowest = _IDENTITY_ABOVE.get(layer.activation, np.inf) + 2 * width
    return np.where(is_far & (low > lowest), lowest - low, 0)


def _undoes_shift(layer: Layer, name: str) -> bool:
    if name in layer.inputs[1:]:
        return False
    if isinstance(layer, layers.Conv):  # padding would no longer stand for zeros
        return not any(layer.window.pads) and layer.window.auto_pad == "NOTSET"
    return isinstance(layer, layers.Rescale)


def _with_shift(layer: Layer, name: str, shift: np.ndarray) -> Layer:
    match layer:
        case layers.Input() if layer.output == name:
            return input_with(layer, np.ones_like(shift), shift)
        case layers.Arithmetic() if layer.output == name:
            added = shift
        case layers.Conv() if name in layer.inputs:
            added = -(layer.weights * by_weight(layer, shift)).sum(axis=(1, 2, 3))
        case layers.Rescale() if name in layer.inputs:
            added = -layer.scale * shift
        case _:
            return layer
    return replace(layer, bias=(layer.bias + added).astype(np.float32))


def centred(network: Network, found: Calibration) -> Network:
    """A float network with the same results. `found` is changed to describe it."""
    shifted = network.layers
    for writer in network.layers:
        if (name := writer.output) not in found.ranges or name in network.results:
            continue
        shift = _shift_of(writer, ranges := found.ranges[name]).astype(np.float32).astype(float)
        readers = [layer for layer in network.layers if shift.any() and name in layer.inputs]
        if readers and all(_undoes_shift(layer, name) for layer in readers):
            found.ranges[name] = Ranges(ranges.low + shift, ranges.high + shift)
            found.peaks[name] = (found.peaks[name] - np.abs(shift)).clip(0)
            for layer in readers:
                if layer.output in found.patches:
                    found.patches[layer.output] += shift[:, None].astype(np.float32)
            shifted = tuple(_with_shift(layer, name, shift) for layer in shifted)
    return replace(network, layers=shifted)
