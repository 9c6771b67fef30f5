"""Seeded networks of every kind of layer, in any mix of 8 bits, 16 bits and float."""

import math
from dataclasses import replace

import numpy as np

from cugemm.graph import layers
from cugemm.graph.layers import Grid, Network, Window
from cugemm.graph.numpy_functions import FUNCTIONS, rounded
from cugemm.graph.walker import function_for
from cugemm.plan import Activation, Port

ACTIVATIONS = [each for each in Activation if each != Activation.EXACT_SILU]  # only in plans


class Builder:
    """Computes each layer as it is added, to give it a grid that fits its values."""

    def __init__(self, seed=0, bits=(8,)):
        self.random, self.bits = np.random.default_rng(seed), bits
        self.layers, self.grids, self.values, self.inputs = [], {}, {}, {}
        self.maps = []

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def floats(self, shape, low=-1, high=1):
        return self.random.uniform(low, high, shape).astype(np.float32)

    def shape(self, name):
        return self.values[name].shape

    def add(self, kind, inputs, *fields, **options):
        name = f"{kind.__name__}{len(self.layers)}"
        layer = kind(name, tuple(inputs), name, *fields, **options)
        operands = [self.values[each] for each in inputs]
        if kind is layers.Input:
            operands = [self.inputs[name]]
        layer.shape(*(x.shape for x in operands))
        values = function_for(layer, FUNCTIONS)(layer, *operands)
        shares = isinstance(layer, layers.Move) and (
            kind is not layers.Concat or self.bits == (8,) or self.pick(0, 1)
        )
        if layer.makes_map:
            grid = self.grids.get(inputs[0]) if shares else self._grid(values)
            self.maps.append(name)
            if grid:
                self.grids[name], values = grid, rounded(values, grid)
        self.layers.append(layer)
        self.values[name] = values
        return name

    def _grid(self, values):
        if bits := self.pick(*self.bits):
            low, high = min(values.min(), 0), max(values.max(), 0.1)
            scale = float(np.float32((high - low) / (2**bits - 1) * self.random.uniform(0.95, 1.1)))
            return Grid(scale, min(round(-low / scale), 2**bits - 1), bits=bits)
        return None

    def input(self, shape, order=layers.Order.CHANNELS_FIRST, **options):
        self.inputs[f"Input{len(self.layers)}"] = self.floats(shape)
        return self.add(layers.Input, [], order, **options)

    def finish(self, *results):
        """The network, its shapes, its ports and a batch of one."""
        outputs = {f"{name} out": name for name in results}
        network = Network(tuple(self.layers), outputs, None, self.grids)
        shapes = {name: values.shape for name, values in self.values.items()}
        ports = [Port(name, x.shape) for name, x in self.inputs.items()]
        return network, shapes, ports, [x[None] for x in self.inputs.values()]

    def _gain(self, count):
        return self.pick(None, None, None, self.floats(count, 0.5, 2))

    def _alike(self, shape):
        return [name for name in self.maps if self.shape(name) == shape]

    def _arithmetic(self, kind, x, shape, *fields):
        count, activation = shape[0], self.pick(*ACTIVATIONS)
        residual = self.pick([], self._alike(shape)[-1:])
        return self.add(
            kind,
            [x, *residual],
            self.floats(count),
            activation,
            *fields,
            residual_first=self.pick(False, True),
            limits=(-0.3, 0.8),
            gain=self._gain(count),
            slope=self.floats(count) if activation == Activation.LEAKY else None,
        )

    def window(self, dilated=True):
        kernel, stride = (
            (self.pick(*sides), self.pick(*sides)) for sides in ((1, 2, 3, 3), (1, 1, 2))
        )
        dilation = (1, self.pick(1, 1, 2) if dilated else 1)
        pads = tuple(int(self.random.integers(side)) for side in kernel * 2)
        same = Window((3, 3), pads=(1, 1, 1, 1))
        return self.pick(same, Window((1, 1)), Window(kernel, stride, dilation, pads))

    def conv(self, x, count=None, window=None, groups=1):
        channels, *size = self.shape(x)
        count, window = count or self.pick(channels, 1, 5, 16, 24, 32), window or self.window()
        weights = self.random.integers(
            -127, 128, (count, channels // groups, *window.kernel), np.int8
        )
        scale = self.floats(count, 1, 2) / np.float32(100 * math.sqrt(weights[0].size))
        if not self.pick(*self.bits):
            weights, scale = weights * scale[:, None, None, None], None
        shape = (count, *window.fit(size)[0])
        return self._arithmetic(layers.Conv, x, shape, window, weights, scale, groups)

    def grouped(self, x):
        channels = self.shape(x)[0]
        groups = self.pick(*(n for n in range(1, channels + 1) if channels % n == 0), channels)
        return self.conv(x, groups * self.pick(1, 1, 2, -(-72 // groups)), groups=groups)

    def rescale(self, x):
        return self._arithmetic(layers.Rescale, x, self.shape(x), self.floats(self.shape(x)[0]))

    def pool(self, x):
        if not self.pick(0, 1, 1, 1):
            return self.add(layers.GlobalMaxPool, [x], Window(self.shape(x)[1:]))
        if self.pick(0, 1):
            return self.add(
                layers.MaxPool, [x], replace(self.window(False), ceil_mode=self.pick(False, True))
            )
        window, gain = self.window(False), self._gain(self.shape(x)[0])
        return self.add(layers.AveragePool, [x], window, self.pick(False, True), gain=gain)

    def gate(self, x):
        channels, _, width = self.shape(x)
        other = self.add(
            layers.AveragePool, [x], self.pick(None, Window((1, width)), Window((1, 1)))
        )
        other = self.conv(other, self.pick(1, channels), Window((1, 1)))
        return self.add(
            self.pick(layers.Multiply, layers.BroadcastAdd), [x, other], gain=self._gain(channels)
        )

    def concat(self, x):
        others = [name for name in self.maps if self.shape(name)[1:] == self.shape(x)[1:]]
        return self.add(
            layers.Concat, [self.pick(*others), x, *self.pick([], [self.pick(*others)])]
        )

    def channels(self, x):
        count = self.shape(x)[0]
        start = int(self.random.integers(count))
        if self.pick(0, 1):
            return self.add(layers.Slice, [x], start, self.pick(count, start + 1))
        return self.add(layers.Shuffle, [x], self.random.permutation(count)[self.pick(0, start) :])

    def pixels(self, x):
        scaling = layers.Scaling("half_pixel", size=(self.pick(3, 8), self.pick(5, 12)))
        kind, *fields = self.pick(
            (layers.Upsample, (2, 1)),
            (layers.Nearest, scaling, "floor"),
            (layers.Bilinear, scaling),
            (layers.Crop, slice(None, None, self.pick(1, -1, 2)), slice(self.pick(0, 1), None)),
            (layers.Pad, (1, 0, 0, 2), self.pick("constant", "constant", "edge")),
        )
        if 0 in kind("", (), "", *fields).shape(self.shape(x)):
            return x
        return self.add(kind, [x], *fields)

    def transposed_conv(self, x):
        return self.add(
            layers.DepthToSpace, [self.conv(x, 6 * self.pick(1, 5, 16))], self.pick((2, 3), (1, 2))
        )

    def space_to_depth(self, x):
        _, height, width = self.shape(x)
        if height % 2 or width % 2:
            return x
        cuts = [(slice(i, None, 2), slice(j, None, 2)) for j, i in np.ndindex(2, 2)]
        return self.conv(
            self.add(layers.Concat, [self.add(layers.Crop, [x], *cut) for cut in cuts])
        )

    def attention(self, x):
        return self.add(layers.Attention, [self.conv(x, 2 * (2 * 4 + 7))], 2, 4, 7, 0.5)

    def rounded_silu(self, x):
        zeros = np.zeros(self.shape(x)[0], np.float32)
        gate = self.add(layers.Rescale, [x], zeros, Activation.SIGMOID, zeros + 1)
        return self.add(layers.Multiply, [x, gate])

    def rounded_tensor(self, x):
        """Only of a rounded map, where no error could carry a value over a tie."""
        if x not in self.grids:
            return x
        grid = Grid(self.grids[x].scale * 3, 20)
        return self.add(layers.ToMap, [self.add(layers.Round, [x], grid)])

    def _constant(self, like):
        shape = tuple(self.pick(1, 1, side) for side in self.shape(like))
        return self.add(layers.Constant, [], self.floats(shape, 0.5, 2))

    def _factors(self, count, rank):
        sides = []
        for _ in range(rank - 1):
            sides.append(self.pick(*(n for n in range(1, count + 1) if count % n == 0)))
            count //= sides[-1]
        return tuple(self.random.permutation([*sides, count]).tolist())

    def tensor_layer(self, x):
        shape = self.shape(x)
        axis, op = (
            int(self.random.integers(len(shape))),
            lambda name, *xs: self.add(layers.Elementwise, xs, name),
        )
        alike = self.pick(*(name for name in self.values if self.shape(name) == shape))
        match self.random.integers(11):
            case 0:
                return op(self.pick("Abs", "Erf", "Sigmoid", "Tanh"), x)
            case 1:
                return op(self.pick("Log", "Sqrt"), op("Exp", op("Tanh", x)))
            case 2:
                return op(self.pick("Add", "Div", "Max", "Min", "Mul", "Sub"), x, self._constant(x))
            case 3:
                return op(self.pick("Add", "Max", "Sub"), alike, x)
            case 4 | 5:
                return self.add(
                    layers.Reshape, [x], self._factors(math.prod(shape), self.pick(1, 2, 3, 4, 8))
                )
            case 6:
                return self.add(
                    layers.Transpose, [x], tuple(self.random.permutation(len(shape)).tolist())
                )
            case 7:
                cuts = (
                    self.pick(slice(None), slice(side // 2, None), slice(None, None, -2))
                    for side in shape
                )
                return self.add(layers.Cut, [x], tuple(cuts))
            case 8:
                return self.add(layers.Join, [x, alike], axis)
            case 9:
                reduced = self.add(layers.Reduce, [x], self.pick("Sum", "Max"), axis)
                return self.pick(
                    op("Sub", x, op("Tanh", reduced)), self.add(layers.Softmax, [x], axis)
                )
        if len(shape) < 2 or shape[-2] > 64:
            return x
        rank = len(shape)
        flipped = self.add(layers.Transpose, [alike], (*range(rank - 2), rank - 1, rank - 2))
        weights = self.add(layers.Constant, [], self.floats((*[1] * (rank - 2), shape[-1], 3)))
        return op("Tanh", self.add(layers.MatMul, [x, self.pick(flipped, weights)]))

    def tensors(self, x):
        for _ in range(self.random.integers(1, 7)):
            x = self.tensor_layer(x)
        return x

    def detour(self, x):
        y = self.tensors(x)
        shape = self.shape(y) if self.values[y].ndim == 3 else self._factors(self.values[y].size, 3)
        return (
            self.add(layers.ToMap, [self.add(layers.Reshape, [y], shape)])
            if max(shape) < 200
            else x
        )

    def fallback(self, x):
        operand = layers.TensorType((1, *self.shape(x)), np.dtype(np.float32))
        y = self.add(layers.Fallback, [x], "Sin", 17, {}, (operand,), 0, 1, operand, self.shape(x))
        return self.add(layers.ToMap, [y])


def random_network(seed, *, fallbacks=False):
    builder = Builder(seed, [(8,), (8, 8, 16), (8, 16, 0)][seed % 3])
    pick = builder.pick
    channels, size = pick(1, 3, 3, 16, 21), pick((6, 8), (7, 5), (1, 19))
    affine = pick({}, {"scale": builder.floats(channels), "bias": builder.floats(channels)})
    if pick(0, 0, 1):
        x = builder.input((*size, channels), layers.Order.CHANNELS_LAST, **affine)
    else:
        x = builder.input((channels, *size), **affine)
    if not pick(0, 1, 1, 1):
        other = builder.input(builder.shape(x), layers.Order.TENSOR)
        x = builder.add(layers.ToMap, [builder.add(layers.Elementwise, [x, other], "Mul")])
    kinds = [
        *["conv", "grouped", "concat", "channels", "pixels"] * 2,
        *["rescale", "pool", "gate", "transposed_conv", "space_to_depth", "attention"],
        *["rounded_silu", "rounded_tensor", "detour", *["fallback"] * 5 * fallbacks],
    ]
    for _ in range(10):
        source = pick(x, x, x, pick(*builder.maps))
        if builder.values[source].size > 6000 or builder.values[source][0].size > 300:
            source = builder.maps[0]
        try:
            x = getattr(builder, pick(*kinds))(source)
        except layers.ShapeError:  # a window is larger than its map
            continue
    read = {name for layer in builder.layers for name in layer.inputs}
    ends = [name for name in builder.maps if name not in read]
    return builder.finish(
        *ends, builder.tensors(x if builder.values[x].size < 6000 else builder.maps[0])
    )
