"""Finding a YOLOv8 head in a file, from what its nodes compute.

Exporters spell the head in many ways, and other heads have the same output shape. So the nodes
are run on random logits, and accepted only if they give what our own decoder gives.
"""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np

from cugemm.errors import ModelError
from cugemm.graph import evaluators, layers, operators
from cugemm.graph.layers import Head, Layer, Level
from cugemm.graph.nodes import Graph, Node, UnsupportedError
from cugemm.graph.numpy_functions import decode
from cugemm.graph.onnx_file import FLOAT_TYPES
from cugemm.graph.translators import Map

EXPORT_ADVICE = "Export a YOLOv8 `detect` model without NMS."
OTHER_HEAD = (
    "its last nodes are not a YOLOv8 detection head, which gives one output of "
    f"[batch, 4 + classes, anchors] with centres and sizes in pixels. {EXPORT_ADVICE}"
)


def pixel_tensors(graph: Graph) -> set[str]:
    """The tensors that depend on the inputs' values, and not merely on their shapes."""
    found = set(graph.inputs)
    for node in graph.nodes:
        if node.op != "Shape" and not found.isdisjoint(node.inputs):
            found.update(filter(None, node.outputs))
    return found


def find_tail(graph: Graph, from_pixels: set[str]) -> list[Node]:
    """The nodes after the last feature maps, if they look like a detector's head."""
    nodes = [node for node in graph.nodes if not from_pixels.isdisjoint(node.outputs)]
    after_softmax: set[str] = set()
    for node in nodes:
        if node.op == "Softmax" or (node.op != "Conv" and after_softmax.intersection(node.inputs)):
            after_softmax.update(node.outputs)
    feeds_conv: set[str] = set()
    for node in reversed(nodes):
        # The convolution after the head's Softmax only takes the mean over the bins.
        is_conv = node.op == "Conv" and after_softmax.isdisjoint(node.inputs)
        if is_conv or feeds_conv.intersection(node.outputs):
            feeds_conv.update(node.inputs)
    tail = []
    in_tail: set[str] = set()
    for node in graph.nodes:
        starts_tail = (
            not operators.operator(node).translate
            and not from_pixels.isdisjoint(node.outputs)
            and feeds_conv.isdisjoint(node.outputs)
        )
        if starts_tail or not in_tail.isdisjoint(node.inputs):
            tail.append(node)
            in_tail.update(filter(None, node.outputs))
    ops = {node.op for node in tail if not from_pixels.isdisjoint(node.outputs)}
    return tail if {"Sigmoid", "Concat"} <= ops else []


def check_tail_node(node: Node, opset: int, from_pixels: set[str]) -> None:
    operators.evaluator(node, opset)
    if not from_pixels.isdisjoint(node.outputs):
        if not operators.operator(node).in_head:
            raise UnsupportedError("in the head")
        if node.op == "Cast" and node.attributes.get("to") not in FLOAT_TYPES:
            raise UnsupportedError("to an integer in the head")


@dataclass(frozen=True, eq=False)
class Tail:
    """A file's last nodes, and everything that they read."""

    nodes: Sequence[Node]
    opset: int
    constants: Mapping[str, np.ndarray]
    maps: Mapping[str, Map]  # by the names that the nodes use
    output: str


def _try_out(
    tail: Tail, producers: Mapping[str, Layer], shapes: Mapping[str, layers.Shape]
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Random logits [batch, channels, height, width], and the tail's output for them."""
    generator = random.Random(0)  # importing numpy.random would slow every start-up
    logits: dict[str, np.ndarray] = {}

    def fill(name: str, batch: int) -> np.ndarray:
        layer = producers[name]
        if isinstance(layer, layers.Concat):  # many exports join boxes and scores per level
            return np.concatenate([fill(part, batch) for part in layer.inputs], axis=1)
        if name not in logits:
            shape = (batch, *shapes[name])
            evaluators.check_size(shape)
            # One plane at a time: `randbytes` takes less than 256 MiB.
            planes = (generator.randbytes(math.prod(shape[2:])) for _ in np.ndindex(shape[:2]))
            steps = np.frombuffer(b"".join(planes), np.int8).reshape(shape)
            logits[name] = steps * np.float32(6 / 128)
        return logits[name]

    values = {**tail.constants, **{key: fill(x.name, x.shape[0]) for key, x in tail.maps.items()}}
    for node in tail.nodes:
        if node.op == "Cast" and node.attributes.get("to") in FLOAT_TYPES:
            # As on feature maps: half-precision models are computed in float32 throughout.
            node = replace(node, attributes={"to": FLOAT_TYPES[0]})
        arguments = [values[name] if name else None for name in node.inputs]
        values.update(operators.evaluate(node, tail.opset, arguments))
    return logits, values[tail.output]


def _matches(output: np.ndarray, boxes: np.ndarray, scores: np.ndarray, stride: int) -> bool:
    expected = np.stack([decode(*sample, stride) for sample in zip(boxes, scores, strict=True)])
    found = output[..., : expected.shape[2]]
    return (
        found.shape == expected.shape
        and np.allclose(found[:, :4], expected[:, :4], rtol=1e-5, atol=1e-3 * stride)
        and np.allclose(found[:, 4:], expected[:, 4:], rtol=0, atol=1e-5)
    )


def recognise(tail: Tail, body: Sequence[Layer], shapes: Mapping[str, layers.Shape]) -> Head:
    try:
        logits, output = _try_out(tail, {layer.output: layer for layer in body}, shapes)
    except (UnsupportedError, *operators.MALFORMED) as error:
        raise ModelError(OTHER_HEAD) from error
    if output.ndim != 3:
        raise ModelError(OTHER_HEAD)
    strides = layers.strides(body)
    classes = output.shape[1] - 4
    levels: list[Level] = []
    while output.shape[2]:
        for boxes, scores in permutations(logits, 2):
            stride = int(strides[scores][0])
            if (
                shapes[scores] == (classes, *shapes[boxes][1:])
                and shapes[boxes][0] % 4 == 0
                and strides[boxes] == strides[scores] == (stride, stride)
                and _matches(output, logits[boxes], logits[scores], stride)
            ):
                break
        else:
            raise ModelError(OTHER_HEAD)
        levels.append(Level(boxes, scores, stride))
        output = output[..., math.prod(shapes[scores][1:]) :]
        del logits[boxes], logits[scores]
    widths = {shapes[level.boxes][0] for level in levels}
    if len(widths) != 1:
        raise ModelError(OTHER_HEAD)
    return Head(tail.output, tuple(levels), widths.pop() // 4, classes)
