"""Each operator means what it means to ONNX Runtime, in each of its opsets."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from cugemm.graph.builder import Builder
from cugemm.graph.model import load_model
from cugemm.graph.nodes import Node
from cugemm.graph.reading import dispatch, operators
from tests.graph.oracle import assert_faithful, kinds, onnx_runtime, parsed, refusal, saved

MAP, SIGNAL, ROWS = (2, 4, 6, 8), (2, 4, 9), (2, 5)


def values(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


def positive(*shape):
    return np.abs(values(*shape)) + 0.5


def coordinates(kind, **attributes):
    return {"coordinate_transformation_mode": kind, **attributes}


PLAIN = "Abs Celu Dropout Elu Erf Exp Floor GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish"
PLAIN += " Identity LeakyRelu Mish Neg Reciprocal Relu Selu Sigmoid Softplus Softsign Tanh"
REDUCTIONS = [f"Reduce{op}" for op in ("L1", "L2", "Max", "Mean", "Min", "Sum", "SumSquare")]
STATISTICS = [values(4), values(4), values(4), positive(4)]
NO_ROI, TWICE = np.zeros(0, np.float32), [1.0, 1.0, 2.0, 2.0]
# Operator, opset, the first input's shape, the other inputs, and attributes.
NODES = [
    *((op, 18, MAP, [], {}) for op in PLAIN.split()),
    *((op, 7, SIGNAL, [values(4, 1)], {}) for op in ("Add", "Sub", "Mul", "Div", "PRelu")),
    *((op, 13, MAP, [values(8), "x"], {}) for op in ("Max", "Min", "Sum", "Mean")),
    *((op, 11, MAP, [], {"axes": [1, -1], "keepdims": 0}) for op in REDUCTIONS),
    *((op, 18, MAP, [[2, 3]], {}) for op in REDUCTIONS),
    *((op, opset, MAP, [], {}) for op in ("Softmax", "LogSoftmax") for opset in (7, 12, 13)),
    ("AveragePool", 7, MAP, [], {"kernel_shape": [3, 2], "pads": [1, 1, 2, 0]}),
    ("AveragePool", 7, SIGNAL, [], {"kernel_shape": [4], "auto_pad": "SAME_LOWER"}),
    (
        "AveragePool",
        19,
        MAP,
        [],
        {
            "kernel_shape": [3, 3],
            "strides": [2, 2],
            "pads": [1] * 4,
            "ceil_mode": 1,
            "count_include_pad": 1,
        },
    ),
    ("BatchNormalization", 7, MAP, STATISTICS, {"spatial": 1, "epsilon": 0.2}),
    ("BatchNormalization", 7, SIGNAL, [positive(4, 9)] * 4, {"spatial": 0}),
    ("BatchNormalization", 15, (2, 4), STATISTICS, {"momentum": 0.1}),
    ("Cast", 19, MAP, [], {"to": 1}),
    ("CastLike", 19, MAP, [[1.0]], {}),
    ("Celu", 12, MAP, [], {"alpha": 2.0}),
    ("Clip", 7, MAP, [], {"min": -0.5, "max": 1.0}),
    ("Clip", 11, MAP, ["", 0.5], {}),
    ("Clip", 13, MAP, [1.0, -1.0], {}),
    ("Concat", 7, MAP, ["x"], {"axis": 2}),
    (
        "Conv",
        7,
        MAP,
        [values(6, 2, 2, 3)],
        {"group": 2, "auto_pad": "SAME_LOWER", "strides": [2, 3]},
    ),
    (
        "Conv",
        11,
        SIGNAL,
        [values(4, 1, 3), values(4)],
        {"group": 4, "dilations": [2], "pads": [4, 0]},
    ),
    ("ConvTranspose", 7, SIGNAL, [values(4, 3, 5), values(3)], {"strides": [3], "pads": [4, 1]}),
    ("ConvTranspose", 11, MAP, [values(4, 2, 3, 3)], {"strides": [2, 2], "output_shape": [12, 16]}),
    (
        "ConvTranspose",
        11,
        MAP,
        [values(4, 1, 4, 4)],
        {"strides": [2, 2], "pads": [1] * 4, "group": 4},
    ),
    ("DepthToSpace", 7, MAP, [], {"blocksize": 2}),
    ("DepthToSpace", 13, (2, 8, 3, 3), [], {"blocksize": 2, "mode": "CRD"}),
    ("Dropout", 7, MAP, [], {"ratio": 0.9}),
    ("Elu", 7, MAP, [], {"alpha": 0.3}),
    ("Expand", 8, (2, 4, 1, 1), [[1, 1, 3, 5]], {}),
    ("Flatten", 9, MAP, [], {"axis": 3}),
    ("Gather", 7, MAP, [[3, 0, 0]], {"axis": 1}),
    ("Gather", 13, SIGNAL, [-1], {"axis": 2}),
    ("Gelu", 20, MAP, [], {}),
    ("Gelu", 20, MAP, [], {"approximate": "tanh"}),
    ("Gemm", 7, ROWS, [values(3, 5), values(3)], {"transB": 1, "alpha": 0.5, "beta": -2.0}),
    ("Gemm", 13, (1, 5), [values(1, 3), values(5, 1)], {"transA": 1}),
    ("GroupNormalization", 21, MAP, STATISTICS[2:], {"num_groups": 2, "epsilon": 0.1}),
    ("HardSigmoid", 7, MAP, [], {"alpha": 0.7, "beta": 0.1}),
    ("ImageScaler", 8, MAP, [], {"scale": 0.5, "bias": [1.0, 2.0, 3.0, 4.0]}),
    ("InstanceNormalization", 7, SIGNAL, STATISTICS[2:], {"epsilon": 0.1}),
    ("LayerNormalization", 17, MAP, [values(6, 8), values(6, 8)], {"axis": 2}),
    ("LeakyRelu", 7, MAP, [], {"alpha": -1.5}),
    ("LRN", 7, MAP, [], {"size": 3, "alpha": 0.5, "beta": 0.6, "bias": 2.0}),
    ("LpNormalization", 7, ROWS, [], {"p": 1}),
    ("MatMul", 7, MAP, [values(8, 3)], {}),
    ("MatMul", 13, MAP, [values(4, 8, 2)], {}),
    ("MaxPool", 7, SIGNAL, [], {"kernel_shape": [2], "strides": [2], "auto_pad": "SAME_UPPER"}),
    ("MaxPool", 10, MAP, [], {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}),
    ("Pad", 7, MAP, [], {"pads": [0, 0, 1, 2, 0, 0, 3, 0], "mode": "reflect"}),
    ("Pad", 10, MAP, [], {"pads": [0, 1, 1, 0, 0, 2, 0, -1], "value": 2.5}),
    ("Pad", 19, MAP, [[2, 1], "", [-1]], {"mode": "wrap"}),
    ("Pow", 7, MAP, [3.0], {}),
    ("Reshape", 7, MAP, [[0, 2, -1, 0]], {}),
    ("Resize", 10, MAP, [[1.0, 1.0, 1.5, 2.5]], {}),
    ("Resize", 10, MAP, [[1.0, 1.0, 0.7, 0.6]], {}),
    ("Resize", 10, MAP, [TWICE], {"mode": "linear"}),
    ("Resize", 11, MAP, [NO_ROI, TWICE], coordinates("tf_half_pixel_for_nn", nearest_mode="ceil")),
    ("Resize", 13, SIGNAL, ["", [1.0, 1.0, 0.7]], {"mode": "linear"}),
    ("Resize", 13, MAP, ["", [1.0, 2.0, 2.0, 1.0]], {"mode": "linear"}),
    (
        "Resize",
        18,
        MAP,
        ["", "", [5, 11]],
        coordinates("align_corners", axes=[3, 2], mode="linear"),
    ),
    (
        "Resize",
        19,
        MAP,
        ["", [1.0, 1.0, 1.3, 0.7]],
        coordinates("half_pixel_symmetric", mode="linear"),
    ),
    ("Resize", 18, (2, 1, 22), ["", "", [13]], {"axes": [2]}),  # with a tie between two pixels
    ("Selu", 7, MAP, [], {"alpha": 2.0, "gamma": 3.0}),
    ("Slice", 9, MAP, [], {"starts": [1, -3], "ends": [3, 99], "axes": [1, 3]}),
    ("Slice", 10, MAP, [[-1, 0], [-99, 5], [1, 2], [-2, 2]], {}),
    ("SpaceToDepth", 7, MAP, [], {"blocksize": 2}),
    ("Split", 7, MAP, [], {"axis": 1, "split": [1, 3]}),
    ("Split", 13, MAP, [[5, 1]], {"axis": -2}),
    ("Split", 18, SIGNAL, [], {"axis": 2, "num_outputs": 2}),
    ("Squeeze", 7, (2, 4, 1, 3), [], {"axes": [2]}),
    ("Swish", 24, MAP, [], {"alpha": 1.7}),
    ("Tile", 7, SIGNAL, [[1, 2, 3]], {}),
    ("Transpose", 7, MAP, [], {"perm": [0, 3, 1, 2]}),
    ("Unsqueeze", 13, SIGNAL, [[-1, 1]], {}),
    ("Upsample", 7, MAP, [], {"scales": [1.0, 1.0, 2.0, 3.0]}),
    ("Upsample", 9, MAP, [[1.0, 1.0, 1.5, 2.0]], {"mode": "linear"}),
    ("Log", 7, MAP, [], {}),
    ("Sqrt", 7, MAP, [], {}),
]
RARE_NODES = [
    ("ArgMax", 11, MAP, [], {"axis": 1, "keepdims": 0}),
    ("Cast", 13, MAP, [], {"to": 6}),
    ("Conv", 11, (2, 2, 3, 3, 3), [values(2, 2, 2, 2, 2)], {}),
    ("Greater", 13, MAP, [0.0], {}),
    ("MaxPool", 12, MAP, [], {"kernel_shape": [2, 2], "dilations": [2, 2]}),
    ("Resize", 13, (1, 2, 4, 4), ["", TWICE], {"mode": "cubic", "cubic_coeff_a": -0.5}),
    ("Resize", 18, (1, 2, 4, 4), ["", [1.0, 1.0, 0.5, 0.5]], {"mode": "linear", "antialias": 1}),
    ("Sin", 7, SIGNAL, [], {}),
    ("TopK", 9, ROWS, [], {"k": 2}),
]


def one_node(op, opset, shape, inputs, attributes):
    """With a dynamic batch, unless `shape` has a batch of one."""
    builder, outputs = Builder(opset), ("y", "z")[: 1 + (op in ("Split", "TopK"))]
    builder.add_many(op, op, ["x", *inputs], outputs, **attributes)
    proto = builder.model({"x": (1 if shape[0] == 1 else "n", *shape[1:])}, {}, {})
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
    proto.ir_version = max(proto.ir_version, 4)
    return proto, [(positive if op in ("Log", "Sqrt") else values)(*shape)]


def name_of(case):
    return f"{case[0]}-{case[1]}"


@pytest.mark.parametrize("case", NODES, ids=name_of)
def test_operators_run_on_the_device_as_in_onnx_runtime(case, tmp_path):
    assert "Fallback" not in kinds(assert_faithful(*one_node(*case), tmp_path))


@pytest.mark.parametrize("case", RARE_NODES, ids=name_of)
def test_rare_operators_fall_back_and_still_agree(case, tmp_path):
    assert "Fallback" in kinds(assert_faithful(*one_node(*case), tmp_path))


def test_every_translator_has_a_case():
    translated = {name for name, entry in operators.OPERATORS.items() if entry.translate}
    # test_foreign_qdq.py and test_heads.py have the others.
    assert {case[0] for case in NODES} | {
        "QuantizeLinear",
        "DequantizeLinear",
        "ScatterND",
    } == translated


def test_the_manual_lists_the_operators_that_run_on_the_device():
    text = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
    table = text.split("## Operators\n")[1].split("\n#")[0]
    first_cells = "".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE))
    translated = {name for name, entry in operators.OPERATORS.items() if entry.translate}
    assert set(re.findall(r"`(\w+)`", first_cells)) == translated


def test_every_problem_is_listed_even_after_the_first(tmp_path):
    proto = parsed("""
        a = Softmax<shiny = 1>(x)
        b = NonZero(a)
        c = RandomNormalLike(b)
        d = com.example.Relu(c)
        y = Softmax<shiny = 1>(d)
    """)
    line = refusal(load_model, saved(proto, tmp_path))
    for problem in (
        "Softmax with the attribute 'shiny' ('a', 'y')",
        "NonZero whose result's shape depends on the values ('b')",
        "RandomNormalLike whose result is random ('c')",
        "'com.example.Relu' ('d')",
    ):
        assert problem in line


def test_nodes_that_no_output_needs_are_ignored(tmp_path):
    model = load_model(saved(parsed("unused = NonZero(x) y = Relu(x)"), tmp_path))
    assert model.output_names == ("y",)


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis = 0>(x)",
        "y = ReduceMean(x)",
        "y = Concat<axis = 0>(x, x)",
        "y = Transpose<perm = [1, 0, 2, 3]>(x)",
        "zero = Constant<value_int = 0>() y = CumSum(x, zero)",
        "n = Shape<end = 1>(x) divisor = Cast<to = 1>(n) y = Div(x, divisor)",
    ],
)
def test_samples_that_affect_each_other_are_refused(body, tmp_path):
    proto = parsed(body, "(float[n, 4, 6, 6] x) => (float[m, c, h, w] y)")
    assert "Export it with a fixed batch" in refusal(load_model, saved(proto, tmp_path))
    assert_faithful(parsed(body), [values(1, 4, 6, 6)], tmp_path)


def test_a_branch_on_a_shape_is_followed_and_one_on_values_is_refused(tmp_path):
    body = """
        one = Constant<value_ints = [1]>()
        last = Constant<value_ints = [-1]>()
        pooled = GlobalAveragePool(x)
        {}
        is_one = Equal(side, one)
        y = If(is_one) <
            then_branch = yes () => (float[n, 4] a) {{ a = Squeeze(pooled, last) }},
            else_branch = no () => (float[n, 4, 1] b) {{ b = Identity(pooled) }}
        >
    """
    ports = "(float[{}, 4, length] x) => (float[n, 4] y)"
    proto = parsed(body.format("side = Shape<start = 2>(pooled)"), ports.format("n"))
    assert kinds(assert_faithful(proto, [values(*SIGNAL)], tmp_path))[1] == "AveragePool"
    proto = parsed(body.format("peak = ReduceMax(x) side = Cast<to = 7>(peak)"), ports.format(1))
    assert "If whose condition depends on the values" in refusal(load_model, saved(proto, tmp_path))


def test_arithmetic_on_a_dynamic_size_follows_that_size(tmp_path):
    body = "h = Shape<start = 2, end = 3>(x) divisor = Cast<to = 1>(h) y = Div(x, divisor)"
    proto = parsed(body, "(float[n, 4, h, 6] x) => (float[n, 4, h, 6] y)")
    for height in (3, 10):
        assert_faithful(proto, [values(2, 4, height, 6)], tmp_path)


X = np.linspace(-3, 3, 24, dtype=np.float32).reshape(2, 3, 4)
BYTES = np.arange(-3, 3, dtype=np.int8).reshape(2, 3)
# Operator, opset, inputs and attributes.
CONSTANT_NODES = [
    ("Add", 17, [X, X[0, 0]], {}),
    ("Cast", 17, [X], {"to": 7}),
    ("CastLike", 17, [X, np.int32([1])], {}),
    ("Ceil", 17, [X], {}),
    ("Concat", 17, [X, X], {"axis": -2}),
    ("Constant", 17, [], {"value_ints": [0, 2]}),
    ("Constant", 17, [], {"value_float": 0.0}),
    ("ConstantOfShape", 17, [[2, 3]], {}),
    ("DequantizeLinear", 17, [BYTES.astype(np.int32), [0.5, 2.0]], {"axis": 0}),
    ("Div", 17, [[7, -7, 7, -7], [2, 2, -2, -2]], {}),
    ("Equal", 17, [[1, -1], [-1]], {}),
    ("Expand", 17, [X[:, :1], [3, 1]], {}),
    ("Flatten", 17, [X], {"axis": -1}),
    ("Floor", 17, [X], {}),
    ("Gather", 17, [X, [[-1, 0]]], {"axis": 1}),
    ("Identity", 17, [X], {}),
    ("Max", 17, [X, 1.0, -X], {}),
    ("Min", 17, [X, 1.0], {}),
    ("Neg", 17, [X], {}),
    ("Pow", 17, [[2, 3], 2.0], {}),
    ("Reciprocal", 17, [X], {}),
    ("ReduceProd", 17, [[2, 3]], {"keepdims": 0}),
    ("Size", 17, [X], {}),
    ("Slice", 9, [X], {"starts": [1], "ends": [9]}),
    ("Tile", 17, [X, [1, 2, 1]], {}),
    ("Mul", 17, [X, 2.0], {}),
    ("QuantizeLinear", 17, [[0.5, 1.5, -9.0, 300.0], 1.0, np.uint8(3)], {}),
    ("Range", 17, [10, 3, -3], {}),
    ("ReduceSum", 11, [X], {"axes": [1], "keepdims": 0}),
    ("ReduceSum", 17, [X], {}),
    ("Reshape", 17, [X, [0, -1, 2]], {}),
    ("Shape", 17, [X], {"start": -2}),
    ("Slice", 17, [X, [-1, 1], [-99, 99], [-1, 1], [-2, 1]], {}),
    ("Split", 11, [X], {"axis": 2, "split": [1, 3]}),
    ("Split", 18, [X], {"axis": 1, "num_outputs": 2}),
    ("Sqrt", 17, [X * X], {}),
    ("Squeeze", 17, [X[:1, :1], [1]], {}),
    ("Sub", 17, [1.0, X], {}),
    ("Transpose", 17, [X], {}),
    ("Unsqueeze", 11, [X], {"axes": [0, -1]}),
    ("Where", 17, [X > 0, X, 7.0], {}),
]


def test_every_operator_that_folds_has_a_case():
    folding = {name for name, operator in operators.OPERATORS.items() if operator.evaluate}
    assert {case[0] for case in CONSTANT_NODES} == folding


@pytest.mark.parametrize("case", [*CONSTANT_NODES, ("Cos", 17, [X], {})], ids=name_of)
def test_constants_fold_as_in_onnx_runtime(case):
    op, opset, inputs, attributes = case
    builder, outputs = Builder(opset), ("a", "b")[: 1 + (op == "Split")]
    builder.add_many(op, op, inputs, outputs, **attributes)
    proto = builder.model({}, {}, {})
    proto.ir_version = max(proto.ir_version, 4)
    for name in outputs:
        proto.graph.output.add(name=name)
    node = Node(op, op, (), outputs, attributes)
    ours = dispatch.evaluate(node, opset, list(builder.constants.values()))
    for found, expected in zip(ours, onnx_runtime(proto, []).values(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6, strict=True)
