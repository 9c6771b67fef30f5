"""Reading an ONNX file, and saying what is wrong with one that cannot be read."""

import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, TensorProto, external_data_helper, helper, numpy_helper

from cugemm.errors import ModelError
from cugemm.graph.nodes import Branch, Declared, Graph, Node, in_order, producers_of

OPSETS = range(7, 29)
MAX_MODEL_BYTES = 2**31 - 1
MAX_NODES = 100_000
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)

_STANDARD_DOMAINS = ("", "ai.onnx")
_ELEMENT_BYTES: dict[int, int] = dict(zip(FLOAT_TYPES, (4, 2, 8), strict=True))  # else 1 or more
_BAD_FUNCTIONS = "its functions cannot be read. Export it again."
_TOO_MANY_WEIGHTS = "its weights are over 2 GiB, the limit for a model."
_CHECKPOINT = (
    "this is a PyTorch checkpoint or another archive, not an ONNX model. "
    "Export it first, for example with `yolo export model=best.pt format=onnx`."
)
_SIGNATURE_BYTES = 64
_OTHER_KINDS = {
    (b"PK\x03\x04", b"\x80\x02", b"\x80\x04"): _CHECKPOINT,
    (b"version https://git-lfs",): "this is a Git LFS pointer. Fetch the model: `git lfs pull`.",
    (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"BM", b"II*\0", b"MM\0*"): (
        "this is a picture, not an ONNX model. Give the .onnx file as the model."
    ),
}


def _strings(proto: onnx.ModelProto) -> Iterator[str]:
    for node in proto.graph.node:
        yield from (node.name, node.op_type, *node.output)
    for value in proto.graph.input:
        yield value.name
    for entry in proto.metadata_props:
        yield from (entry.key, entry.value)


def _content(path: Path) -> bytes:
    """What can be refused by its size or its first bytes is not read."""
    if path.stat().st_size > MAX_MODEL_BYTES:
        raise ModelError("the file is over 2 GiB, the limit for a model.")
    if not path.is_file():  # A device or a pipe has no size, and may have no end.
        raise ModelError("this is a folder or a device. Give the path of an .onnx file.")
    with path.open("rb") as file:
        start = file.read(_SIGNATURE_BYTES)
    if not start:
        raise ModelError("the file is empty. Export or download it again.")
    for signatures, problem in _OTHER_KINDS.items():
        if start.startswith(signatures):
            raise ModelError(problem)
    return path.read_bytes()


def _parse(path: Path) -> onnx.ModelProto:
    try:
        data = _content(path)
    except OSError as error:
        raise ModelError(f"{error.strerror}. Give the path of an .onnx file.") from error
    damaged = "the file is cut short or is not an ONNX model. Export or download it again."
    try:
        proto = onnx.load_model_from_string(data)
    except DecodeError as error:
        raise ModelError(damaged) from error
    # Protobuf gives bytes for a string that is not UTF-8.
    if not (proto.graph.output and proto.opset_import) or bytes in map(type, _strings(proto)):
        raise ModelError(damaged)
    return proto


def _check_size(proto: onnx.ModelProto) -> None:
    """Before functions are inlined and data files are read, as those are what costs."""
    bodies = {(each.domain, each.name, each.overload): each.node for each in proto.functions}

    @cache
    def of_function(key: tuple[str, str, str]) -> int:
        return count(bodies[key])

    def count(nodes: Iterable[onnx.NodeProto]) -> int:
        total = 0
        for node in nodes:
            key = (node.domain, node.op_type, node.overload)
            total += of_function(key) if key in bodies else 1
            total += sum(count(x.g.node) for x in node.attribute if x.type == AttributeProto.GRAPH)
        return total

    try:
        node_count = count(proto.graph.node) if bodies else len(proto.graph.node)
    except RecursionError:
        raise ModelError(_BAD_FUNCTIONS) from None
    if node_count > MAX_NODES:
        raise ModelError(f"it has more than {MAX_NODES:,} nodes, the limit for a model.")
    external = filter(external_data_helper.uses_external_data, proto.graph.initializer)
    sizes_bytes = (math.prod(x.dims) * _ELEMENT_BYTES.get(x.data_type, 1) for x in external)
    if sum(sizes_bytes) > MAX_MODEL_BYTES:
        raise ModelError(_TOO_MANY_WEIGHTS)


def _inlined(proto: onnx.ModelProto) -> onnx.ModelProto:
    from onnx import inliner

    try:
        return inliner.inline_local_functions(proto)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise ModelError(_BAD_FUNCTIONS) from error


class _Tensors:
    """Turns stored tensors into arrays; floats become float32, in which we compute."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._external_bytes = 0
        self.files: set[Path] = set()

    def array(self, tensor: TensorProto) -> np.ndarray:
        if external_data_helper.uses_external_data(tensor):
            self._load_external(tensor)
        values = numpy_helper.to_array(tensor)
        return values.astype(np.float32, copy=False) if values.dtype.kind == "f" else values

    def _load_external(self, tensor: TensorProto) -> None:
        info = external_data_helper.ExternalDataInfo(tensor)
        path = (self._folder / info.location).resolve()
        if not path.is_relative_to(self._folder.resolve()):
            raise ModelError(
                f"its data file {info.location!r} is outside the model's folder. "
                "Save the model again with its data beside it."
            )
        if not path.is_file():
            raise ModelError(
                f"its data file {info.location!r} is missing. Copy it into the model's folder."
            )
        offset = info.offset or 0
        remaining = path.stat().st_size - offset
        length = info.length or remaining
        if not 0 <= length <= remaining:
            raise ModelError(f"its data file {info.location!r} is cut short. Copy it again.")
        self._external_bytes += length
        if self._external_bytes > MAX_MODEL_BYTES:
            raise ModelError(_TOO_MANY_WEIGHTS)
        self.files.add(path)
        with path.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
        tensor.data_location = TensorProto.DEFAULT

    def attribute(self, attribute: AttributeProto) -> Any:
        if attribute.type == AttributeProto.TENSOR:
            return self.array(attribute.t)
        if attribute.type == AttributeProto.STRING:
            return attribute.s.decode()
        return helper.get_attribute_value(attribute)


def _node(node: onnx.NodeProto, tensors: _Tensors) -> Node:
    op = node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
    attributes = {attribute.name: tensors.attribute(attribute) for attribute in node.attribute}
    inputs, outputs = tuple(node.input), tuple(node.output)
    for name in ("then_branch", "else_branch") if op == "If" else ():
        graph = attributes[name]
        attributes[name] = Branch(
            [_node(inner, tensors) for inner in graph.node],
            {tensor.name: tensors.array(tensor) for tensor in graph.initializer},
            tuple(value.name for value in graph.output),
        )
        inputs += tuple(attributes[name].captured)
    return Node(op, node.name or "".join(outputs[:1]), inputs, outputs, attributes)


def _declared(value: onnx.ValueInfoProto) -> Declared:
    tensor = value.type.tensor_type
    if tensor.elem_type not in (*FLOAT_TYPES, TensorProto.UINT8, TensorProto.INT8):
        raise ModelError(
            f"its input {value.name!r} is neither floats nor bytes. Export it with a float input."
        )
    element = TensorProto.FLOAT if tensor.elem_type in FLOAT_TYPES else tensor.elem_type
    sides = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim)
    return Declared(sides, helper.tensor_dtype_to_np_dtype(element))


def _without_unread_outputs(node: Node, read: Container[str]) -> Node:
    """Such as a MaxPool's indices."""
    has_optional_outputs = node.op in ("Dropout", "MaxPool", "LayerNormalization")
    if has_optional_outputs and not any(name in read for name in node.outputs[1:]):
        return replace(node, outputs=node.outputs[:1])
    return node


def _check_names(graph: Graph, nodes: list[Node]) -> None:
    made = Counter([*graph.inputs, *graph.constants, *(n for node in nodes for n in node.outputs)])
    for name in (*graph.outputs, *(name for node in graph.nodes for name in node.inputs)):
        if name and made[name] != 1:
            raise ModelError(
                f"the tensor {name!r} is defined {made[name]} times. Export the model again."
            )
    if len(set(graph.outputs)) < len(graph.outputs):
        raise ModelError("two outputs have the same name. Export the model again.")


def read_graph(path: Path) -> Graph:
    """The nodes that the file's outputs need. Errors leave it to the caller to name the file."""
    proto = _parse(path)
    _check_size(proto)
    if proto.functions:  # newer exporters keep modules and compound operators as functions
        proto = _inlined(proto)
    versions = [entry.version for entry in proto.opset_import if entry.domain in _STANDARD_DOMAINS]
    opset = max(versions, default=0)
    if opset not in OPSETS:
        raise ModelError(
            f"it uses opset {opset}, and cugemm reads {OPSETS[0]} to {OPSETS[-1]}. "
            "Export it with opset 17."
        )
    tensors = _Tensors(path.parent)
    try:
        constants = {tensor.name: tensors.array(tensor) for tensor in proto.graph.initializer}
        nodes = [_node(node, tensors) for node in proto.graph.node]
    except (ValueError, TypeError, KeyError, AttributeError, OSError) as error:
        raise ModelError(f"its data cannot be read ({error}). Export it again.") from error
    inputs = {v.name: _declared(v) for v in proto.graph.input if v.name not in constants}
    outputs = tuple(value.name for value in proto.graph.output)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    read = {*outputs, *(name for node in nodes for name in node.inputs if name)}
    ordered = in_order(producers_of(nodes), outputs)
    needed = [_without_unread_outputs(node, read) for node in ordered]
    files = (path.resolve(), *sorted(tensors.files))
    graph = Graph(needed, constants, inputs, outputs, opset, metadata, files)
    _check_names(graph, nodes)
    return graph
