"""From a file's nodes to layers: constants are folded, and what is not supported is listed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cugemm.errors import ModelError
from cugemm.graph import head, layers, operators, qdq, translators
from cugemm.graph.layers import Grid, Layer, Network, Shape
from cugemm.graph.nodes import Graph, Node, UnsupportedError, in_order, producers_of
from cugemm.graph.translators import Map

FOREIGN_QDQ = (
    "it was quantized by another tool in a form that cugemm cannot run exactly: {}. "
    "Run `cugemm quantize` on the float model."
)
_NAMES_SHOWN = 3


def _with_swish(graph: Graph) -> Graph:
    """Exporters write SiLU as x * Sigmoid(x)."""
    producers = producers_of(graph.nodes)
    gates = producers_of(n for n in graph.nodes if n.op == "Sigmoid" and not n.attributes)
    for node in graph.nodes:
        if node.op == "Mul" and len(node.inputs) == 2:
            for x, gate in (node.inputs, node.inputs[::-1]):
                if gate in gates and gates[gate].inputs == (x,):
                    producers |= producers_of([replace(node, op="Swish", inputs=(x,))])
    return replace(graph, nodes=in_order(producers, graph.outputs))


class _Importer:
    """One pass over the nodes at one input size, which makes every Shape node a constant."""

    def __init__(self, graph: Graph, input_shapes: Mapping[str, Shape]) -> None:
        self.graph = graph
        self.from_pixels = head.pixel_tensors(graph)
        self.values: dict[str, Any] = {**graph.constants, "": None}
        self.layers: list[Layer] = []
        self.shapes: dict[str, Shape] = {}
        self.grids: dict[str, Grid] = {}
        self.rounded: dict[qdq.Rounded, Map] = {}
        self.problems: dict[str, list[str]] = {}
        for name, (batch, *shape) in input_shapes.items():
            self.values[name] = self._add(layers.Input(name, (), name), batch, [tuple(shape)])

    def _add(self, layer: Layer, batch: int, input_shapes: list[Shape]) -> Map:
        self.shapes[layer.output] = layers.checked_shape(layer, input_shapes)
        self.layers.append(layer)
        return Map(layer.output, (batch, *self.shapes[layer.output]))

    def _keep(self, node: Node, result: Any) -> Any:
        if isinstance(result, qdq.Rounded):
            if result not in self.rounded:
                self.grids[node.outputs[0]] = result.grid
                self.rounded[result] = self._keep(node, translators.rescale(node, result.source))
            return self.rounded[result]
        if isinstance(result, Layer):
            batch = self.values[result.inputs[0]].shape[0]
            return self._add(result, batch, [self.shapes[name] for name in result.inputs])
        return result

    def _read(self, node: Node) -> None:
        on_maps = not self.from_pixels.isdisjoint(node.outputs)
        opset = self.graph.opset
        if on_maps:
            function = operators.translator(node, self.from_pixels)
        else:
            function = operators.evaluator(node, opset)
        if any(name not in self.values for name in node.inputs):
            return  # it follows a refused node, so nothing more can be said about it
        arguments = [self.values[name] for name in node.inputs]
        if not on_maps:
            self.values.update(operators.evaluate(node, opset, arguments))
            return
        if node.op != "DequantizeLinear" and any(isinstance(x, qdq.Bytes) for x in arguments):
            raise UnsupportedError("on integers")
        results = operators.call(function, node, [node, *arguments])
        for name, result in zip(node.outputs, results, strict=False):
            if name:
                self.values[name] = self._keep(node, result)

    def _refusal(self, in_head: bool) -> ModelError:
        kinds = []
        for kind, names in self.problems.items():
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            kinds.append(f"{kind} ({', '.join(map(repr, names[:_NAMES_SHOWN]))}{more})")
        listed = "; ".join(kinds)
        if any(node.op == "QuantizeLinear" for node in self.graph.nodes):
            return ModelError(FOREIGN_QDQ.format(listed))
        advice = head.EXPORT_ADVICE if in_head else "docs/models.md lists what it runs."
        return ModelError(f"it has nodes that cugemm does not support: {listed}. {advice}")

    def network(self) -> Network:
        graph = self.graph
        tail = head.find_tail(graph, self.from_pixels)
        in_tail, tail_refused = set(tail), False
        for node in graph.nodes:
            try:
                if node in in_tail:
                    head.check_tail_node(node, graph.opset, self.from_pixels)
                else:
                    self._read(node)
            except UnsupportedError as reason:
                op = node.op if node.op.isidentifier() else repr(node.op)
                self.problems.setdefault(f"{op} {reason}".strip(), []).append(node.name)
                tail_refused |= node in in_tail
            except operators.MALFORMED as error:
                raise ModelError(
                    f"the {node.op} node {node.name!r} is malformed: {error}. "
                    "Check the model with onnx.checker, or export it again."
                ) from error
        if self.problems:
            raise self._refusal(tail_refused)
        if tail:
            return Network(tuple(self.layers), {}, self._head(tail), self.grids)
        for name in graph.outputs:
            if not isinstance(self.values[name], Map) or name in graph.inputs:
                raise ModelError(
                    f"its output {name!r} is not a computed float feature map. Remove that output."
                )
        outputs = {name: self.values[name].name for name in graph.outputs}
        return Network(tuple(self.layers), outputs, None, self.grids)

    def _head(self, nodes: list[Node]) -> layers.Head:
        if len(self.graph.outputs) != 1:
            raise ModelError(head.OTHER_HEAD)
        read = {n: self.values[n] for node in nodes for n in node.inputs if n in self.values}
        tail = head.Tail(
            nodes,
            self.graph.opset,
            {name: value for name, value in read.items() if isinstance(value, np.ndarray)},
            {name: value for name, value in read.items() if isinstance(value, Map)},
            self.graph.outputs[0],
        )
        return head.recognise(tail, self.layers, self.shapes)


def import_network(graph: Graph, input_shapes: Mapping[str, Shape]) -> Network:
    """One layer per node, as they are at `input_shapes`, which include the batch."""
    # Weights that are not numbers are refused once they are folded, by the layer's name.
    with np.errstate(all="ignore"):
        return _Importer(_with_swish(graph), input_shapes).network()
