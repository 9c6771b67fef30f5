"""From a file's graph to a fused network at one size, with the checks that it must pass."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from cugemm.errors import ModelError
from cugemm.graph import layers, ports
from cugemm.graph.fusion import fuse
from cugemm.graph.head import with_head
from cugemm.graph.layers import Network, Order, Shape
from cugemm.graph.nodes import SHAPE_READERS, Graph, with_branches
from cugemm.graph.ports import PortForm
from cugemm.graph.reading.importer import BatchError, MisfitError, import_network
from cugemm.plan import Pair

_CLASSIFIER_SIDE, _PICTURE_SIDE, _WINDOW_LENGTH = 224, 640, 128
# For a file that calls its size dynamic, but works at one only.
_OTHER_SIDES = (320, 256, 416, 512, 299, 192, 160, 128, 112, 96, 64, 48, 32, 28)


@dataclass(frozen=True, eq=False)
class Imported:
    """A graph as a network, for one sample of each of `inputs`."""

    graph: Graph
    inputs: Mapping[str, Shape]
    network: Network
    forms: Mapping[str, PortForm]


def _arrays(layer: layers.Layer) -> list[np.ndarray]:
    return [value for value in vars(layer).values() if isinstance(value, np.ndarray)]


def _factors(network: Network) -> set[bytes]:
    """Enough of the layers' factors to tell whether a Shape node reached them."""
    kinds = layers.Rescale | layers.Constant
    found = (x for layer in network.layers if isinstance(layer, kinds) for x in _arrays(layer))
    return {np.unique(array).tobytes() for array in found}


def _for_any_batch(
    graph: Graph, inputs: Mapping[str, tuple[Shape, Order]]
) -> tuple[Network, dict[str, PortForm]]:
    """Samples run one by one, so the file is read for two to see that they never meet."""
    try:
        for_two, forms = import_network(graph, 2, inputs)
    except BatchError:
        raise
    except ModelError:  # the file only claims to take any batch
        return import_network(graph, 1, inputs)
    has_fallback = any(isinstance(layer, layers.Fallback) for layer in for_two.layers)
    if has_fallback or any(node.op in SHAPE_READERS for node in with_branches(graph.nodes)):
        for_one, forms_for_one = import_network(graph, 1, inputs)
        if _factors(for_one) != _factors(for_two):
            raise BatchError(
                "what it computes changes with the batch. Export it with a fixed batch."
            )
        if has_fallback:  # its constants may hold the batch size
            return for_one, forms_for_one
    return for_two, forms


def _check_numbers(network: Network) -> None:
    for layer in network.layers:
        # A mask or a padding may well be infinite.
        is_sound = (lambda x: ~np.isnan(x)) if isinstance(layer, layers.Constant) else np.isfinite
        if not all(is_sound(array).all() for array in _arrays(layer) if array.dtype.kind == "f"):
            raise ModelError(
                f"the layer {layer.name!r} has weights that are NaN or infinite. "
                "Export a checkpoint from before the training diverged."
            )


def read_at(graph: Graph, shapes: Mapping[str, Shape]) -> Imported:
    inputs = {name: (shape, ports.order_of(graph, name)) for name, shape in shapes.items()}
    batch = ports.fixed_batch(graph)
    unfused, forms = (
        import_network(graph, batch, inputs) if batch else _for_any_batch(graph, inputs)
    )
    network = fuse(unfused)
    _check_numbers(network)
    used = {layer.name for layer in network.layers if isinstance(layer, layers.Input)}
    if unused := shapes.keys() - used:
        raise ModelError(f"its input {min(unused)!r} is never used. Remove that input.")
    every_shape = layers.shapes_of(network, shapes)
    try:
        layers.check_memory(network, every_shape)
    except layers.ShapeError as error:
        raise MisfitError(f"{error}. Export it at a smaller size.") from error
    return Imported(graph, shapes, with_head(network, every_shape), forms)


def _is_classifier(imported: Imported) -> bool:
    network = imported.network
    shapes = layers.shapes_of(network, imported.inputs)
    return not network.head and all(
        sum(side > 1 for side in shapes[name]) <= 1 for name in network.results
    )


def read(graph: Graph, size: Pair | None) -> Imported:
    """At the file's own size. Where that is dynamic: at `size`, or else at a usual one."""
    ports.fixed_batch(graph)  # refuses inputs that have no batch axis
    orders = {name: ports.order_of(graph, name) for name in graph.inputs}

    def at(size: Shape) -> Imported:
        return read_at(graph, {x: ports.sample_shape(graph, x, orders[x], size) for x in orders})

    if size or not has_dynamic_size(graph):
        return at(size or ())
    is_picture = any(len(declared.shape) == 4 for declared in graph.inputs.values())
    usual = (_CLASSIFIER_SIDE, _PICTURE_SIDE) if is_picture else (_WINDOW_LENGTH,)
    fitting, errors = [], []
    for side in (*usual, *_OTHER_SIDES):
        try:
            fitting.append(at((side, side)))
        except MisfitError as error:
            errors.append(error)
        # What fits the classifier's size but is none goes on to the next size.
        if fitting and (side != _CLASSIFIER_SIDE or _is_classifier(fitting[0])):
            return fitting[-1]
    raise ModelError(f"{errors[0]} If it needs a certain size, export it with that size fixed.")


def has_dynamic_size(graph: Graph) -> bool:
    return any(None in declared.shape[1:] for declared in graph.inputs.values())
