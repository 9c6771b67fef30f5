"""The ONNX graphs that peers are given."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, version_converter

from cugemm.graph import layers
from cugemm.graph.export import to_onnx
from cugemm.graph.model import Model

_OLDEST_OPSET = 11  # whose files the peers' quantizers can be relied on to read
_PER_CHANNEL_OPSET = 13
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def dequantized(model: Model) -> Model:
    """A quantized model's weights as real numbers, and nothing that rounds."""
    network = model.network.with_float_weights()
    sources: dict[str, str] = {}
    kept = []
    for layer in network.layers:
        inputs = tuple(sources.get(name, name) for name in layer.inputs)
        if isinstance(layer, layers.Round):
            sources[layer.output] = inputs[0]
        else:
            kept.append(replace(layer, inputs=inputs))
    outputs = {port: sources.get(name, name) for port, name in network.outputs.items()}
    network = replace(network, layers=tuple(kept), outputs=outputs, grids={})
    return replace(model, network=network, files=())


def _fixed(proto: onnx.ModelProto, model: Model, batch: int) -> onnx.ModelProto | None:
    """With constant input shapes, on which peers are fastest. None if the graph has others."""
    graph = proto.graph
    # Old exporters list weights as inputs, which keeps runtimes from folding them.
    inputs = [next(x for x in graph.input if x.name == port.name) for port in model.inputs]
    for value, port in zip(inputs, model.inputs, strict=True):
        for axis, side in zip(value.type.tensor_type.shape.dim, (batch, *port.shape), strict=True):
            if axis.dim_value > 0 and axis.dim_value != side:
                return None
            axis.dim_value = side
    del graph.input[:], graph.value_info[:]
    graph.input.extend(inputs)
    for value in graph.output:
        for axis in value.type.tensor_type.shape.dim:
            axis.Clear()  # Exporters leave wrong sides here.
    for index, node in enumerate(graph.node):
        node.name = node.name or f"{node.op_type} {index}"
    proto.ir_version = max(proto.ir_version, 4)
    return proto


def as_given(model: Model, batch: int) -> onnx.ModelProto | None:
    """The model's own file at its size, if that takes this batch."""
    return _fixed(onnx.load(model.files[0]), model, batch) if model.files else None


def float_graph(model: Model, batch: int) -> onnx.ModelProto | None:
    """In float32: the user's own graph if it allows this size and batch, and else an export.

    None if no graph can take the batch.
    """
    if proto := as_given(model, batch):
        opset = next(each.version for each in proto.opset_import if each.domain in ("", "ai.onnx"))
        with suppress(RuntimeError, version_converter.ConvertError):
            if _OLDEST_OPSET <= opset < _PER_CHANNEL_OPSET:
                proto = version_converter.convert_version(proto, _PER_CHANNEL_OPSET)
            if opset >= _OLDEST_OPSET:
                return _retyped(proto, TensorProto.FLOAT16, TensorProto.FLOAT)
    return _fixed(to_onnx(model), model, batch)


def half_graph(model: Model, batch: int) -> onnx.ModelProto | None:
    """In float16 throughout, since TensorRT 11 takes its precision from the file alone."""
    proto = float_graph(model, batch)
    return proto and _retyped(proto, TensorProto.FLOAT, TensorProto.FLOAT16)


def _constants(graph: onnx.GraphProto) -> Iterator[tuple[str, TensorProto]]:
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    yield from ((node.output[0], each.t) for node in graph.node for each in node.attribute)


def _retyped(proto: onnx.ModelProto, old: int, new: int) -> onnx.ModelProto:
    graph = proto.graph
    always_single = {x for node in graph.node if node.op_type == "Resize" for x in node.input[2:3]}
    for name, tensor in _constants(graph):
        if tensor.data_type == old and name not in always_single:
            with np.errstate(over="ignore"):
                values = numpy_helper.to_array(tensor).astype(helper.tensor_dtype_to_np_dtype(new))
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for attribute in (each for node in graph.node for each in node.attribute):
        if (attribute.name, attribute.i) == ("to", old):
            attribute.i = new
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == old:
            value.type.tensor_type.elem_type = new
    return proto


def head_nodes(proto: onnx.ModelProto) -> list[str]:
    """The nodes after the last layers with weights of their own. Peers leave them in float.

    A product that reads a Softmax is not such a layer: that is how YOLOv8 decodes its boxes.
    """
    nodes = proto.graph.node
    softmaxed = {name for node in nodes if node.op_type == "Softmax" for name in node.output}
    for node in nodes:
        if node.op_type != "Conv" and softmaxed.intersection(node.input):
            softmaxed.update(node.output)
    feeds_layer: set[str] = set()
    head = []
    for node in reversed(nodes):
        is_layer = node.op_type in _WEIGHTED and softmaxed.isdisjoint(node.input)
        if is_layer or feeds_layer.intersection(node.output):
            feeds_layer.update(node.input)
        else:
            head.append(node.name)
    return head
