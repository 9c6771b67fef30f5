"""The table of ONNX operators: what each means on constants, and on feature maps."""

import inspect
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from cugemm.graph import evaluators, numpy_functions, qdq, screening, translators
from cugemm.graph.nodes import Node, UnsupportedError

# What NumPy and our own functions raise on a node whose inputs or attributes make no sense.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, MemoryError)


@dataclass(frozen=True)
class Operator:
    evaluate: Callable[..., Any] | None = None  # on arrays
    translate: Callable[..., Any] | None = None  # on feature maps, to layers
    # Whether a head may apply it to logits. These operators neither branch, clip nor round, so
    # a head that decodes random logits as we do decodes all logits as we do.
    in_head: bool = False


def _elementwise(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    def evaluate(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        evaluators.check_size(np.broadcast_shapes(a.shape, b.shape))
        return function(a, b)

    return evaluate


OPERATORS = {
    "Add": Operator(_elementwise(np.add), translators.add, in_head=True),
    "BatchNormalization": Operator(translate=translators.batch_normalization),
    "Cast": Operator(evaluators.cast, translators.cast, in_head=True),
    "CastLike": Operator(lambda x, like, *, saturate=1: x.astype(like.dtype)),
    "Concat": Operator(
        lambda *parts, axis: np.concatenate(parts, axis), translators.concat, in_head=True
    ),
    "Constant": Operator(evaluators.constant),
    "ConstantOfShape": Operator(evaluators.constant_of_shape),
    "Conv": Operator(evaluators.pointwise_conv, translators.conv, in_head=True),
    "DequantizeLinear": Operator(qdq.dequantize_constant, qdq.dequantize_map),
    "Div": Operator(_elementwise(evaluators.divide), translators.divide, in_head=True),
    "Equal": Operator(_elementwise(np.equal)),
    "Expand": Operator(evaluators.expand),
    "Flatten": Operator(evaluators.flatten, in_head=True),
    "Floor": Operator(lambda x: np.floor(x)),
    "Gather": Operator(lambda x, indices, *, axis=0: x.take(indices, axis), in_head=True),
    "Identity": Operator(lambda x: x, translators.identity, in_head=True),
    "MatMul": Operator(lambda a, b: a @ b, in_head=True),
    "MaxPool": Operator(translate=translators.max_pool),
    "Mul": Operator(_elementwise(np.multiply), translators.multiply, in_head=True),
    "QuantizeLinear": Operator(evaluators.quantize_linear, qdq.quantize_map),
    "Range": Operator(evaluators.arange),
    "ReduceSum": Operator(evaluators.reduce_sum, in_head=True),
    "Relu": Operator(translate=translators.relu),
    "Reshape": Operator(evaluators.reshape, in_head=True),
    "Resize": Operator(translate=translators.resize),
    "Shape": Operator(evaluators.shape),
    "Sigmoid": Operator(numpy_functions.sigmoid, in_head=True),
    "Slice": Operator(
        lambda x, *bounds: x[evaluators.slices(x.ndim, *bounds)],
        translators.slice_channels,
        in_head=True,
    ),
    "Softmax": Operator(evaluators.softmax, in_head=True),
    "Split": Operator(evaluators.split, translators.split, in_head=True),
    "Sqrt": Operator(lambda x: np.sqrt(x)),
    "Squeeze": Operator(evaluators.squeeze, in_head=True),
    "Sub": Operator(_elementwise(np.subtract), translators.subtract, in_head=True),
    "Swish": Operator(translate=translators.swish),
    "Transpose": Operator(lambda x, *, perm=None: x.transpose(perm), in_head=True),
    "Unsqueeze": Operator(evaluators.unsqueeze, in_head=True),
    "Where": Operator(lambda condition, a, b: np.where(condition, a, b)),
}


def operator(node: Node) -> Operator:
    return OPERATORS.get(node.op) or Operator()


@cache
def _understood_attributes(function: Callable[..., Any]) -> set[str] | None:
    """None for a function that checks its attributes itself."""
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return {parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY}


def _checked(
    node: Node, function: Callable[..., Any] | None, problems: Iterable[str] = ()
) -> Callable[..., Any]:
    if function is None:
        raise UnsupportedError("")
    understood = _understood_attributes(function)
    unknown = [] if understood is None else sorted(node.attributes.keys() - understood)
    if found := [*problems, *(f"with the attribute {name!r}" for name in unknown)]:
        raise UnsupportedError(" and ".join(found))
    return function


def evaluator(node: Node, opset: int) -> Callable[..., Any]:
    if node.op == "Softmax" and opset < 13:
        return _checked(node, evaluators.flat_softmax)
    return _checked(node, operator(node).evaluate)


def translator(node: Node, from_pixels: Container[str]) -> Callable[..., Any]:
    is_map = [name in from_pixels for name in node.inputs]
    return _checked(node, operator(node).translate, screening.problems(node, is_map))


def call(function: Callable[..., Any], node: Node, arguments: Sequence[Any]) -> list[Any]:
    """One result for each of the node's outputs."""
    attributes = node.attributes
    if node.op == "Split":  # before opset 18, only the outputs tell the number of parts
        attributes = {"num_outputs": len(node.outputs), **attributes}
    results = function(*arguments, **attributes)
    results = results if isinstance(results, list) else [results]
    if len(results) != len(node.outputs) and any(node.outputs[1:]):
        raise ValueError("it has the wrong number of outputs")
    return results


def evaluate(node: Node, opset: int, arguments: Sequence[Any]) -> dict[str, Any]:
    results = call(evaluator(node, opset), node, arguments)
    results = [np.asarray(x) if isinstance(x, np.generic) else x for x in results]
    for result in results:
        if isinstance(result, np.ndarray):
            evaluators.check_size(result.shape)
    return dict(zip(node.outputs, results, strict=False))
