"""Rare operators, which `onnx.reference` computes on the host."""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference, version_converter

from cugemm.errors import InputError, ModelError
from cugemm.graph.builder import Builder
from cugemm.graph.layers import Fallback, TensorType

_FIRST_TRUSTED_OPSET = 17
_EVALUATORS: WeakKeyDictionary[Fallback, Any] = WeakKeyDictionary()


def one_node_model(
    op: str,
    opset: int,
    attributes: Mapping[str, Any],
    operands: Sequence[TensorType | np.ndarray | None],
    output_count: int,
) -> onnx.ModelProto:
    """A model whose inputs are the TensorTypes, and whose outputs have no declared type."""
    names = ["" if x is None else f"input{index}" for index, x in enumerate(operands)]
    outputs = [f"output{index}" for index in range(output_count)]
    builder = Builder(opset)
    builder.add_many(op, op, names, outputs, **attributes)
    proto = builder.model({}, {}, {})
    for name, x in zip(names, operands, strict=True):
        if isinstance(x, TensorType):
            element = helper.np_dtype_to_tensor_dtype(x.dtype)
            proto.graph.input.append(helper.make_tensor_value_info(name, element, x.shape))
        elif x is not None:
            proto.graph.initializer.append(numpy_helper.from_array(np.array(x), name))
    proto.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    # Before version 4, every initializer also had to be an input.
    proto.ir_version = max(proto.ir_version, 4)
    return proto


def upgraded(proto: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """The model in `opset` if its own is older."""
    if proto.opset_import[0].version >= opset:
        return proto
    try:
        return version_converter.convert_version(proto, opset)
    except (RuntimeError, version_converter.ConvertError, shape_inference.InferenceError) as error:
        raise ModelError(
            f"its operator {proto.graph.node[0].op_type} has no form in opset {opset}. "
            "Export the model with that opset."
        ) from error


def reference_evaluator(proto: onnx.ModelProto) -> Any:
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    # The reference gives some operators their newest meaning, whatever the opset.
    return ReferenceEvaluator(upgraded(proto, _FIRST_TRUSTED_OPSET))


def model_of(layer: Fallback) -> onnx.ModelProto:
    return one_node_model(
        layer.op, layer.opset, layer.attributes, layer.operands, layer.output_count
    )


def fallback(layer: Fallback, *inputs: np.ndarray) -> np.ndarray:
    """The layer's float32 result for one sample."""
    if layer not in _EVALUATORS:
        _EVALUATORS[layer] = reference_evaluator(model_of(layer))
    evaluator = _EVALUATORS[layer]
    operands = [x for x in layer.operands if isinstance(x, TensorType)]
    with np.errstate(all="ignore"):
        arrays = [
            x.reshape(to.shape).astype(to.dtype) for x, to in zip(inputs, operands, strict=True)
        ]
        try:
            outputs = evaluator.run(None, dict(zip(evaluator.input_names, arrays, strict=True)))
            return np.asarray(outputs[layer.position], np.float32).reshape(layer.result_shape)
        except Exception as error:  # the reference raises whatever NumPy does
            raise InputError(
                f"onnx.reference failed at the {layer.op} node {layer.name!r} ({error!r}). "
                "Check the input, or export the model without that node."
            ) from error
