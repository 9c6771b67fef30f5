"""Writing ONNX graphs node by node."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from cugemm.graph.nodes import Node

PortShapes = Mapping[str, Sequence[int | str]]
"""Ports by name; a string is a dynamic axis."""


def fresh_name(wanted: str, taken: set[str]) -> str:
    name, count = wanted, 0
    while name in taken:
        count += 1
        name = f"{wanted}_{count}"
    taken.add(name)
    return name


def _node_proto(node: Node) -> onnx.NodeProto:
    attributes = {
        name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for name, value in node.attributes.items()
    }
    return helper.make_node(node.op, node.inputs, node.outputs, node.name, **attributes)


class Builder:
    def __init__(self, opset: int = 17, reserved: Iterable[str] = ()) -> None:
        """Names in `reserved` are given only to tensors that ask for them with `output`."""
        self.opset = opset
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}
        self._tensor_names = set(reserved)
        self._node_names: set[str] = set()

    def tensor_name(self, wanted: str) -> str:
        return fresh_name(wanted, self._tensor_names)

    def constant(self, name: str, value: Any) -> str:
        """Python integers become int64, and Python floats float32."""
        array = np.asarray(value)
        name = self.tensor_name(name)
        self.constants[name] = array.astype(np.float32) if array.dtype == np.float64 else array
        return name

    def add_many(
        self, op: str, name: str, inputs: Sequence[Any], outputs: Sequence[str], **attributes: Any
    ) -> None:
        name = fresh_name(name, self._node_names)
        sources = [
            value if isinstance(value, str) else self.constant(f"{name}_input_{index}", value)
            for index, value in enumerate(inputs)
        ]
        self.nodes.append(Node(op, name, tuple(sources), tuple(outputs), attributes))

    def add(self, op: str, name: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Append a node and return its output. Inputs are tensor names, or constant values."""
        output = output or self.tensor_name(f"{name}_output_0")
        self.add_many(op, name, inputs, [output], **attributes)
        return output

    def rename_last_output(self, name: str) -> None:
        self.nodes[-1] = replace(self.nodes[-1], outputs=(name,))

    def model(
        self,
        inputs: PortShapes,
        outputs: PortShapes,
        metadata: Mapping[str, str],
        dtypes: Mapping[str, np.dtype] | None = None,
    ) -> onnx.ModelProto:
        """Ports are float32, unless `dtypes` names them."""
        types = {name: helper.np_dtype_to_tensor_dtype(x) for name, x in (dtypes or {}).items()}

        def ports(declared: PortShapes) -> list[onnx.ValueInfoProto]:
            return [
                helper.make_tensor_value_info(name, types.get(name, TensorProto.FLOAT), shape)
                for name, shape in declared.items()
            ]

        nodes = list(map(_node_proto, self.nodes))
        tensors = [numpy_helper.from_array(value, name) for name, value in self.constants.items()]
        opsets = [helper.make_opsetid("", self.opset)]
        proto = helper.make_model(
            helper.make_graph(nodes, "main_graph", ports(inputs), ports(outputs), tensors),
            producer_name="cugemm",
            opset_imports=opsets,
            ir_version=helper.find_min_ir_version_for(opsets),
        )
        helper.set_model_props(proto, dict(metadata))
        return proto
