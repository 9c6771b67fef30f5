"""Recognizing the activations and normalizations that exporters spell out in several nodes."""

from collections.abc import Sequence

import numpy as np

from cugemm.graph import layers
from cugemm.graph.reading.assembly import Assembly
from cugemm.plan import Activation


def _uniform_rescale(net: Assembly, name: str) -> layers.Rescale | None:
    """The layer that makes a map, if it does the same to every channel and does not round."""
    layer = net.producers[name]
    if not isinstance(layer, layers.Rescale) or layer.has_residual or name in net.grids:
        return None
    return None if np.ptp(layer.scale) or np.ptp(layer.bias) else layer


def _affine_source(net: Assembly, name: str) -> tuple[str, float, float]:
    """(source, scale, bias), going back through every layer that only scales and shifts."""
    scale, bias = 1.0, 0.0
    while (layer := _uniform_rescale(net, name)) and layer.activation == Activation.NONE:
        scale, bias = scale * float(layer.scale[0]), scale * float(layer.bias[0]) + bias
        name = layer.inputs[0]
    return name, scale, bias


def self_gated(net: Assembly, x: str, gate: str) -> str | None:
    """x * gate as one activation, if it spells out SiLU or hard-swish."""
    activated, height, lift = _affine_source(net, gate)  # gate = height * activated + lift
    if lift or (layer := _uniform_rescale(net, activated)) is None:
        return None
    source, slope, shift = _affine_source(net, layer.inputs[0])
    x_source, x_slope, x_shift = _affine_source(net, x)
    if source != x_source or not slope * x_slope:
        return None
    # The activation's argument, as steepness * x + offset.
    scale, bias = float(layer.scale[0]), float(layer.bias[0])
    steepness = slope * scale / x_slope
    offset = shift * scale + bias - steepness * x_shift
    if layer.activation == Activation.SIGMOID and abs(offset) < 1e-7:
        activation = Activation.SILU
    elif layer.activation == Activation.CLIP and np.allclose(layer.limits, (0, 2 * offset), 1e-6):
        activation = Activation.HARD_SWISH
        steepness, height = steepness * 3 / offset, height * 2 * offset
    else:
        return None

    def scaled(name: str, factor: float) -> str:
        # A sixth is inexact, above all in half precision.
        return name if abs(factor - 1) < 5e-4 else net.rescale(name, scale=factor)

    return scaled(net.rescale(scaled(x, steepness), activation=activation), height / steepness)


def leaky(net: Assembly, positive: str, negative: str) -> str | None:
    """The sum as one activation, if it spells out PReLU as Keras does: relu(x) + k * relu(-x)."""
    factor = net.producers[negative]
    if not isinstance(factor, layers.Rescale) or negative in net.grids or factor.bias.any():
        return None
    halves = [_uniform_rescale(net, name) for name in (positive, factor.inputs[0])]
    sources = [x.inputs[0] for x in halves if x and x.activation == Activation.RELU]
    if factor.activation or factor.has_residual or len(sources) < 2:
        return None
    if _affine_source(net, sources[1]) != (sources[0], -1, 0):
        return None
    return net.rescale(sources[0], activation=Activation.LEAKY, slope=-factor.scale)


def rejoined(net: Assembly, parts: Sequence[str]) -> str | None:
    """A Concat as a Rescale, if it puts one map's channels together again, in any order.

    So torchvision's GoogLeNet normalizes its input, and others turn RGB into BGR.
    """
    sources: set[str] = set()
    channels: list[int] = []
    scales: list[float] = []
    biases: list[float] = []
    for part in parts:
        name, scale, bias = _affine_source(net, part)
        if not isinstance(run := net.producers[name], layers.Slice):
            return None
        sources.add(run.inputs[0])
        channels += range(run.start, run.stop)
        scales += [scale] * (run.stop - run.start)
        biases += [bias] * (run.stop - run.start)
    source = sources.pop()
    if sources or sorted(channels) != list(range(net.shapes[source][0])):
        return None
    if any(biases) or set(scales) != {1}:
        # Before the channels move, so that it can merge into what makes them.
        order = np.argsort(channels)
        source = net.rescale(source, scale=np.take(scales, order), bias=np.take(biases, order))
    return net.pick_channels(source, np.array(channels))
