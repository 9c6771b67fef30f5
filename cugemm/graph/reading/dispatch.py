"""Calling the table's function for a node, or `onnx.reference` where the table has none."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from cugemm.graph.nodes import Node, RefusedError, UnsupportedError
from cugemm.graph.reading import evaluators, qdq, rare
from cugemm.graph.reading.assembly import Assembly
from cugemm.graph.reading.operators import OPERATORS, Operator
from cugemm.graph.reading.values import IntegerWeights, Value, require

# Attributes that are 0 or 1.
_FLAGS = frozenset(
    {"allowzero", "ceil_mode", "count_include_pad", "keepdims", "noop_with_empty_axes"}
    | {"antialias", "exclude_outside", "select_last_index", "transA", "transB"}
)
# Rounding commutes with these, so it can wait for the DequantizeLinear behind them.
_DEFERRING = (
    "DequantizeLinear",
    "Flatten",
    "MaxPool",
    "Reshape",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)


def _operator(node: Node) -> Operator:
    return OPERATORS.get(node.op) or Operator()


@cache
def _understood_attributes(function: Callable[..., Any]) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    return {parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY}


def _understands(function: Callable[..., Any] | None, node: Node) -> bool:
    return function is not None and node.attributes.keys() <= _understood_attributes(function)


def screen(node: Node, opset: int) -> None:
    """Refuses a node that neither our functions nor `onnx.reference` can run, on any inputs."""
    entry = _operator(node)
    for name in _FLAGS.intersection(node.attributes):
        if node.attributes[name] not in (0, 1):  # Runtimes disagree on what 2 or -1 would mean.
            raise ValueError(f"its {name} is neither 0 nor 1")
    if not (_understands(entry.translate, node) or _understands(entry.evaluate, node)):
        rare.screen(node, opset)


def _call(function: Callable[..., Any] | None, node: Node, arguments: Sequence[Any]) -> list[Any]:
    """One result for each of the node's outputs."""
    if function is None or not _understands(function, node):
        raise UnsupportedError("")
    attributes = node.attributes
    if node.op == "Split":  # before opset 18, only the outputs tell the number of parts
        attributes = {"num_outputs": len(node.outputs), **attributes}
    results = function(*arguments, **attributes)
    results = results if isinstance(results, list) else [results]
    if len(results) != len(node.outputs) and any(node.outputs[1:]):
        raise ValueError("it has the wrong number of outputs")
    return results


def _dequantized(arguments: Sequence[Any], kept: int | None = None) -> list[Any]:
    """With integer weights as floats, but for those at the position `kept`."""
    return [
        x.floats() if isinstance(x, IntegerWeights) and position != kept else x
        for position, x in enumerate(arguments)
    ]


def _check_operands(node: Node, arguments: Sequence[Any]) -> None:
    """What NumPy would broadcast, though ONNX forbids it."""
    others = [x for x in arguments[1:] if isinstance(x, Value | np.ndarray)]
    if node.op == "Clip" and any(x.ndim > 1 for x in others):
        raise ValueError("its bounds are not scalars")
    is_rounding = node.op in ("QuantizeLinear", "DequantizeLinear")
    if is_rounding and len({math.prod(x.shape) for x in others}) > 1:
        raise ValueError("it does not have one zero point for each scale")


def evaluate(node: Node, opset: int, arguments: Sequence[Any]) -> list[Any]:
    """The results of a node on constants."""
    _check_operands(node, arguments)
    if node.op != "Identity":
        arguments = _dequantized(arguments)
    try:
        results = _call(_operator(node).evaluate, node, arguments)
    except RefusedError:
        raise
    except UnsupportedError:
        rare.screen(node, opset)
        results = rare.fold(node, opset, arguments)
    results = [np.asarray(x) if isinstance(x, np.generic) else x for x in results]
    for result in results:
        if isinstance(result, np.ndarray):
            evaluators.check_size(result.shape)
    return results


def translate(net: Assembly, arguments: Sequence[Any]) -> list[Any]:
    """The results of the assembly's node, some of whose inputs are Values."""
    node, entry = net.node, _operator(net.node)
    _check_operands(node, arguments)

    def as_integers(arguments: Sequence[Any]) -> list[Any]:
        """With any rounding done that was waiting for its DequantizeLinear."""
        return [qdq.integers(net, x) if isinstance(x, Value) else x for x in arguments]

    given = _dequantized(arguments, kept=1 if entry.has_weights else None)
    given = given if node.op in _DEFERRING else as_integers(given)
    try:
        values = [x for x in given if isinstance(x, Value)]
        require(
            not any(isinstance(x, Value) for x in given[entry.variable_inputs :]), "that varies"
        )
        require(entry.takes_integers or all(x.dtype.kind == "f" for x in values), "on integers")
        return _call(entry.translate, node, [net, *given])
    except RefusedError:
        raise
    except UnsupportedError:
        rare.screen(node, net.opset)
        return rare.fall_back(net, as_integers(_dequantized(given)))
