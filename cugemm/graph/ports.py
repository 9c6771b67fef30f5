"""A file's inputs and outputs: their form, and the layout and shape that it leaves open."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np

from cugemm.errors import ModelError
from cugemm.graph.layers import MAX_TENSOR_ELEMENTS, Order, Shape
from cugemm.graph.metadata import KEY
from cugemm.graph.nodes import SHAPE_READERS, Graph, Node
from cugemm.plan import FLOAT32

_WINDOWS = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "BatchNormalization")


@dataclass(frozen=True)
class PortForm:
    """How the file holds an input or an output, beyond the shape of one sample."""

    dtype: np.dtype = FLOAT32  # float32 stands for all floats
    has_batch_axis: bool = True  # or else samples follow one another along its first axis

    def of(self, batch: np.ndarray) -> np.ndarray:
        """Float32 samples, stacked, as the file gives them."""
        if not self.has_batch_axis:
            batch = batch.reshape(-1, *batch.shape[2:]) if batch.ndim > 1 else batch.squeeze()
        return batch.astype(self.dtype, copy=False)


def order_of(graph: Graph, name: str) -> Order:
    """From the first node that cares. A wrong guess costs a copy, and changes no value."""
    sides = graph.inputs[name].shape  # with the batch
    if len(sides) not in (3, 4):
        return Order.CHANNELS_FIRST if len(sides) == 2 else Order.TENSOR
    readers: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for source in node.inputs:
            readers[source].append(node)
    waiting, seen, is_reshaped = deque(readers[name]), set(), False
    while waiting:
        node = waiting.popleft()
        if node in seen or node.op in SHAPE_READERS:
            continue
        seen.add(node)
        if node.op == "Transpose":
            axes = node.attributes.get("perm")
            is_last = isinstance(axes, list) and len(axes) > 2 and axes[1] == len(axes) - 1
            return Order.CHANNELS_LAST if is_last else Order.CHANNELS_FIRST
        if KEY in graph.metadata and node.op != "Cast":  # our own files transpose at once
            return Order.CHANNELS_FIRST
        if node.op in _WINDOWS:
            # One channel needs no Transpose to come first.
            is_last = is_reshaped and sides[-1] == 1 and sides[1] != 1
            return Order.CHANNELS_LAST if is_last else Order.CHANNELS_FIRST
        if node.op == "MatMul" and not is_reshaped:
            return Order.CHANNELS_LAST
        is_reshaped |= node.op in ("Flatten", "Reshape")
        waiting.extend(reader for output in node.outputs for reader in readers[output])
    return Order.CHANNELS_LAST if sides[1] is None and sides[-1] else Order.CHANNELS_FIRST


def spatial_axes(order: Order, rank: int) -> range:
    """Those of a sample's `rank` axes that a size is given for."""
    if order == Order.TENSOR:
        return range(0)
    return range(rank - 1) if order == Order.CHANNELS_LAST else range(1, rank)


def fixed_batch(graph: Graph) -> int | None:
    if not graph.inputs or not all(declared.shape for declared in graph.inputs.values()):
        raise ModelError("it needs inputs of a known rank, each with a batch. Export it again.")
    batches = {declared.shape[0] for declared in graph.inputs.values()} - {None}
    if len(batches) > 1:
        raise ModelError("its inputs do not all begin with the batch. Export it so that they do.")
    return batches.pop() if batches else None


def sample_shape(graph: Graph, name: str, order: Order, size: Shape) -> Shape:
    """The input's own sides, and those of `size` where it has none."""
    sides = list(graph.inputs[name].shape[1:])
    for axis, side in zip(spatial_axes(order, len(sides))[::-1], size[::-1], strict=False):
        sides[axis] = sides[axis] or side
    shape = tuple(side for side in sides if side)
    if len(shape) < len(sides):
        raise ModelError(
            f"its input {name!r} has no fixed number of channels. Export it with only the batch, "
            "height and width dynamic."
        )
    if math.prod(shape) > MAX_TENSOR_ELEMENTS:
        raise ModelError(f"its input {name!r} is over the limit of 2 GiB for one tensor.")
    return shape
