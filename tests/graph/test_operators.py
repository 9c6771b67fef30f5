"""What is unsupported is listed at once, and constants fold to what ONNX Runtime computes."""

import re
from pathlib import Path

import numpy as np
import pytest

from cugemm.graph import operators
from cugemm.graph.builder import Builder
from cugemm.graph.model import load_model
from cugemm.graph.nodes import Node
from tests.graph.oracle import onnx_runtime, parsed, refusal, saved


def test_every_problem_is_listed_even_after_the_first(tmp_path):
    proto = parsed("""
        w = Constant<value = float[4, 1, 1, 1] {1, 1, 1, 1}>()
        twice = Constant<value_floats = [1.0, 1.0, 2.0, 2.0]>()
        a = Tanh(x)
        b = Conv<group = 4, shiny = 1>(a, w)
        c = Resize<mode = "cubic">(b, , twice)
        d = Resize<coordinate_transformation_mode = "align_corners">(c, , twice)
        e = Mul(c, d)
        f = Concat<axis = 2>(e, e)
        g = MaxPool<kernel_shape = [2, 2], dilations = [2, 2]>(f)
        h = Conv(g, a)
        i = com.example.Relu(h)
        y = Tanh(i)
    """)
    line = refusal(load_model, saved(proto, tmp_path))
    for problem in (
        "Tanh ('a', 'y')",
        "Conv with groups and with the attribute 'shiny' ('b')",
        "Resize with mode='cubic' ('c')",
        "Resize with 'align_corners' coordinates",
        "Mul of two feature maps ('e')",
        "Concat along an axis other than the channels ('f')",
        "MaxPool with dilation ('g')",
        "Conv with parameters that are not constant ('h')",
        "'com.example.Relu' ('i')",
    ):
        assert problem in line


def test_nodes_that_no_output_needs_are_ignored(tmp_path):
    model = load_model(saved(parsed("unused = Tanh(x) y = Relu(x)"), tmp_path))
    assert model.output_names == ("y",)


@pytest.mark.parametrize(("axis", "end"), [(0, 1), (2, 1000)])
def test_a_slice_that_would_cut_only_a_larger_input_is_refused(axis, end, tmp_path):
    body = f"""
        start = Constant<value_ints = [0]>()
        end = Constant<value_ints = [{end}]>()
        axis = Constant<value_ints = [{axis}]>()
        y = Slice(x, start, end, axis)
    """
    proto = parsed(body, "(float[n, 4, h, w] x) => (float[m, 4, k, w] y)")
    assert "Slice of anything but a run of channels" in refusal(load_model, saved(proto, tmp_path))


@pytest.mark.parametrize(("shape", "axis"), [("n, 4, 6, 6", 0), ("1, 4, h, 6", 2)])
def test_arithmetic_that_depends_on_a_dynamic_axis_is_refused(shape, axis, tmp_path):
    body = f"""
        extent = Shape<start = {axis}, end = {axis + 1}>(x)
        divisor = Cast<to = 1>(extent)
        y = Div(x, divisor)
    """
    proto = parsed(body, f"(float[{shape}] x) => (float[{shape}] y)")
    assert "changes with the input's size" in refusal(load_model, saved(proto, tmp_path))


X = np.linspace(-3, 3, 24, dtype=np.float32).reshape(2, 3, 4)
BYTES = np.arange(-3, 3, dtype=np.int8).reshape(2, 3)
# Operator, opset, inputs and attributes.
CONSTANT_NODES = [
    ("Add", 17, [X, X[0, 0]], {}),
    ("Cast", 17, [X], {"to": 7}),
    ("CastLike", 17, [X, np.int32([1])], {}),
    ("Concat", 17, [X, X], {"axis": -2}),
    ("Constant", 17, [], {"value_ints": [0, 2]}),
    ("Constant", 17, [], {"value_float": 0.0}),
    ("ConstantOfShape", 17, [[2, 3]], {}),
    ("Conv", 17, [X[None], X[:, :2, :1, None], X[0, 0, :2]], {"strides": [1, 1]}),
    ("DequantizeLinear", 17, [BYTES, [0.5, 2.0], np.int8([1, -2])], {"axis": 0}),
    ("Div", 17, [[7, -7, 7, -7], [2, 2, -2, -2]], {}),
    ("Equal", 17, [[1, -1], [-1]], {}),
    ("Expand", 17, [X[:, :1], [3, 1]], {}),
    ("Flatten", 17, [X], {"axis": -1}),
    ("Floor", 17, [X], {}),
    ("Gather", 17, [X, [[-1, 0]]], {"axis": 1}),
    ("Identity", 17, [X], {}),
    ("MatMul", 17, [X, X[0, 0]], {}),
    ("Mul", 17, [X, 2.0], {}),
    ("QuantizeLinear", 17, [[0.5, 1.5, -9.0, 300.0], 1.0, np.uint8(3)], {}),
    ("Range", 17, [10, 3, -3], {}),
    ("ReduceSum", 11, [X], {"axes": [1], "keepdims": 0}),
    ("ReduceSum", 17, [X], {}),
    ("Reshape", 17, [X, [0, -1, 2]], {}),
    ("Shape", 17, [X], {"start": -2}),
    ("Sigmoid", 17, [X * 50], {}),
    ("Slice", 17, [X, [-1, 1], [-99, 99], [-1, 1], [-2, 1]], {}),
    ("Softmax", 12, [X], {"axis": 1}),
    ("Softmax", 13, [X], {"axis": 1}),
    ("Split", 11, [X], {"axis": 2, "split": [1, 3]}),
    ("Split", 18, [X], {"axis": 1, "num_outputs": 2}),
    ("Sqrt", 17, [X * X], {}),
    ("Squeeze", 17, [X[:1, :1], [1]], {}),
    ("Sub", 17, [1.0, X], {}),
    ("Transpose", 17, [X], {}),
    ("Unsqueeze", 11, [X], {"axes": [0, -1]}),
    ("Where", 17, [X > 0, X, 7.0], {}),
]


def test_the_manual_lists_the_operators_that_there_are():
    text = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
    table = operators.OPERATORS
    for heading, expected in {
        "On feature maps": {name for name in table if table[name].translate},
        "In the head": {name for name in table if table[name].in_head},
        "On constants": {
            name for name in table if table[name].evaluate and not table[name].in_head
        },
    }.items():
        section = text.split(f"### {heading}\n")[1].split("\n#")[0]
        assert set(re.findall(r"`([A-Z][a-z]\w+)`", section)) == expected


def test_every_operator_that_folds_has_a_case():
    folding = {name for name, operator in operators.OPERATORS.items() if operator.evaluate}
    assert {case[0] for case in CONSTANT_NODES} == folding


@pytest.mark.parametrize("case", CONSTANT_NODES, ids=lambda case: f"{case[0]}-{case[1]}")
def test_constants_fold_as_in_onnx_runtime(case):
    op, opset, inputs, attributes = case
    builder, outputs = Builder(opset), ("a", "b")[: 1 + (op == "Split")]
    builder.add_many(op, op, inputs, outputs, **attributes)
    proto = builder.model({}, {}, {})
    for name in outputs:
        proto.graph.output.add(name=name)
    node = Node(op, op, (), outputs, attributes)
    ours = operators.evaluate(node, opset, list(builder.constants.values()))
    for name, expected in onnx_runtime(proto, []).items():
        np.testing.assert_allclose(ours[name], expected, rtol=1e-6, atol=1e-6, strict=True)
