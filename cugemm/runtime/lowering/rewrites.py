"""Changes to a network of one size that keep its values, and make its plan simpler or cheaper."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cugemm.graph import layers
from cugemm.graph.layers import Grid, Layer, Network, Shape, Window
from cugemm.plan import CHANNEL_ALIGNMENT, Activation
from cugemm.runtime.lowering.tables import with_tables

# Moving one channel of a pixel costs about as much as this many multiply-adds (an estimate).
_MACS_PER_MOVE = 64


@dataclass(frozen=True, eq=False)
class _Picked(layers.PixelMove):
    """Several pixel moves in one."""

    rows: np.ndarray
    columns: np.ndarray

    def sources(self, size: Shape, axis: int) -> np.ndarray:
        return (self.rows, self.columns)[axis]


def without_unread(network: Network) -> Network:
    wanted, kept = set(network.results), []
    for layer in reversed(network.layers):
        if layer.output in wanted or isinstance(layer, layers.Input):
            wanted.update(layer.inputs)
            kept.append(layer)
    return replace(network, layers=tuple(reversed(kept)))


def _pads(window: Window, size: Shape) -> list[int]:
    """Top, left, bottom and right: just enough for the windows that there are."""
    counts, near = window.fit(size)
    ends = [(counts[i] - 1) * window.stride[i] + window.reach(i) - near[i] for i in (0, 1)]
    return [*near, *(max(0, end - side) for end, side in zip(ends, size, strict=True))]


def _with_pads(window: Window, pads: np.ndarray) -> Window:
    top, left, bottom, right = pads.tolist()
    return Window(window.kernel, window.stride, window.dilation, (top, left, bottom, right))


def _identity(name: str, inputs: tuple[str, ...], output: str, channels: int) -> layers.Rescale:
    zeros = np.zeros(channels, np.float32)
    return layers.Rescale(name, inputs, output, zeros, Activation.NONE, zeros + 1)


class _Rewriting:
    def __init__(self, network: Network, shapes: Mapping[str, Shape]) -> None:
        self.layers: list[Layer] = []
        self.grids, self.shapes = dict(network.grids), dict(shapes)
        self._reads = network.read_counts() + Counter(network.results)
        self._makers: dict[str, Layer] = {}
        self._concats: dict[tuple[Grid | None, tuple[str, ...]], str] = {}
        readers = (layer for layer in network.layers if not isinstance(layer, layers.TensorLayer))
        self._read_as_maps = {name for layer in readers for name in layer.inputs}
        for layer in network.layers:
            self._add(layer)

    def _keep(self, layer: Layer) -> None:
        self.layers.append(layer)
        self._makers[layer.output] = layer

    def _fresh(self, layer: Layer, purpose: str) -> Layer:
        """`layer`, with a new name for its output."""
        name = f"{layer.output} {purpose}"
        while name in self.shapes:
            name += "'"
        self.shapes[name] = layer.shape(*(self.shapes[each] for each in layer.inputs))
        return replace(layer, output=name)

    def _moved(self, move: layers.Move) -> str:
        """Adds a move that `move.output` only lends a name to, and gives its result."""
        added = self._fresh(move, "input")
        if grid := self.grids.get(move.inputs[0]):
            self.grids[added.output] = grid
        self._add(added)
        return added.output

    def _add(self, layer: Layer) -> None:
        shape = self.shapes[layer.output]
        match layer:
            case layers.Computed(gain=np.ndarray() as gain) if layer.output not in self.grids:
                # An epilogue applies a gain as it rounds, and this result is not rounded.
                plain = self._fresh(replace(layer, gain=None), "before gain")
                self._add(plain)
                scaling = _identity(f"{layer.name} gain", (plain.output,), layer.output, shape[0])
                layer = replace(scaling, scale=gain)
            case layers.BroadcastAdd():
                inputs = (layer.inputs[0], self._expanded(layer, shape))
                layer = replace(
                    _identity(layer.name, inputs, layer.output, shape[0]), gain=layer.gain
                )
            case layers.Multiply():
                size = self.shapes[layer.inputs[1]][1:]
                inputs = (layer.inputs[0], self._expanded(layer, (shape[0], *size)))
                layer = replace(layer, inputs=inputs)
            case layers.Conv():
                layer = self._conv(layer)
            case layers.AveragePool() | layers.MaxPool():
                layer = self._pool(layer)
            case layers.Shuffle() | layers.Slice():
                layer = self._channel_move(layer)
            case layers.PixelMove():
                layer = self._pixel_move(layer)
            case layers.Concat():
                layer = self._concat(layer)
            case layers.DepthToSpace() if shape[0] % CHANNEL_ALIGNMENT:
                layer = self._depth_to_space(layer)
        self._keep(layer)

    def _concat(self, layer: layers.Concat) -> Layer:
        """One that extends an earlier one, as in DenseNet, holds that in place of copies."""
        grid, inputs = self.grids.get(layer.output), layer.inputs
        self._concats[grid, inputs] = layer.output
        for count in range(len(inputs) - 1, 0, -1):
            if earlier := self._concats.get((grid, inputs[:count])):
                return replace(layer, inputs=(earlier, *inputs[count:]))
        return layer

    def _depth_to_space(self, layer: layers.DepthToSpace) -> Layer:
        """As tensor layers where it can be, because as a map each phase would need its filler."""
        if layer.output in self._read_as_maps:
            return layer
        shape, size = self.shapes[layer.output], self.shapes[layer.inputs[0]][1:]
        blocks = (*layer.factor, shape[0], *size)
        phases = self._fresh(
            layers.Reshape(layer.name, layer.inputs, layer.output, blocks), "phases"
        )
        moved = layers.Transpose(layer.name, (phases.output,), layer.output, (2, 3, 0, 4, 1))
        pixels = self._fresh(moved, "pixels")
        self._keep(phases)
        self._keep(pixels)
        return layers.Reshape(layer.name, (pixels.output,), layer.output, shape)

    def _expanded(self, layer: layers.Broadcast, shape: Shape) -> str:
        """The second input, repeated to `shape`."""
        name, label = layer.inputs[1], f"{layer.name} input"
        if self.shapes[name][0] != shape[0]:
            name = self._moved(layers.Shuffle(label, (name,), name, np.zeros(shape[0], np.int64)))
        if (size := self.shapes[name][1:]) != shape[1:]:
            factor = (shape[1] // size[0], shape[2] // size[1])
            name = self._moved(layers.Upsample(label, (name,), name, factor))
        return name

    def _channel_move(self, layer: layers.Shuffle | layers.Slice) -> Layer:
        def picks(move: layers.Shuffle | layers.Slice) -> np.ndarray:
            if isinstance(move, layers.Slice):
                return np.arange(move.start, move.stop)
            return move.channels

        maker = self._makers[layer.inputs[0]]
        if isinstance(maker, layers.Shuffle) or (
            isinstance(maker, layers.Slice) and isinstance(layer, layers.Shuffle)
        ):
            channels = picks(maker)[picks(layer)]
            return layers.Shuffle(layer.name, maker.inputs, layer.output, channels)
        if (
            isinstance(layer, layers.Shuffle)
            and isinstance(maker, layers.Conv)
            and (maker.groups, len(maker.inputs), self._reads[maker.output]) == (1, 1, 1)
            and len(layer.channels) <= len(maker.weights)
        ):
            fields = ("weights", "weight_scale", "bias", "slope", "gain")
            arrays = {name: getattr(maker, name) for name in fields}
            picked = {name: x[layer.channels] for name, x in arrays.items() if x is not None}
            return replace(maker, output=layer.output, **picked)
        return layer

    def _sources(self, name: str) -> tuple[str, list[np.ndarray]]:
        """The map from which a pixel move, if any, makes this one, and its rows and columns."""
        maker = self._makers[name]
        if isinstance(maker, layers.PixelMove):
            size = self.shapes[maker.inputs[0]][1:]
            return maker.inputs[0], [maker.sources(size, axis) for axis in (0, 1)]
        return name, [np.arange(side) for side in self.shapes[name][1:]]

    def _pixel_move(self, layer: layers.PixelMove) -> Layer:
        source, earlier = self._sources(layer.inputs[0])
        size = self.shapes[layer.inputs[0]][1:]
        # The appended -1 is what an index of -1 picks.
        rows, columns = (np.append(earlier[i], -1)[layer.sources(size, i)] for i in (0, 1))
        channels, height, width = self.shapes[source]
        if np.array_equal(rows, np.arange(height)) and np.array_equal(columns, np.arange(width)):
            return layers.Slice(layer.name, (source,), layer.output, 0, channels)
        return _Picked(layer.name, (source,), layer.output, rows, columns)

    def _zero_padding(self, name: str) -> tuple[str, np.ndarray] | None:
        """If this map is another with zeros around it: that one, and the four pads."""
        source, picks = self._sources(name)
        near, far = [], []
        for found, side in zip(picks, self.shapes[source][1:], strict=True):
            near.append(int(np.argmax(found >= 0)))
            far.append(len(found) - side - near[-1])
            if far[-1] < 0 or not np.array_equal(
                found + 1, np.pad(np.arange(side) + 1, (near[-1], far[-1]))
            ):
                return None
        return None if source == name else (source, np.array(near + far))

    def _pool(self, layer: layers.AveragePool | layers.MaxPool) -> Layer:
        name, window = layer.inputs[0], layer.window
        if window is None or not (padding := self._zero_padding(name)):
            return layer
        source, pads = padding
        if any(_pads(window, self.shapes[name][1:])):
            return layer
        if isinstance(layer, layers.AveragePool):
            window = _with_pads(window, pads)
            return replace(layer, inputs=(source,), window=window, counts_padding=True)
        # Zeros change no maximum of values that cannot be negative.
        grid = self.grids.get(source)
        if grid and grid.zero_point == 0 and (pads < window.kernel * 2).all():
            return replace(layer, inputs=(source,), window=_with_pads(window, pads))
        return layer

    def _conv(self, layer: layers.Conv) -> layers.Conv:
        name = layer.inputs[0]
        if padding := self._zero_padding(name):
            pads = padding[1] + _pads(layer.window, self.shapes[name][1:])
            layer = _reading(layer, padding[0], window=_with_pads(layer.window, pads))
        layer = _without_idle_taps(layer, self.shapes[layer.inputs[0]][1:])
        if layer.groups == 1:
            return self._through_shuffle(self._through_space_to_depth(layer))
        name, count = layer.inputs[0], len(layer.weights)
        if layer.weights.shape[1] == 1 and count > layer.groups:  # several filters per channel
            channels = np.arange(count) // (count // layer.groups)
            repeated = self._moved(layers.Shuffle(f"{layer.name} input", (name,), name, channels))
            layer = _reading(layer, repeated, groups=count)
        grid = self.grids.get(name)
        if layer.is_depthwise and grid and layer.weight_scale is not None:
            total = np.abs(layer.weights.astype(np.int32)).sum(axis=(1, 2, 3)).max()
            if grid.top * int(total) >= 2**31:
                return replace(layer, weights=layer.float_weights(), weight_scale=None)
        return layer

    def _through_shuffle(self, layer: layers.Conv) -> layers.Conv:
        shuffle = self._makers[layer.inputs[0]]
        if not isinstance(shuffle, layers.Shuffle):
            return layer
        count, channels, *kernel = layer.weights.shape
        width = self.shapes[shuffle.inputs[0]][0]
        added_macs = (width - channels) * count * math.prod(kernel)
        if len(set(shuffle.channels.tolist())) < channels or added_macs > _MACS_PER_MOVE * channels:
            return layer
        weights = np.zeros((count, width, *kernel), layer.weights.dtype)
        weights[:, shuffle.channels] = layer.weights
        return _reading(layer, shuffle.inputs[0], weights=weights)

    def _through_space_to_depth(self, layer: layers.Conv) -> layers.Conv:
        """A convolution of one map's interleaved slices, as in YOLOX, is a larger one of it."""
        concat = self._makers[layer.inputs[0]]
        if not isinstance(concat, layers.Concat) or layer.window.dilation != (1, 1):
            return layer
        names, picks = zip(*map(self._sources, concat.inputs), strict=True)
        source, size = names[0], self.shapes[concat.output][1:]
        channels, *whole = self.shapes[source]
        step, rest = np.divmod(whole, size)
        phases = [(int(rows[0]), int(columns[0])) for rows, columns in picks]
        if (
            set(names) != {source}
            or rest.any()
            or self.grids.get(source) != self.grids.get(concat.output)
            or sorted(phases) != list(np.ndindex(*step))
            or not all(
                np.array_equal(pair[i], np.arange(pair[i][0], whole[i], step[i]))
                for pair in picks
                for i in (0, 1)
            )
        ):
            return layer
        (down, across), window = step.tolist(), layer.window
        kernel = (window.kernel[0] * down, window.kernel[1] * across)
        weights = np.zeros((len(layer.weights), channels, *kernel), layer.weights.dtype)
        for (row, column), part in zip(
            phases, np.split(layer.weights, len(phases), 1), strict=True
        ):
            weights[:, :, row::down, column::across] = part
        larger = Window(kernel, (window.stride[0] * down, window.stride[1] * across))
        larger = _with_pads(larger, np.tile(step, 2) * _pads(window, size))
        return _reading(layer, source, weights=weights, window=larger)


def _without_idle_taps(layer: layers.Conv, size: Shape) -> layers.Conv:
    """On a tiny map, a kernel's outer rows or columns may only ever lie on the padding."""
    window, pads = layer.window, np.reshape(_pads(layer.window, size), (2, 2))
    travel = (np.array(window.fit(size)[0]) - 1) * window.stride
    # Dropping a tap takes its spacing off a pad, which may not turn negative.
    idle = np.minimum(-(np.minimum(travel - pads, 0) // window.dilation), pads // window.dilation)
    (top, left), (bottom, right) = idle[0], window.kernel - idle[1]
    if not idle.any() or top >= bottom or left >= right:
        return layer
    weights = layer.weights[:, :, top:bottom, left:right].copy()
    smaller = replace(window, kernel=weights.shape[2:])
    return replace(
        layer, weights=weights, window=_with_pads(smaller, (pads - idle * window.dilation).ravel())
    )


def _reading(layer: layers.Conv, source: str, **changes: Any) -> layers.Conv:
    return replace(layer, inputs=(source, *layer.inputs[1:]), **changes)


def rewrite(network: Network, shapes: Mapping[str, Shape]) -> tuple[Network, dict[str, Shape]]:
    """The new network and its shapes. A tensor that keeps its name keeps its values."""
    done = _Rewriting(without_unread(with_tables(network)), shapes)
    return without_unread(
        replace(network, layers=tuple(done.layers), grids=done.grids)
    ), done.shapes
