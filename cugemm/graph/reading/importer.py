"""From a file's nodes to layers: constants are folded, and what is not supported is listed."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from cugemm.errors import ModelError
from cugemm.graph import layers
from cugemm.graph.layers import Network, Order, Shape
from cugemm.graph.nodes import (
    SHAPE_READERS,
    Graph,
    MixesSamplesError,
    Node,
    RefusedError,
    UnsupportedError,
    with_branches,
)
from cugemm.graph.ports import PortForm
from cugemm.graph.reading import dispatch, qdq, rare
from cugemm.graph.reading.assembly import Assembly
from cugemm.graph.reading.values import CHANNELS_FIRST, CHANNELS_LAST, Value

MAX_FOLDED_ELEMENTS = 2**30  # 4 GiB as float32, enough to convert every weight of the largest file
_NAMES_SHOWN = 3
# What NumPy and our own functions raise on a node whose inputs or attributes make no sense.
_MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    MemoryError,
    AssertionError,
)


class MisfitError(ModelError):
    """A node cannot take its inputs. At another size it might."""


class BatchError(ModelError):
    """The file is sound, but its samples are not independent."""


class _Importer:
    """One pass over the nodes at one input size, which makes every Shape node a constant."""

    def __init__(self, graph: Graph, batch: int, inputs: Mapping[str, tuple[Shape, Order]]) -> None:
        self.graph = graph
        names = (name for node in with_branches(graph.nodes) for name in node.outputs)
        self.net = Assembly(graph.opset, [*graph.inputs, *graph.constants, *names])
        self.values: dict[str, Any] = {**graph.constants, "": None}
        self.forms: dict[str, PortForm] = {}
        self.names: dict[str, str] = {}  # the file's name for each layer's result that has one
        self._adopted: set[str] = set()
        self.problems: dict[str, list[str]] = {}
        self.mixes_samples = False
        self._folded_elements = 0
        for name, (shape, order) in inputs.items():
            self.net.keep(layers.Input(name, (), name, order), [shape])
            table = {Order.CHANNELS_FIRST: CHANNELS_FIRST, Order.CHANNELS_LAST: CHANNELS_LAST}
            roles = table[order][len(shape) + 1] if order in table else None
            dtype = graph.inputs[name].dtype
            self.values[name] = Value(name, (1, *shape), roles, batch, dtype=dtype)
            self.forms[name], self.names[name] = PortForm(dtype), name

    def _adopt_name(self, tensor: str, name: str) -> None:
        """Give a layer's result the file's name for it. An output's name is given at the end."""
        is_free = name not in self._adopted and name not in self.graph.outputs
        if tensor not in self.names and is_free:  # branches can repeat names
            self.names[tensor] = name
            self._adopted.add(name)

    def _read(self, node: Node) -> None:
        net, opset = self.net, self.graph.opset
        if node.op != "If":
            dispatch.screen(node, opset)
        if any(name not in self.values for name in node.inputs):
            return  # it follows a refused node, so nothing more can be said about it
        arguments = [self.values[name] for name in node.inputs]
        if node.op in SHAPE_READERS and isinstance(arguments[0], Value):
            arguments = [arguments[0].outline]
        net.node, earlier = node, len(net.producers)
        if node.op == "If":
            results = self._chosen_branch(node, arguments[0])
        elif any(isinstance(x, Value) for x in arguments):
            results = dispatch.translate(net, arguments)
        else:
            results = dispatch.evaluate(node, opset, arguments)
            self._count_folded(results, arguments)
        made = list(islice(reversed(net.producers), len(net.producers) - earlier))
        for name, result in zip(node.outputs, results, strict=False):
            if name:
                self.values[name] = result
                if isinstance(result, Value) and result.name in made:
                    self._adopt_name(result.name, name)

    def _count_folded(self, results: list[Any], arguments: list[Any]) -> None:
        """A few bytes of a file can ask for any number of large constants."""
        given = [x for x in arguments if isinstance(x, np.ndarray)]
        self._folded_elements += sum(
            result.size
            for result in results
            if isinstance(result, np.ndarray)
            and not any(result.size <= x.size and np.may_share_memory(result, x) for x in given)
        )
        if self._folded_elements > MAX_FOLDED_ELEMENTS:
            raise ModelError(
                "the constants that it computes are over the limit of 4 GiB. "
                "Export it at a smaller size."
            )

    def _chosen_branch(self, node: Node, condition: Any) -> list[Any]:
        """PyTorch asks at run time whether an axis that it squeezes has a length of 1."""
        if isinstance(condition, Value):
            raise RefusedError("whose condition depends on the values")
        branch = node.attributes["then_branch" if condition.item() else "else_branch"]
        self.values.update(branch.constants)
        for inner in branch.nodes:
            self._read(inner)
        return [self.values[name] for name in branch.outputs]

    def _refusal(self) -> ModelError:
        kinds = []
        for kind, names in self.problems.items():
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            kinds.append(f"{kind} ({', '.join(map(repr, names[:_NAMES_SHOWN]))}{more})")
        listed, advice = "; ".join(kinds), "docs/models.md lists what it runs."
        if self.mixes_samples:
            advice = "Export it with a fixed batch of one."
        if any(name in listed for name in rare.INTEGER_OPERATORS):
            advice = "Quantize it in the QDQ format, or run `cugemm quantize` on the float model."
        if "NMS" in listed or "NonMaxSuppression" in listed:
            advice = "Export it without NMS: cugemm applies its own."
        kind_of_error = BatchError if self.mixes_samples else ModelError
        return kind_of_error(f"it has nodes that cugemm does not support: {listed}. {advice}")

    def _output(self, name: str) -> str:
        x = self.values[name]
        if not isinstance(x, Value) or name in self.graph.inputs:
            raise ModelError(f"its output {name!r} is not computed from its inputs. Remove it.")
        if x.batch > 1 and x.batch_axis:
            raise BatchError(
                f"its output {name!r} does not begin with the batch. "
                "Export it with a fixed batch of one."
            )
        self.net.node = Node("", name, (), ())
        x = qdq.integers(self.net, x)
        has_batch_axis = x.shape[:1] == (1,)
        self.forms[name] = PortForm(x.dtype, has_batch_axis)
        tensor = self.net.tensor(x, skip=1 if has_batch_axis else 0)
        return self.names.setdefault(tensor, name)

    def network(self) -> Network:
        for node in self.graph.nodes:
            try:
                self._read(node)
            except UnsupportedError as reason:
                op = node.op if node.op.isidentifier() else repr(node.op)
                self.problems.setdefault(f"{op} {reason}".strip(), []).append(node.name)
                self.mixes_samples |= isinstance(reason, MixesSamplesError)
            except _MALFORMED as error:
                raise MisfitError(
                    f"the {node.op} node {node.name!r} is malformed: {error}. "
                    "Check the model with onnx.checker, or export it again."
                ) from error
        if self.problems:
            raise self._refusal()
        outputs = {name: self._output(name) for name in self.graph.outputs}

        def named(tensor: str) -> str:
            return self.names.get(tensor, tensor)

        renamed = (
            replace(layer, inputs=tuple(map(named, layer.inputs)), output=named(layer.output))
            for layer in self.net.producers.values()
        )
        grids = {named(tensor): grid for tensor, grid in self.net.grids.items()}
        return Network(tuple(renamed), outputs, None, grids)


def import_network(
    graph: Graph, batch: int, inputs: Mapping[str, tuple[Shape, Order]]
) -> tuple[Network, dict[str, PortForm]]:
    """The nodes as unfused layers, for a batch of samples of these shapes, and the ports' forms."""
    importer = _Importer(graph, batch, inputs)
    # Weights that are not numbers are refused once they are folded, by the layer's name.
    with np.errstate(all="ignore"):
        return importer.network(), importer.forms
