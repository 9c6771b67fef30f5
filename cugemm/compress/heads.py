"""What training needs to know about the end of a network."""

import math
from dataclasses import replace

import numpy as np

from cugemm.graph import layers
from cugemm.graph.layers import AnchorHead, Head
from cugemm.graph.model import Model
from cugemm.graph.task import gives_probabilities

_OBJECTS_PER_LEVEL = 5  # that an untrained head expects in a picture


def initial_biases(model: Model, head: Head | AnchorHead | None) -> dict[str, np.ndarray]:
    """For a detector's last convolutions: objects are rare, or their absence swamps the loss."""
    found = {}
    shapes = model.tensor_shapes

    def rarity(name: str, per_cell: int) -> float:
        return math.log(min(0.05, _OBJECTS_PER_LEVEL / per_cell / math.prod(shapes[name][1:])))

    if isinstance(head, Head):
        for level in head.levels:
            found[level.scores] = np.full(head.classes, rarity(level.scores, head.classes))
    elif isinstance(head, AnchorHead):
        for each in head.levels:
            row = [0, 0, 0, 0, rarity(each.logits, len(each.anchors))]
            row += [-math.log(head.classes)] * head.classes
            found[each.logits] = np.tile(row, len(each.anchors))
    return {name: values.astype(np.float32) for name, values in found.items()}


def class_scores(model: Model) -> tuple[str, bool]:
    """A classifier's scores before any Softmax, and whether they are probabilities even so."""
    network = model.network
    producers = network.producers
    layer = producers[network.results[0]]
    while isinstance(layer, layers.Reshape | layers.Transpose | layers.Softmax | layers.ToMap) or (
        isinstance(layer, layers.Elementwise) and layer.op == "Log"
    ):
        layer = producers[layer.inputs[0]]
    shortened = replace(network, outputs={layer.output: layer.output})
    return layer.output, gives_probabilities(replace(model, network=shortened))


def neck_features(model: Model) -> dict[int, str]:
    """By stride, the last map that all of a detection level's logits are computed from."""
    producers = model.network.producers

    def chain(name: str) -> list[str]:
        sources = producers[name].inputs
        return [sources[0], *chain(sources[0])] if sources else []

    if isinstance(model.head, AnchorHead):
        return {level.stride: producers[level.logits].inputs[0] for level in model.head.levels}
    return {
        level.stride: next(name for name in chain(level.boxes) if name in chain(level.scores))
        for level in (model.head.levels if model.head else ())
    }
