"""The table of ONNX operators: what each means on constants, and on what the inputs reach."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from cugemm.graph.reading import (
    activations,
    arithmetic,
    evaluators,
    moves,
    normalizations,
    products,
    qdq,
    reductions,
    resizing,
    transposed,
    views,
    windows,
)

_ALL = 2**31  # inputs


@dataclass(frozen=True)
class Operator:
    """`onnx.reference` stands in for whichever of the two functions is missing."""

    translate: Callable[..., Any] | None = None  # to layers
    evaluate: Callable[..., Any] | None = None  # on constants
    variable_inputs: int = 1  # how many of its first inputs may be other than constants
    takes_integers: bool = False  # since it does no arithmetic
    has_weights: bool = False  # its second input may stay quantized


def _elementwise(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    def evaluate(*operands: np.ndarray) -> np.ndarray:
        evaluators.check_size(np.broadcast_shapes(*(x.shape for x in operands)))
        return reduce(function, operands)

    return evaluate


def _combining(function: Callable[..., np.ndarray] | None = None) -> Operator:
    return Operator(arithmetic.combine, function and _elementwise(function), variable_inputs=_ALL)


def _moving(translate: Callable[..., Any], evaluate: Callable[..., Any] | None = None) -> Operator:
    return Operator(translate, evaluate, takes_integers=True)


OPERATORS = {
    "Abs": Operator(arithmetic.unary),
    "Add": _combining(np.add),
    "AveragePool": Operator(windows.average_pool),
    "BatchNormalization": Operator(normalizations.batch_normalization),
    "Cast": _moving(views.cast, evaluators.cast),
    "CastLike": Operator(
        views.cast_like, evaluators.cast_like, variable_inputs=2, takes_integers=True
    ),
    "Ceil": Operator(evaluate=lambda x: np.ceil(x)),
    "Celu": Operator(activations.celu),
    "Clip": Operator(activations.clip),
    "Concat": Operator(moves.concat, evaluators.concat, variable_inputs=_ALL, takes_integers=True),
    "Constant": Operator(evaluate=evaluators.constant),
    "ConstantOfShape": Operator(evaluate=evaluators.constant_of_shape),
    "Conv": Operator(windows.conv, has_weights=True),
    "ConvTranspose": Operator(transposed.conv_transpose, has_weights=True),
    "DepthToSpace": _moving(moves.depth_to_space),
    "DequantizeLinear": _moving(qdq.dequantize, qdq.dequantize_constant),
    "Div": _combining(evaluators.divide),
    "Dropout": Operator(views.dropout),
    "Elu": Operator(activations.elu),
    "Equal": Operator(evaluate=_elementwise(np.equal)),
    "Erf": Operator(arithmetic.unary),
    "Exp": Operator(arithmetic.unary),
    "Expand": _moving(moves.expand, evaluators.expand),
    "Flatten": _moving(views.flatten, evaluators.flatten),
    "Floor": Operator(arithmetic.unary, lambda x: np.floor(x)),
    "Gather": _moving(moves.gather, evaluators.gather),
    "Gelu": Operator(activations.gelu),
    "Gemm": Operator(products.gemm, variable_inputs=3, has_weights=True),
    "GlobalAveragePool": Operator(reductions.global_pool),
    "GlobalMaxPool": Operator(reductions.global_pool),
    "GroupNormalization": Operator(normalizations.group_normalization),
    "HardSigmoid": Operator(activations.hard_sigmoid),
    "HardSwish": Operator(activations.hard_swish),
    "Identity": _moving(views.identity, lambda x: x),
    "ImageScaler": Operator(normalizations.image_scaler),
    "InstanceNormalization": Operator(normalizations.instance_normalization),
    "LRN": Operator(normalizations.local_response_normalization),
    "LayerNormalization": Operator(normalizations.layer_normalization),
    "LeakyRelu": Operator(activations.leaky_relu),
    "Log": Operator(arithmetic.unary),
    "LogSoftmax": Operator(reductions.softmax),
    "LpNormalization": Operator(normalizations.lp_normalization),
    "MatMul": Operator(products.matmul, variable_inputs=2, has_weights=True),
    "Max": _combining(np.maximum),
    "MaxPool": _moving(windows.max_pool),
    "Mean": _combining(),
    "Min": _combining(np.minimum),
    "Mish": Operator(activations.mish),
    "Mul": _combining(np.multiply),
    "Neg": Operator(arithmetic.negate, lambda x: -x),
    "PRelu": Operator(activations.prelu),
    "Pad": Operator(moves.pad),
    "Pow": Operator(arithmetic.power, _elementwise(lambda a, b: (a**b).astype(a.dtype))),
    "QuantizeLinear": Operator(qdq.quantize, evaluators.quantize_linear),
    "Range": Operator(evaluate=evaluators.arange),
    "Reciprocal": Operator(arithmetic.reciprocal, lambda x: 1 / x),
    "ReduceL1": Operator(reductions.reduce),
    "ReduceL2": Operator(reductions.reduce),
    "ReduceMax": Operator(reductions.reduce),
    "ReduceMean": Operator(reductions.reduce),
    "ReduceMin": Operator(reductions.reduce),
    "ReduceProd": Operator(evaluate=evaluators.reduction(np.prod)),
    "ReduceSum": Operator(reductions.reduce, evaluators.reduction(np.sum)),
    "ReduceSumSquare": Operator(reductions.reduce),
    "Relu": Operator(activations.relu),
    "Reshape": _moving(views.reshape, evaluators.reshape),
    "Resize": Operator(resizing.resize),
    "ScatterND": Operator(moves.scatter, variable_inputs=3),
    "Selu": Operator(activations.selu),
    "Shape": Operator(evaluate=evaluators.shape),
    "Sigmoid": Operator(activations.sigmoid),
    "Size": Operator(evaluate=lambda x: np.array(x.size, np.int64)),
    "Slice": _moving(moves.slice_, evaluators.slice_),
    "Softmax": Operator(reductions.softmax),
    "Softplus": Operator(activations.softplus),
    "Softsign": Operator(activations.softsign),
    "SpaceToDepth": _moving(moves.space_to_depth),
    "Split": _moving(moves.split, evaluators.split),
    "Sqrt": Operator(arithmetic.unary, lambda x: np.sqrt(x)),
    "Squeeze": _moving(views.squeeze, evaluators.squeeze),
    "Sub": _combining(np.subtract),
    "Sum": _combining(),
    "Swish": Operator(activations.swish),
    "Tanh": Operator(activations.tanh),
    "Tile": _moving(moves.tile, evaluators.tile),
    "Transpose": _moving(views.transpose, lambda x, *, perm=None: x.transpose(perm)),
    "Unsqueeze": _moving(views.unsqueeze, evaluators.unsqueeze),
    "Upsample": Operator(resizing.upsample),
    "Where": Operator(evaluate=lambda condition, a, b: np.where(condition, a, b)),
}
