"""Nodes that no translator takes, as layers for `onnx.reference`."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from cugemm.graph import layers
from cugemm.graph.fallback import one_node_model, reference_evaluator
from cugemm.graph.nodes import MixesSamplesError, Node, RefusedError
from cugemm.graph.reading.assembly import Assembly, leading_ones
from cugemm.graph.reading.evaluators import check_size
from cugemm.graph.reading.values import Value, full_shape
from cugemm.graph.trial import random_values
from cugemm.plan import FLOAT32

_VARYING_SHAPE = "whose result's shape depends on the values"
_DATA_DEPENDENT = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
_RANDOM = ("Bernoulli", "Multinomial", "Random")
INTEGER_OPERATORS = ("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinear")
# Known to keep samples apart, and slow to try out.
_PER_SAMPLE = ("AveragePool", "Conv", "ConvTranspose", "GridSample", "MaxPool", "Resize")
_INVALID = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)


def screen(node: Node, opset: int) -> None:
    """Refuses what cannot be run whatever its inputs are."""
    if node.op in _DATA_DEPENDENT:
        raise RefusedError(_VARYING_SHAPE)
    if node.op.startswith(_RANDOM):
        raise RefusedError("whose result is random")
    if node.op.startswith(INTEGER_OPERATORS) or not onnx.defs.has(node.op, opset):
        raise RefusedError("")
    if node.op == "Hardmax" and opset < 13:  # the reference knows only the later meaning
        raise RefusedError(f"of opset {opset}")
    if any(isinstance(value, onnx.GraphProto) for value in node.attributes.values()):
        raise RefusedError("with a graph inside it")
    known = onnx.defs.get_schema(node.op, opset).attributes
    if unknown := sorted(node.attributes.keys() - known.keys()):
        raise RefusedError(f"with the attribute {unknown[0]!r}")


def _evaluator(proto: onnx.ModelProto) -> Any:
    try:
        return reference_evaluator(proto)
    except (NotImplementedError, RuntimeError) as error:
        raise RefusedError("that onnx.reference lacks too") from error


def _run(proto: onnx.ModelProto, inputs: Sequence[np.ndarray]) -> list[Any]:
    evaluator = _evaluator(proto)
    try:
        return evaluator.run(None, dict(zip(evaluator.input_names, inputs, strict=True)))
    except Exception as error:  # the reference raises whatever NumPy does
        raise ValueError(repr(error)) from error


def fold(node: Node, opset: int, arguments: Sequence[Any]) -> list[Any]:
    """The results of a node on constants."""
    proto = one_node_model(node.op, opset, node.attributes, arguments, len(node.outputs))
    with suppress(*_INVALID):  # running it says better what is wrong
        for output in onnx.shape_inference.infer_shapes(proto).graph.output:
            check_size([side.dim_value for side in output.type.tensor_type.shape.dim])
    return _run(proto, [])


def _results(proto: onnx.ModelProto) -> list[layers.TensorType]:
    try:
        inferred = onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
    except _INVALID as error:
        raise ValueError(" ".join(str(error).split())) from error
    results = []
    for output in inferred.graph.output:
        tensor = output.type.tensor_type
        sides = tensor.shape.dim
        if not (tensor.HasField("shape") and all(side.HasField("dim_value") for side in sides)):
            raise RefusedError(_VARYING_SHAPE)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if dtype.kind not in "biuf":
            raise RefusedError(f"that makes {dtype}")
        check_size([side.dim_value for side in sides])
        results.append(layers.TensorType(tuple(side.dim_value for side in sides), dtype))
    return results


def _batch_axis(one: layers.TensorType, whole: layers.TensorType, batch: int) -> int:
    grown = [axis for axis, side in enumerate(one.shape) if whole.shape[axis] != side]
    if len(grown) != 1 or whole.shape[grown[0]] != one.shape[grown[0]] * batch:
        raise MixesSamplesError
    return grown[0]


def _check_independent(
    one: onnx.ModelProto, whole: onnx.ModelProto, values: Sequence[Value], batch_axes: Sequence[int]
) -> None:
    """On trial values, the last sample must give alone what it gives in its batch."""
    batch = values[0].batch
    check_size([sum(math.prod(x.full_shape) for x in values)])
    # Integers are all 0, which is a valid index. Floats are positive, which suits more functions.
    trials = [
        np.abs(random_values(x.full_shape, 1 if x.dtype.kind == "f" else 0, seed)).astype(x.dtype)
        for seed, x in enumerate(values)
    ]
    last = [np.split(y, batch, x.batch_axis)[-1] for x, y in zip(values, trials, strict=True)]
    for alone, among, axis in zip(_run(one, last), _run(whole, trials), batch_axes, strict=False):
        share = np.split(among, batch, axis)[-1]
        if alone.shape != share.shape:
            raise ValueError("its constants are for a whole batch")
        if not np.allclose(alone, share, rtol=1e-3, atol=1e-4, equal_nan=True):
            raise MixesSamplesError


def _typed(arguments: Sequence[Any], shape_of: Callable[[Value], layers.Shape]) -> tuple[Any, ...]:
    """Constants as they are, and each Value as its type."""
    return tuple(
        layers.TensorType(shape_of(x), x.dtype) if isinstance(x, Value) else x for x in arguments
    )


def fall_back(net: Assembly, arguments: Sequence[Any]) -> list[Value]:
    """A Fallback layer for each output of the assembly's node."""
    node = net.node
    values = [x for x in arguments if isinstance(x, Value)]
    like = replace(values[0], stored=None)
    description = (node.op, net.opset, node.attributes)
    operands = _typed(arguments, lambda x: x.shape)
    one = one_node_model(*description, operands, len(node.outputs))
    results = _results(one)
    _evaluator(one)  # refuses now what could not run later
    batch_axes = [0] * len(results)
    if like.batch > 1:
        whole = one_node_model(*description, _typed(arguments, full_shape), len(node.outputs))
        pairs = zip(results, _results(whole), strict=True)
        batch_axes = [_batch_axis(*pair, like.batch) for pair in pairs]
        if node.op not in _PER_SAMPLE:
            _check_independent(one, whole, values, batch_axes)
    inputs = [net.tensor(x, leading_ones([x])) for x in values]
    outputs = []
    for position, result in enumerate(results):
        has_batch_axis = len(result.shape) > 1 and result.shape[0] == 1
        shape = result.shape[1:] if has_batch_axis else result.shape
        fields = (*description, operands, position, len(results), result, shape)
        y = like.like(net.add(layers.Fallback, inputs, *fields), result.shape)
        dtype = FLOAT32 if result.dtype.kind == "f" else result.dtype
        outputs.append(replace(y, dtype=dtype, batch_axis=batch_axes[position]))
    return outputs
