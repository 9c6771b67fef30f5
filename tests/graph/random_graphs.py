"""Seeded random graphs of the supported operators, now and then with something that is not."""

import random
from dataclasses import dataclass, replace

import numpy as np

from cugemm.graph.builder import Builder

_OPEN_END = 2**63 - 1


@dataclass(frozen=True)
class Tensor:
    name: str
    channels: int
    size: str  # tensors with the same label have the same height and width


class RandomGraph:
    def __init__(self, seed):
        self.random, self.values = random.Random(seed), np.random.default_rng(seed)
        self.builder = Builder(self.pick(13, 17, 19, 22))
        self.is_supported = True
        names = ["x", "z"][: self.pick(1, 1, 1, 2)]
        self.inputs = [Tensor(name, self.pick(1, 3, 4, 5, 16, 18), "input") for name in names]
        self.tensors = list(self.inputs)
        makers = [self.conv] * 4 + [self.activation, self.add, self.concat] * 2
        makers += [self.affine, self.batch_norm, self.max_pool, self.resize]
        makers += [self.split, self.slice, self.identity]
        if len(names) == 2:
            self.tensors.append(self.joined(self.inputs))
        self.tensors.append(self.conv(self.tensors[-1]))
        for _ in range(self.random.randint(1, 14)):
            maker = self.unusual if self.random.random() < 0.02 else self.pick(*makers)
            self.tensors.append(maker(self.pick(*self.tensors[-2:] * 4, *self.tensors)))
        read = {name for node in self.builder.nodes for name in node.inputs}
        self.outputs = [
            x.name
            for x in self.tensors[len(names) :]
            if x.name not in read or self.random.random() < 0.1
        ]

    def pick(self, *choices):
        return self.random.choice(choices)

    def pair(self, *choices):
        return self.random.choices(choices, k=2)

    def node(self, op, x, *inputs, **attributes):
        return replace(x, name=self.builder.add(op, op, x.name, *inputs, **attributes))

    def window(self, kernel):
        """Attributes that may change the size."""
        strides = self.pair(1, 1, 2, 3)
        if self.random.random() < 0.3:
            return {"strides": strides, "auto_pad": self.pick("SAME_UPPER", "SAME_LOWER")}
        pads = [self.random.randrange(side) for side in kernel * 2]
        return {"strides": strides, "pads": pads}

    def conv(self, x, channels=None):
        keeps_size = channels or self.random.random() < 0.7
        kernel = self.pair(1, 3) if keeps_size else self.pair(1, 2, 3, 5)
        window = {"pads": [side // 2 for side in kernel * 2]} if keeps_size else self.window(kernel)
        if not keeps_size and "pads" in window:
            window["dilations"] = self.pair(1, 1, 2)
        channels = channels or self.pick(1, 3, 8, 16, 16, 17, 32)
        weights = self.values.normal(size=(channels, x.channels, *kernel))
        bias = [self.values.normal(size=channels)][: self.pick(0, 1, 1)]
        y = self.node("Conv", x, 2 * weights / np.sqrt(weights[0].size), *bias, **window)
        y = Tensor(y.name, channels, x.size if keeps_size else y.name)
        return self.activation(y) if self.random.random() < 0.5 else y

    def activation(self, x):
        if self.random.random() < 0.5:
            return self.node("Relu", x)
        first, second = self.random.sample([x, self.node("Sigmoid", x)], 2)
        return self.node("Mul", first, second.name)

    def same_size(self, x):
        return [other for other in self.tensors if other.size == x.size]

    def add(self, x):
        other = self.pick(*self.same_size(x))
        if other.channels != x.channels:
            other = self.conv(other, x.channels)
        first, second = self.random.sample([x, other], 2)
        return self.node("Add", first, second.name)

    def joined(self, parts):
        y = self.node("Concat", parts[0], *(x.name for x in parts[1:]), axis=self.pick(1, -3))
        return replace(y, channels=sum(x.channels for x in parts))

    def concat(self, x):
        parts = [x, *self.random.choices(self.same_size(x), k=self.pick(0, 1, 1, 2, 3))]
        self.random.shuffle(parts)
        return self.joined(parts)

    def affine(self, x):
        op = self.pick("Add", "Sub", "Mul", "Div")
        shape = self.pick((), (1,), (x.channels, 1, 1), (1, x.channels, 1, 1))
        constant = self.values.uniform(0.5, 2, shape) * self.values.choice([-1, 1], shape)
        operands = [x.name, constant][:: 1 if op == "Div" else self.pick(1, -1)]
        return replace(x, name=self.builder.add(op, op, *operands))

    def batch_norm(self, x):
        statistics = [*self.values.normal(size=(3, x.channels)), self.values.random(x.channels)]
        return self.node("BatchNormalization", x, *statistics, epsilon=0.3)

    def max_pool(self, x):
        if self.random.random() < 0.5:
            return self.node("MaxPool", x, kernel_shape=[5, 3], pads=[2, 1, 2, 1])
        kernel = self.pair(1, 2, 3)
        window = self.window(kernel)
        if "pads" in window:
            window["ceil_mode"] = self.pick(0, 1, 1)
        elif any(np.greater(window["strides"], kernel)):
            self.is_supported = False
        y = self.node("MaxPool", x, kernel_shape=kernel, **window)
        return replace(y, size=y.name)

    def resize(self, x):
        coordinates, rounding = self.pick(
            ("asymmetric", "floor"),
            ("half_pixel", "round_prefer_floor"),
            ("pytorch_half_pixel", "round_prefer_ceil"),
        )
        modes = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
        y = self.node("Resize", x, "", [1.0, 1.0, *self.pair(1, 2, 2, 3)], **modes)
        return replace(y, size=y.name)

    def split(self, x):
        if x.channels == 1:
            return self.identity(x)
        first = self.pick(x.channels // 2, self.random.randrange(1, x.channels))
        parts = [
            Tensor(self.builder.tensor_name("part"), channels, x.size)
            for channels in (first, x.channels - first)
        ]
        sizes, names = [y.channels for y in parts], [y.name for y in parts]
        self.builder.add_many("Split", "Split", [x.name, sizes], names, axis=1)
        self.tensors.append(parts[0])
        return parts[1]

    def slice(self, x):
        start = self.random.randrange(x.channels)
        stop = self.pick(self.random.randint(start + 1, x.channels), _OPEN_END)
        y = self.node("Slice", x, [self.pick(start, start - x.channels)], [stop], [1])
        return replace(y, channels=min(stop, x.channels) - start)

    def identity(self, x):
        return self.node("Identity", x)

    def unusual(self, x):
        """A near miss of something supported, which may even be invalid."""
        self.is_supported = False
        other, doubled = self.pick(*self.tensors).name, ["", [1.0, 1.0, 2.0, 2.0]]
        op, inputs, attributes = self.pick(
            ("Add", [other], {}),
            ("Mul", [other], {}),
            ("Concat", [other], {"axis": 2}),
            ("Sigmoid", [], {}),
            ("Add", [self.values.normal(size=x.channels)], {}),
            ("Conv", [np.ones((x.channels, 1, 1, 1))], {"group": x.channels}),
            ("Conv", [np.ones((x.channels, x.channels + 1, 1, 1))], {}),
            ("MaxPool", [], {"kernel_shape": [2, 2], "dilations": [2, 2]}),
            ("Slice", [[0], [_OPEN_END], [self.pick(1, 2)], [2]], {}),
            ("Slice", [[0], [20], [3]], {}),
            ("Resize", doubled, {"mode": "linear"}),
            ("Resize", doubled, {"nearest_mode": "floor"}),
            ("Resize", doubled, {"coordinate_transformation_mode": "align_corners"}),
            ("Resize", ["", [1.0, 1.0, 1.5, 2.0]], {}),
        )
        y = self.node(op, x, *inputs, **attributes)
        return replace(y, size=y.name)

    def model(self):
        """With a dynamic batch and size, so that the oracle runs it at any."""
        return self.builder.model(
            {x.name: ("n", x.channels, "h", "w") for x in self.inputs},
            {name: [f"{name}{axis}" for axis in "nchw"] for name in self.outputs},
            {"imgsz": "[17, 14]"},
        )

    def sample(self, batch, size):
        shapes = [(batch, x.channels, *size) for x in self.inputs]
        return [self.values.standard_normal(shape, np.float32) for shape in shapes]
