"""Writing a model as a standard, self-contained ONNX file: in QDQ form if it is quantized."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from cugemm.graph import layers, metadata
from cugemm.graph.builder import Builder, PortShapes
from cugemm.graph.export.head_nodes import add_head
from cugemm.graph.export.layer_nodes import Writer, add_rounding
from cugemm.graph.layers import Layer, Network, Shape
from cugemm.graph.model import Model
from cugemm.graph.ports import PortForm
from cugemm.graph.task import picture_layout
from cugemm.plan import FLOAT32, Port

_USUAL_OPSET = 17
_OPSET_WITH_16_BITS = 21


def _oldest_opset(layer: Layer) -> int:
    match layer:
        # Before 22, ONNX's checker counts a last pooling window that no runtime computes.
        case layers.MaxPool() | layers.AveragePool() if layer.window and layer.window.ceil_mode:
            return 22
        case layers.Round(grid=layers.Grid(bits=16)):
            return _OPSET_WITH_16_BITS
        case layers.Pad(mode="wrap"):
            return 19
        case layers.Bilinear() | layers.Nearest() if "symmetric" in layer.scaling.coordinates:
            return 19
        case layers.Fallback():
            return layer.opset
    return _USUAL_OPSET


def _opset(network: Network) -> int:
    wide = [_OPSET_WITH_16_BITS for grid in network.grids.values() if grid.bits == 16]
    return max([_USUAL_OPSET, *wide, *map(_oldest_opset, network.layers)])


def _is_plain(model: Model, port: str) -> bool:
    """Whether the output needs no Reshape and no Cast."""
    return model.form(port) == PortForm()


def _add_output(builder: Builder, model: Model, port: Port, x: str) -> None:
    name, form = port.name, model.form(port.name)
    if not form.has_batch_axis:
        x = builder.add("Reshape", f"{name}/Reshape", x, np.array(port.shape, np.int64))
    if form.dtype != FLOAT32:
        element = onnx.helper.np_dtype_to_tensor_dtype(form.dtype)
        x = builder.add("Cast", f"{name}/Cast", x, to=element)
    if x != name:
        builder.add("Identity", name, x, output=name)


def _add_layers(
    builder: Builder, model: Model, shapes: Mapping[str, Shape], signed: bool
) -> dict[str, str]:
    """Returns the file's name for each layer's result."""
    network, writer = model.network, Writer(builder, shapes, model)
    port_names = {port.name for port in (*model.inputs, *model.outputs)}
    written: dict[str, str] = {}
    for layer in network.layers:
        count, name = len(builder.nodes), layer.output
        x = writer.add(layer, [written[source] for source in layer.inputs])
        # A port's name is taken, unless this tensor is all that the port is.
        if name in port_names and not (
            network.outputs.get(name) == name and _is_plain(model, name)
        ):
            name = builder.tensor_name(f"{name}/rounded")
        if layer.output in network.grids:
            x = add_rounding(builder, x, network.grids[layer.output], layer.output, signed, name)
        elif len(builder.nodes) > count and builder.nodes[-1].outputs == (x,):
            builder.rename_last_output(name)
            x = name
        written[layer.output] = x
    return written


def _declared_shapes(model: Model, ports: Sequence[Port]) -> PortShapes:
    has_fallback = any(isinstance(layer, layers.Fallback) for layer in model.network.layers)
    is_batched = all(model.form(name).has_batch_axis for name in model.output_names)
    batch = "batch" if is_batched and not has_fallback else 1
    return {
        port.name: (batch, *port.shape) if model.form(port.name).has_batch_axis else port.shape
        for port in ports
    }


def to_onnx(model: Model, *, signed: bool = False) -> onnx.ModelProto:
    """The file has the model's size. Tensors keep their float model's names.

    With `signed`, tensors are stored as signed integers, as TensorRT needs. It takes any batch,
    unless a rare operator or an output without a batch axis binds it to one.
    """
    network = model.network
    shapes = model.tensor_shapes
    ports = [*model.inputs, *model.outputs]
    builder = Builder(_opset(network), reserved=[*shapes, *(port.name for port in ports)])
    written = _add_layers(builder, model, shapes, signed)
    results = {port: written[name] for port, name in network.outputs.items()}
    if head := network.head:
        name = head.output
        if not _is_plain(model, name):
            name = builder.tensor_name(f"{name}/rows")
        add_head(builder, replace(head, output=name), shapes)
        results[head.output] = name
    for port in model.outputs:
        _add_output(builder, model, port, results[port.name])
    layout = picture_layout(model.inputs)
    return builder.model(
        _declared_shapes(model, model.inputs),
        _declared_shapes(model, model.outputs),
        metadata.entries_for(model.metadata, layout.size if layout else None),
        {port.name: model.form(port.name).dtype for port in ports},
    )
