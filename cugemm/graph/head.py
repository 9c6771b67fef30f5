"""Finding a detector's head, from what a network's last layers compute.

Exporters spell a head in many ways, and other heads have the same output shape. So the layers
after the last convolutions are run on random logits, and accepted only if they give what our own
decoder gives. Anything else stays as it is, a raw output.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np

from cugemm.graph import layers
from cugemm.graph.layers import AnchorHead, AnchorLevel, Grid, Head, Layer, Level, Network, Shape
from cugemm.graph.nodes import in_order
from cugemm.graph.numpy_functions import FUNCTIONS, activate, decode, decode_anchors
from cugemm.graph.trial import computed, random_values
from cugemm.plan import Activation

_SMOOTH_ACTIVATIONS = (Activation.NONE, Activation.SIGMOID)
_SMOOTH_KINDS = (
    *(layers.Concat, layers.Slice, layers.Shuffle, layers.Crop, layers.DepthToSpace),
    *(layers.Constant, layers.Reshape, layers.Transpose, layers.Cut, layers.Join, layers.ToMap),
    *(layers.Softmax, layers.MatMul, layers.Multiply, layers.Round),
)


def _is_smooth(layer: Layer) -> bool:
    """Such layers neither branch nor clip, so what holds for random logits holds for all."""
    if isinstance(layer, layers.Rescale):
        return layer.activation in _SMOOTH_ACTIVATIONS
    if isinstance(layer, layers.Elementwise | layers.Reduce):
        return layer.op not in ("Abs", "Floor", "Max", "Min")
    return isinstance(layer, _SMOOTH_KINDS)


def _rounds(layer: Layer, grids: Mapping[str, Grid]) -> bool:
    """Moving values within one grid does not."""
    if (grid := grids.get(layer.output)) is None:
        return isinstance(layer, layers.Round)
    return not isinstance(layer, layers.Move) or any(grids.get(x) != grid for x in layer.inputs)


@dataclass
class _Trial:
    """Random logits, the output for them, and how closely a decoder must match that."""

    logits: dict[str, np.ndarray]
    output: np.ndarray
    strides: dict[str, int]
    is_rounded: bool  # then so are its anchors and strides

    def matches(self, found: np.ndarray, expected: np.ndarray, stride: int) -> bool:
        """Both are [rows, 4 + scores]."""
        share, cells = (0.02, 0.3) if self.is_rounded else (1e-5, 1e-3)
        return (
            found.shape == expected.shape
            and np.allclose(found[:, :4], expected[:, :4], rtol=share, atol=cells * stride)
            and np.allclose(found[:, 4:], expected[:, 4:], rtol=0, atol=1e-5)
        )


def _yolov8(name: str, trial: _Trial) -> Head | None:
    logits, rows = dict(trial.logits), trial.output.T
    classes = rows.shape[1] - 4
    levels: list[Level] = []
    while len(rows):
        for boxes, scores in permutations(logits, 2):
            stride, cells = trial.strides[scores], logits[scores][0].size
            if (
                logits[scores].shape == (classes, *logits[boxes].shape[1:])
                and len(logits[boxes]) % 4 == 0
                and trial.strides[boxes] == stride
                and trial.matches(
                    rows[:cells], decode(logits[boxes], logits[scores], stride).T, stride
                )
            ):
                break
        else:
            return None
        levels.append(Level(boxes, scores, stride))
        rows = rows[cells:]
        del logits[boxes], logits[scores]
    widths = {len(trial.logits[level.boxes]) for level in levels}
    return Head(name, tuple(levels), widths.pop() // 4, classes) if len(widths) == 1 else None


def _yolov5(name: str, trial: _Trial) -> AnchorHead | None:
    logits, rows = dict(trial.logits), trial.output
    width = rows.shape[1]
    levels: list[AnchorLevel] = []
    while len(rows):
        for tensor, values in logits.items():
            count, cells = values.size // width, values[0].size
            if width < 6 or len(values) % width or count > len(rows):
                continue
            # In the first cell the logits are 0, so a box there is exactly its anchor.
            anchors = tuple((w, h) for w, h in rows[:count:cells, 2:4].tolist())
            level = AnchorLevel(tensor, trial.strides[tensor], anchors)
            if trial.matches(rows[:count], decode_anchors(values, level), level.stride):
                break
        else:
            return None
        levels.append(level)
        rows = rows[count:]
        del logits[tensor]
    return AnchorHead(name, tuple(levels), width - 5)


def _try_out(network: Network, result: str, shapes: Mapping[str, Shape]) -> _Trial | None:
    """Runs what follows the last convolutions, if a trial can tell what that computes."""
    convs = {layer.output: layer for layer in network.layers if isinstance(layer, layers.Conv)}
    tail = in_order({x.output: x for x in network.layers if x.output not in convs}, [result])
    last = [
        convs[name] for name in dict.fromkeys(n for x in tail for n in x.inputs) if name in convs
    ]
    strides = layers.strides(network.layers)
    whole_strides = {conv.output: int(strides[conv.output][0]) for conv in last}
    if not (
        last
        and all(map(_is_smooth, tail))
        and all(conv.activation in _SMOOTH_ACTIVATIONS for conv in last)
        and not any(conv.has_residual and not network.grids for conv in last)
        and all(conv.gain is None for conv in last)
        and all(strides[name] == (stride, stride) for name, stride in whole_strides.items())
    ):
        return None
    logits = {name: random_values(shapes[name], 6, seed) for seed, name in enumerate(whole_strides)}
    for values in logits.values():
        values[:, 0, 0] = 0
    given = {conv.output: activate(conv, logits[conv.output]) for conv in last}
    output = computed(tail, given, {**FUNCTIONS, layers.Round: lambda layer, x: x})[result]
    is_rounded = any(_rounds(layer, network.grids) for layer in tail) or any(
        conv.activation and conv.output in network.grids for conv in last
    )
    return _Trial(
        logits, output, whole_strides, is_rounded or any(conv.has_residual for conv in last)
    )


def with_head(network: Network, shapes: Mapping[str, Shape]) -> Network:
    """The network with its first output decoded by a head, if that is what its layers do."""
    name, result = next(iter(network.outputs.items()))
    if len(shapes[result]) != 2 or math.prod(shapes[result]) < 5:
        return network
    with np.errstate(all="ignore"):
        trial = _try_out(network, result, shapes)
        head = trial and (_yolov8(name, trial) or _yolov5(name, trial))
    if not trial or not head or head.classes < 1:
        return network
    producers = {
        layer.output: replace(layer, activation=Activation.NONE)
        if isinstance(layer, layers.Conv) and layer.output in head.inputs
        else layer
        for layer in network.layers
    }
    body = in_order(producers, head.inputs)
    is_read = any(source in head.inputs for layer in body for source in layer.inputs)
    if trial.is_rounded or is_read or len(network.outputs) > 1:
        return replace(network, rounded_head=head)
    grids = {x.output: network.grids[x.output] for x in body if x.output in network.grids}
    return Network(tuple(body), {}, head, grids)
