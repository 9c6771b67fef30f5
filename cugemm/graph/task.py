"""What a network is for, judging by its inputs and outputs."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from cugemm.graph import layers
from cugemm.plan import Activation, Pair, Port

if TYPE_CHECKING:
    from cugemm.graph.model import Model

# Sensor windows also come as three axes, such as [1, 9, 128] or [3, 1, 128].
_SMALLEST_SIDE = {3: 4, 1: 16}  # of a picture, by its channels
_KEEPING_RANGE = (
    layers.Reshape,
    layers.Transpose,
    layers.Round,
    layers.ToMap,
    layers.Cut,
    layers.Slice,
    layers.DepthToSpace,
    layers.PixelMove,
    layers.Bilinear,
)


class PictureLayout(NamedTuple):
    size: Pair  # height, width
    channels: int  # 3, or 1 for gray
    channels_last: bool


def picture_layout(inputs: Sequence[Port]) -> PictureLayout | None:
    """How the inputs hold a picture, if that is what they are."""
    if len(inputs) != 1 or len(inputs[0].shape) != 3:
        return None
    first, middle, last = inputs[0].shape
    for layout in (
        PictureLayout((middle, last), first, channels_last=False),
        PictureLayout((first, middle), last, channels_last=True),
    ):
        (height, width), smallest = layout.size, _SMALLEST_SIDE.get(layout.channels)
        if smallest and (min(height, width) >= smallest or height == width > 1):
            return layout
    return None


def class_count(model: "Model") -> int:
    """A detector's classes, or the length of a lone output that is one vector; else 0."""
    if model.head:
        return model.head.classes
    sides = [side for side in model.outputs[0].shape if side > 1]
    return sides[0] if len(model.outputs) == len(sides) == 1 else 0


def _maker(network: layers.Network, tensor: str) -> layers.Layer:
    """The last layer that changed the tensor's values."""
    producers = network.producers
    layer = producers[tensor]
    while isinstance(layer, _KEEPING_RANGE):
        layer = producers[layer.inputs[0]]
    return layer


def gives_probabilities(model: "Model", output: int = 0) -> bool:
    """Whether the output has been through a softmax or a sigmoid already."""
    layer = _maker(model.network, model.network.results[output])
    if isinstance(layer, layers.Elementwise):
        # A spelled-out softmax ends by dividing powers by their sum.
        source = _maker(model.network, layer.inputs[0])
        is_power = isinstance(source, layers.Elementwise) and source.op == "Exp"
        return layer.op == "Sigmoid" or (layer.op == "Div" and is_power)
    if isinstance(layer, layers.Arithmetic):
        return layer.activation == Activation.SIGMOID
    return isinstance(layer, layers.Softmax)


def gives_embedding(model: "Model") -> bool:
    """Whether a picture's vector has a usual width for features, and ends or is named as they are.

    A pool alone proves nothing: SqueezeNet's 1,000 class scores end in one.
    """
    count = class_count(model)
    if model.head or model.has_names or not model.takes_pictures or count < 128 or count % 32:
        return False
    last = _maker(model.network, model.network.results[0])
    return not gives_probabilities(model) and (
        isinstance(last, layers.AveragePool | layers.MaxPool)
        or (isinstance(last, layers.Arithmetic) and last.activation != Activation.NONE)
        or (isinstance(last, layers.Elementwise) and last.op == "Div")  # by its length
        or bool(re.search("embed|feature|pooler", model.output_names[0], re.IGNORECASE))
    )


def task_of(model: "Model") -> str:
    """`detect`, `classify`, `series` or `raw`."""
    is_picture = picture_layout(model.inputs) is not None
    if model.head:
        return "detect" if is_picture else "raw"
    # Ultralytics names its task. A few numbers from its other heads are no class scores.
    declared = model.metadata.entries.get("task")
    if declared in ("detect", "pose", "segment", "obb") or len(model.inputs) != 1:
        return "raw"
    if not class_count(model) or model.form(model.output_names[0]).dtype.kind != "f":
        return "raw"
    if model.has_names and len(model.metadata.names or ()) != class_count(model):
        return "raw"  # such as a classifier that was cut before its last layer
    if gives_embedding(model):
        return "raw"
    return "classify" if is_picture else "series"
