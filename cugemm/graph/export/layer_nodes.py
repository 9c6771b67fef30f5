"""Each layer as ONNX nodes, spelled so that reading them gives the same layer again."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from cugemm.graph import fallback, layers
from cugemm.graph.builder import Builder
from cugemm.graph.layers import Grid, Layer, Order, Shape, Window
from cugemm.graph.model import Model
from cugemm.graph.reading.views import TO_MAP_MARK
from cugemm.plan import FLOAT32, Activation

_END = 2**63 - 1


def add_rounding(
    builder: Builder, x: str, grid: Grid, name: str, signed: bool = False, output: str = ""
) -> str:
    dtype = np.dtype(f"{'int' if signed else 'uint'}{grid.bits}")
    scale = builder.constant(f"{name}/scale", np.float32(grid.scale))
    zero = np.array(grid.zero_point + np.iinfo(dtype).min, dtype)
    zero_point = builder.constant(f"{name}/zero_point", zero)
    stored = builder.add("QuantizeLinear", f"{name}/QuantizeLinear", x, scale, zero_point)
    return builder.add(
        "DequantizeLinear", f"{name}/DequantizeLinear", stored, scale, zero_point, output=output
    )


def _window_attributes(window: Window) -> dict[str, Any]:
    attributes: dict[str, Any] = {"kernel_shape": window.kernel, "strides": window.stride}
    if window.auto_pad == "NOTSET":
        return {**attributes, "pads": window.pads}
    return {**attributes, "auto_pad": window.auto_pad}


def _per_channel(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32)[:, None, None]


class Writer:
    def __init__(self, builder: Builder, shapes: Mapping[str, Shape], model: Model) -> None:
        self.builder, self.shapes, self.model = builder, shapes, model
        self._name = ""  # of the layer being written
        self._is_named = False  # whether one of its nodes has that name yet
        self._constants: set[str] = set()

    def add(self, layer: Layer, sources: Sequence[str]) -> str:
        """Append the layer's nodes, and return the tensor that holds its result."""
        self._name, self._is_named = layer.name, False
        if isinstance(layer, layers.Input):
            return self._input(layer)
        if isinstance(layer, layers.Move):
            return self._move(layer, sources)
        if isinstance(layer, layers.TensorLayer):
            return self._tensor(layer, sources)
        x = self._map(layer, sources)
        if isinstance(layer, layers.Arithmetic):
            x = self._epilogue(layer, x, sources[1:])
        if isinstance(layer, layers.Computed) and layer.gain is not None:
            x = self._node("Mul", x, _per_channel(layer.gain))
        return x

    def _node(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """The first carries the layer's name, which is how reading the file recovers that."""
        name = f"{self._name}/{op}" if self._is_named else self._name
        self._is_named = True
        return self.builder.add(op, name, *inputs, **attributes)

    def _helper(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """A node that never carries the layer's name."""
        return self.builder.add(op, f"{self._name}/{op}", *inputs, **attributes)

    def _input(self, layer: layers.Input) -> str:
        x, rank = layer.name, next(len(p.shape) for p in self.model.inputs if p.name == layer.name)
        if self.model.form(x).dtype != FLOAT32:
            x = self._helper("Cast", x, to=TensorProto.FLOAT)
        if layer.order == Order.CHANNELS_LAST:
            x = self._helper("Transpose", x, perm=[0, rank, *range(1, rank)])
        if layer.order != Order.TENSOR and rank < 3:
            x = self._helper("Unsqueeze", x, [2, 3][: 3 - rank])
        if layer.scale is None or layer.bias is None:
            return x
        x = self._helper("Mul", x, _per_channel(layer.scale))
        return self._helper("Add", x, _per_channel(layer.bias))

    def _weights(self, layer: layers.Conv) -> str:
        builder = self.builder
        weights = builder.constant(f"{layer.name}/weight", layer.weights)
        if layer.weight_scale is None:
            return weights
        shared = (layer.weight_scale == layer.weight_scale[0]).all()
        scale = layer.weight_scale[0] if shared else layer.weight_scale
        return builder.add(
            "DequantizeLinear",
            f"{layer.name}/weight/DequantizeLinear",
            weights,
            builder.constant(f"{layer.name}/weight_scale", scale),
            builder.constant(f"{layer.name}/weight_zero_point", np.zeros(scale.shape, np.int8)),
            axis=0,
        )

    def _map(self, layer: Layer, sources: Sequence[str]) -> str:
        x = sources[0]
        match layer:
            case layers.Conv(window=window):
                weights = self._weights(layer)
                bias = self.builder.constant(f"{layer.name}/bias", layer.bias)
                attributes = _window_attributes(window) | {"dilations": window.dilation}
                groups = {"group": layer.groups} if layer.groups > 1 else {}
                return self._node("Conv", x, weights, bias, **attributes, **groups)
            case layers.Rescale():
                if not layer.is_affine and (layer.activation or layer.has_residual):
                    return x  # the epilogue is all that it does
                x = self._node("Mul", x, _per_channel(layer.scale))
                return self._node("Add", x, _per_channel(layer.bias))
            case layers.AveragePool(window=Window() as window):
                modes = {"ceil_mode": window.ceil_mode, "count_include_pad": layer.counts_padding}
                flags = {name: int(value) for name, value in modes.items()}
                return self._node("AveragePool", x, **_window_attributes(window), **flags)
            case layers.AveragePool():
                return self._node("GlobalAveragePool", x)
            case layers.Broadcast():
                return self._node("Mul" if isinstance(layer, layers.Multiply) else "Add", *sources)
            case layers.Bilinear():
                return self._resize(x, layer.scaling, mode="linear")
            case layers.Attention():
                return self._attention(layer, x)
        assert isinstance(layer, layers.ToMap), layer
        return self._marked(x)

    def _marked(self, x: str) -> str:
        return self.builder.add("Identity", self._name.removesuffix(TO_MAP_MARK) + TO_MAP_MARK, x)

    def _epilogue(self, layer: layers.Arithmetic, x: str, residual: Sequence[str]) -> str:
        if residual and layer.residual_first:
            x = self._node("Add", x, *residual)
        match layer.activation:
            case Activation.RELU:
                x = self._node("Relu", x)
            case Activation.SILU:
                x = self._node("Mul", x, self._helper("Sigmoid", x))
            case Activation.HARD_SWISH:
                x = self._node("HardSwish", x)
            case Activation.CLIP:
                x = self._node("Clip", x, *map(np.float32, layer.limits))
            case Activation.SIGMOID:
                x = self._node("Sigmoid", x)
            case Activation.LEAKY:
                assert layer.slope is not None
                if np.ptp(layer.slope):
                    x = self._node("PRelu", x, _per_channel(layer.slope))
                else:
                    x = self._node("LeakyRelu", x, alpha=float(layer.slope[0]))
        return self._node("Add", x, *residual) if residual and not layer.residual_first else x

    def _attention(self, layer: layers.Attention, x: str) -> str:
        _, height, width = self.shapes[layer.output]
        heads = self._helper("Reshape", x, [0, layer.heads, -1, height * width])
        edges = (0, layer.key_channels, 2 * layer.key_channels, _END)
        queries, keys, values = (
            self._helper("Slice", heads, [edges[i]], [edges[i + 1]], [2]) for i in range(3)
        )
        products = self._helper(
            "MatMul", self._helper("Transpose", queries, perm=[0, 1, 3, 2]), keys
        )
        shares = self._helper("Softmax", self._helper("Mul", products, layer.scale), axis=3)
        mixed = self._helper("MatMul", values, self._helper("Transpose", shares, perm=[0, 1, 3, 2]))
        return self._node("Reshape", mixed, [0, -1, height, width])

    def _resize(self, x: str, scaling: layers.Scaling, **attributes: Any) -> str:
        attributes["coordinate_transformation_mode"] = scaling.coordinates
        if scaling.factors:
            return self._node("Resize", x, "", [1.0, 1.0, *scaling.factors], **attributes)
        sizes = self._helper("Concat", self._helper("Shape", x, end=2), scaling.size, axis=0)
        return self._node("Resize", x, "", "", sizes, **attributes)

    def _slice(self, x: str, index: Sequence[slice], first_axis: int) -> str:
        steps = [cut.step or 1 for cut in index]
        starts, ends = [], []
        for cut, step in zip(index, steps, strict=True):
            starts.append((0 if step > 0 else -1) if cut.start is None else cut.start)
            ends.append((_END if step > 0 else -_END) if cut.stop is None else cut.stop)
        return self._node("Slice", x, starts, ends, np.arange(len(index)) + first_axis, steps)

    def _move(self, layer: layers.Move, sources: Sequence[str]) -> str:
        x = sources[0]
        match layer:
            case layers.GlobalMaxPool():
                return self._node("GlobalMaxPool", x)
            case layers.MaxPool(window=window):
                attributes = _window_attributes(window)
                return self._node("MaxPool", x, ceil_mode=int(window.ceil_mode), **attributes)
            case layers.Concat():
                return self._node("Concat", *sources, axis=1)
            case layers.Slice():
                return self._node("Slice", x, [layer.start], [layer.stop], [1])
            case layers.Shuffle():
                return self._node("Gather", x, layer.channels.astype(np.int64), axis=1)
            case layers.DepthToSpace(factor=(down, across)) if down == across:
                return self._node("DepthToSpace", x, blocksize=down)
            case layers.DepthToSpace():
                blocks = [0, *layer.factor, -1, *self.shapes[layer.inputs[0]][1:]]
                x = self._helper("Reshape", x, blocks)
                x = self._helper("Transpose", x, perm=[0, 3, 4, 1, 5, 2])
                return self._marked(self._node("Reshape", x, [0, *self.shapes[layer.output]]))
            case layers.Upsample():
                scaling = layers.Scaling("asymmetric", layer.factor)
                return self._resize(x, scaling, nearest_mode="floor")
            case layers.Nearest():
                return self._resize(x, layer.scaling, nearest_mode=layer.rounding)
            case layers.Crop():
                return self._slice(x, (layer.rows, layer.columns), 2)
        assert isinstance(layer, layers.Pad), layer
        return self._node("Pad", x, [0, 0, *layer.pads[:2], 0, 0, *layer.pads[2:]], mode=layer.mode)

    def _for_whole_batch(self, constant: str, rank: int) -> str:
        batch = self._helper("Shape", self.model.inputs[0].name, end=1)
        return self._helper("Expand", constant, self._helper("Concat", batch, [1] * rank, axis=0))

    def _tensor(self, layer: layers.TensorLayer, sources: Sequence[str]) -> str:
        match layer:
            case layers.Constant():
                name = self.builder.constant(layer.name, layer.value[None])
                self._constants.add(name)
                return name
            case layers.Elementwise():
                return self._node(layer.op, *sources)
            case layers.Round():
                return add_rounding(self.builder, sources[0], layer.grid, layer.name)
            case layers.Reshape():
                return self._node("Reshape", *sources, np.array([0, *layer.target], np.int64))
            case layers.Transpose():
                return self._node("Transpose", *sources, perm=[0, *(i + 1 for i in layer.axes)])
            case layers.Cut():
                return self._slice(sources[0], layer.index, 1)
            case layers.Join():
                rank = len(self.shapes[layer.output])
                parts = (
                    self._for_whole_batch(x, rank) if x in self._constants else x for x in sources
                )
                return self._node("Concat", *parts, axis=layer.axis + 1)
            case layers.Reduce(op="Max") if self.builder.opset < 18:
                return self._node("ReduceMax", *sources, axes=[layer.axis + 1])
            case layers.Reduce():
                return self._node(f"Reduce{layer.op}", *sources, [layer.axis + 1])
            case layers.Softmax():
                return self._node("Softmax", *sources, axis=layer.axis + 1)
            case layers.MatMul():
                return self._node("MatMul", *sources)
        assert isinstance(layer, layers.Fallback), layer
        return self._fallback(layer, sources)

    def _fallback(self, layer: layers.Fallback, sources: Sequence[str]) -> str:
        """The file's own node, brought to our opset, between casts and reshapes."""
        graph = fallback.upgraded(fallback.model_of(layer), self.builder.opset).graph
        names: dict[str, Any] = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
        operands = (x for x in layer.operands if isinstance(x, layers.TensorType))
        for port, x, operand in zip(graph.input, sources, operands, strict=False):
            x = self._helper("Reshape", x, np.array(operand.shape, np.int64))
            element = helper.np_dtype_to_tensor_dtype(operand.dtype)
            names[port.name] = self._helper("Cast", x, to=element)
        for node in graph.node:
            outputs = [self.builder.tensor_name(f"{layer.name}/{name}") for name in node.output]
            names.update(zip(node.output, outputs, strict=True))
            attributes = {x.name: helper.get_attribute_value(x) for x in node.attribute}
            inputs = [names[name] if name else "" for name in node.input]
            name = layer.name if node.op_type == layer.op else f"{layer.name}/{node.op_type}"
            self.builder.add_many(node.op_type, name, inputs, outputs, **attributes)
        x = self._helper("Cast", names[graph.output[layer.position].name], to=TensorProto.FLOAT)
        return self._helper("Reshape", x, np.array([1, *layer.result_shape], np.int64))
