"""The layers so far, and the ways between feature maps and float tensors."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cugemm.graph import layers
from cugemm.graph.builder import fresh_name
from cugemm.graph.layers import Grid, Layer, Shape
from cugemm.graph.nodes import Node, RefusedError
from cugemm.graph.reading.values import Array, Operand, Roles, Value
from cugemm.plan import Activation


class Assembly:
    """Collects the layers of the nodes that have been read. Translators call it `net`."""

    def __init__(self, opset: int, taken_names: Iterable[str]) -> None:
        self.opset = opset
        self.node = Node("", "", (), ())  # the one being read
        self.producers: dict[str, Layer] = {}  # in an order in which they can run
        self.tensor_layers: dict[str, Layer] = {}
        self.shapes: dict[str, Shape] = {}
        self.grids: dict[str, Grid] = {}
        self.expanded: dict[Value, Value] = {}  # what each Expand read
        self._taken = set(taken_names)
        self._shared: dict[object, str] = {}

    def keep(self, layer: Layer, input_shapes: Sequence[Shape]) -> str:
        self.shapes[layer.output] = layers.checked_shape(layer, input_shapes)
        self.producers[layer.output] = layer
        if isinstance(layer, layers.TensorLayer):
            self.tensor_layers[layer.output] = layer
        return layer.output

    def add(
        self, kind: type[Layer], inputs: Sequence[str], *fields: Any, part: str = "", **named: Any
    ) -> str:
        """Append a layer and return its result. Layers that only serve the node name a `part`."""
        name = f"{self.node.name}/{part}" if part else self.node.name
        output = fresh_name(f"{self.node.name}/{part or kind.__name__}_output", self._taken)
        layer = kind(name, tuple(inputs), output, *fields, **named)
        return self.keep(layer, [self.shapes[source] for source in inputs])

    def once(self, key: object, make: Callable[[], str]) -> str:
        """So that all readers of a tensor share one conversion of it."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def view(self, like: Value, name: str, roles: Roles | None = None) -> Value:
        """A feature map as a tensor with these roles, or with those of `like`."""
        roles = like.roles if roles is None else roles
        assert roles is not None
        shape = tuple(1 if role is None else self.shapes[name][role] for role in roles)
        return like.like(name, shape, roles)

    def rescale(
        self,
        *maps: str,
        scale: Array | float = 1,
        bias: Array | float = 0,
        activation: Activation = Activation.NONE,
        **named: Any,
    ) -> str:
        """Append a Rescale. A second map is added to the first."""
        channels = self.shapes[maps[0]][0]
        biases, scales = (np.full(channels, value, np.float32) for value in (bias, scale))
        return self.add(layers.Rescale, maps, biases, activation, scales, **named)

    def pick_channels(self, source: str, channels: Array) -> str:
        """By the cheapest means: no layer, a Slice or a Shuffle."""
        earlier = self.producers[source]
        if isinstance(earlier, layers.Shuffle):
            source, channels = earlier.inputs[0], earlier.channels[channels]
        if not len(channels) or (np.diff(channels) != 1).any():
            return self.add(layers.Shuffle, [source], channels.astype(np.int64))
        if len(channels) == self.shapes[source][0]:
            return source
        return self.add(layers.Slice, [source], int(channels[0]), int(channels[-1]) + 1)

    def flat(self, x: Value) -> Value:
        """The same without roles, whose elements therefore lie in their own order."""
        if x.roles is None:
            return x
        name, producer = x.name, self.producers[x.name]
        if isinstance(producer, layers.ToMap):  # no need to round on the way there and back
            name = producer.inputs[0]
        listed = [role for role in x.roles if role is not None]
        if listed != sorted(listed):
            axes = (*listed, *(role for role in range(3) if role not in listed))
            name = self.add(layers.Transpose, [name], axes, part="Transpose")
        spatial = [axis for axis, role in enumerate(x.roles) if role]
        return replace(
            x, name=name, roles=None, free_axis=spatial[0] if len(spatial) == 1 else None
        )

    def tensor(self, x: Operand, skip: int) -> str:
        """A layer's result with exactly the shape of `x`, less its first `skip` axes of 1."""
        shape = x.shape[skip:]
        if not isinstance(x, Value):
            return self.add(layers.Constant, [], x.reshape(shape).astype(np.float32), part="value")
        x = self.flat(x)
        if self.shapes[x.name] == shape:
            return x.name
        source = x.name
        target = tuple(-1 if i == x.free_axis else side for i, side in enumerate(x.shape))[skip:]
        return self.once(
            (source, target), lambda: self.add(layers.Reshape, [source], target, part="Reshape")
        )

    def apply(
        self, kind: type[Layer], operands: Sequence[Operand], skip: int, *fields: Any
    ) -> Value:
        """A tensor layer on operands of one rank. Axes among its `fields` count from `skip`."""
        name = self.add(kind, [self.tensor(x, skip) for x in operands], *fields)
        like = next(x for x in operands if isinstance(x, Value))
        return like.like(name, (1,) * skip + self.shapes[name])

    def transposed(self, x: Value, axes: Sequence[int]) -> Value:
        shape = tuple(x.shape[axis] for axis in axes)
        moved = [axis for axis in axes if x.shape[axis] > 1]
        if x.roles is not None:
            y = x.like(x.name, shape, tuple(x.roles[axis] for axis in axes))
        elif moved == sorted(moved):
            y = x.like(x.name, shape)
        else:
            skip = leading_ones([x]) if axes[0] == 0 else 0
            y = self.apply(layers.Transpose, [x], skip, tuple(i - skip for i in axes[skip:]))
        return replace(y, batch_axis=list(axes).index(x.batch_axis))

    def reshaped(self, x: Value, full_shape: Shape) -> Value:
        """Adds no layer, unless a feature map loses its roles while its axes are out of order."""
        shape, batch_axis = list(full_shape), 0
        if x.batch > 1:
            outer = math.prod(x.shape[: x.batch_axis])
            for batch_axis, side in enumerate(shape):
                if math.prod(shape[:batch_axis]) == outer and side % x.batch == 0:
                    shape[batch_axis] //= x.batch
                    break
            else:
                raise RefusedError("that cuts across the samples of a batch")
        if tuple(shape) == x.shape:
            y = x
        elif x.roles is not None and [n for n in shape if n > 1] == [n for n in x.shape if n > 1]:
            roles = (role for role, side in zip(x.roles, x.shape, strict=True) if side > 1)
            y = x.like(x.name, tuple(shape), tuple(next(roles) if n > 1 else None for n in shape))
        else:
            y = x.like(self.flat(x).name, tuple(shape))
        return replace(y, batch_axis=batch_axis)


def leading_ones(operands: Iterable[Operand], *axes: int) -> int:
    """1 if layers can leave out the first axis, as they do the batch, while working on `axes`."""
    return int(0 not in axes and all(x.ndim > 1 and x.shape[0] == 1 for x in operands))
