"""Giving a model the classes of other data, for transfer learning."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from cugemm.compress.data import array_names, training_part
from cugemm.compress.heads import class_scores, initial_biases
from cugemm.errors import InputError, ModelError
from cugemm.graph import layers
from cugemm.graph.model import Model
from cugemm.tasks.datasets import names_in, read_yaml
from cugemm.tasks.finding import SUFFIXES, files_under, find_pictures
from cugemm.tasks.samples import ARRAY_SUFFIXES, is_dataset_yaml
from cugemm.tasks.stored import open_stacks, reading


def names_of_data(source: str | os.PathLike[str]) -> tuple[str, ...]:
    """From a dataset's YAML file, from class folders, or from `names` in a .npz file."""
    path = training_part(Path(source))
    if is_dataset_yaml(path):
        return names_in(path, read_yaml(path))
    if "names" in array_names(path):
        with ExitStack() as files, reading(path):
            return tuple(open_stacks(path, files)["names"].whole().astype(str).ravel().tolist())
    found = files_under(path, {*SUFFIXES, *ARRAY_SUFFIXES}) if path.is_dir() else []
    places = [file.relative_to(path).parts for file in found or find_pictures(path)]
    if names := sorted({place[0] for place in places if len(place) > 1}):
        return tuple(names)
    raise InputError(
        f"{path} names no classes. Give a dataset's YAML file, a folder of class folders, "
        "or a .npz file with `names`."
    )


def _row_sources(model: Model, known: list[int]) -> dict[str, list[int]]:
    """For each convolution that gives class logits, the old row of each new one, or -1."""
    head, network = model.network.head, model.network
    if isinstance(head, layers.Head):
        return {level.scores: known for level in head.levels}
    if isinstance(head, layers.AnchorHead):
        one = [*range(5), *(row if row < 0 else 5 + row for row in known)]
        return {
            level.logits: [
                row if row < 0 else row + anchor * (5 + head.classes)
                for anchor in range(len(level.anchors))
                for row in one
            ]
            for level in head.levels
        }
    producers = network.producers
    last = producers[class_scores(model)[0]]
    while isinstance(last, layers.AveragePool | layers.MaxPool):
        last = producers[last.inputs[0]]
    return {last.output: known}


def with_classes(model: Model, names: Sequence[str], seed: int = 0) -> Model:
    """Classes that the model has keep their weights, and new ones start from random weights."""
    if not model.has_classes or (model.task != "detect" and len(names) < 2):
        raise InputError("New classes need a detector, or a classifier and two classes or more.")
    if model.head and not model.network.head:
        raise ModelError("New classes need a detector with one output. Export it that way.")
    old = {name.casefold(): row for row, name in enumerate(model.names) if model.has_names}
    sources = _row_sources(model, [old.get(name.casefold(), -1) for name in names])
    network, random = model.network, np.random.default_rng(seed)
    head = network.head and replace(network.head, classes=len(names))
    biases = initial_biases(model, head)
    changed: set[str] = set()

    def renewed(layer: layers.Layer) -> layers.Layer:
        if isinstance(layer, layers.Reshape) and layer.inputs[0] in changed:
            target = (len(names) if side > 1 else side for side in layer.target)
            layer = replace(layer, target=tuple(target))
        if layer.output in sources or changed.intersection(layer.inputs):
            changed.add(layer.output)
        if layer.output not in sources:
            return layer
        if not isinstance(layer, layers.Conv) or layer.groups > 1 or layer.has_residual:
            raise ModelError(
                f"The classes come from {layer.name!r}, which is no plain convolution or matrix "
                "product. Export the model with the new number of classes."
            )
        rows = np.array(sources[layer.output])
        weights, bias, is_new = layer.weights[rows], layer.bias[rows], rows < 0
        spread = 1 / math.sqrt(3 * layer.weights[0].size)
        weights[is_new] = random.normal(0, spread, weights[is_new].shape)
        bias = np.where(is_new, biases.get(layer.output, np.float32(0)), bias)
        return replace(layer, weights=weights, bias=bias)

    entries = dict(model.metadata.entries)
    if "names" in entries:  # Other tools read this one.
        entries["names"] = str(dict(enumerate(names)))
    network = replace(network, layers=tuple(map(renewed, network.layers)), head=head)
    described = replace(model.metadata, names=tuple(names), entries=entries)
    return replace(model, network=network, metadata=described)
