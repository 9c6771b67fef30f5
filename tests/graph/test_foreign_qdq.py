"""Files that other tools have quantized run as ONNX Runtime runs them."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from cugemm import plan
from cugemm.graph.model import load_model
from cugemm.graph.random_yolov8 import yolov8
from cugemm.runtime.lowering import lower
from cugemm.runtime.reference import ReferenceProgram
from tests.graph.oracle import assert_layers_within_one_step, onnx_runtime, parsed, refusal, saved

# Each is an input's shape, the nodes, and the shape of each weight.
NETWORKS = {
    "residual": (
        (3, 9, 10),
        """a = Conv<pads=[1,1,1,1]>(x, w0, b0)  n = BatchNormalization(a, b0, b1, b1, v)
        r = Relu(n)  c = Conv<pads=[1,1,1,1]>(r, w1, b1)  s = Add(c, r)  t = Relu(s)
        p = MaxPool<kernel_shape=[3,3], strides=[2,2]>(t)  f = Flatten(p)
        y = Gemm<transB=1>(f, w2, b2)""",
        {
            "w0": (8, 3, 3, 3),
            "b0": 8,
            "b1": 8,
            "v": 8,
            "w1": (8, 8, 3, 3),
            "w2": (40, 128),
            "b2": 40,
        },
    ),
    "gated": (
        (4, 7, 7),
        """a = Conv(x, w0, b0)  g = Sigmoid(a)  s = Mul(a, g)
        d = Conv<group=12, pads=[1,1,1,1]>(s, w1)  h = HardSwish(d)  p = GlobalAveragePool(h)
        e = Conv(p, w2)  k = HardSigmoid(e)  m = Mul(h, k)  y = Conv(m, w3)""",
        {
            "w0": (12, 4, 1, 1),
            "b0": 12,
            "w1": (12, 1, 3, 3),
            "w2": (12, 12, 1, 1),
            "w3": (5, 12, 1, 1),
        },
    ),
    "branches": (
        (3, 6, 6),
        """a = Conv(x, w0)  l = LeakyRelu<alpha=0.1>(a)  b = Conv<pads=[1,1,1,1]>(x, w1)
        p = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(b)
        c = Concat<axis=1>(l, p)  split = Constant<value_ints=[1,2,6,6,6]>()
        whole = Constant<value_ints=[1,12,6,6]>()  r = Reshape(c, split)
        t = Transpose<perm=[0,2,1,3,4]>(r)  s = Reshape(t, whole)  g = Conv<group=3>(s, w2)
        u = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(g, w3, b3)  e = Relu(u)
        twice = Constant<value_floats=[1.0,1.0,2.0,2.0]>()  z = Resize(e, , twice)
        y = Conv(z, w4)""",
        {
            "w0": (5, 3, 1, 1),
            "w1": (7, 3, 3, 3),
            "w2": (6, 4, 1, 1),
            "w3": (6, 4, 4, 4),
            "b3": 4,
            "w4": (2, 4, 1, 1),
        },
    ),
    "signal": (
        (6, 40),
        """a = Conv<dilations=[2]>(x, w0, b0)  h = Tanh(a)  b = Conv<strides=[2]>(h, w1)
        t = Transpose<perm=[0,2,1]>(b)  m = MatMul(t, w2)  s = Add(m, b2)  y = Softmax(s)""",
        {"w0": (10, 6, 5), "b0": 10, "w1": (9, 10, 3), "w2": (9, 7), "b2": 7},
    ),
}
SIGNED = {"activation_type": QuantType.QInt8, "weight_type": QuantType.QInt8}
UNSIGNED = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QInt8}
SETTINGS = {
    "signed": SIGNED,
    "per channel": {**UNSIGNED, "per_channel": True},
    "16 bits": {**SIGNED, "activation_type": QuantType.QInt16, "per_channel": True},
    "weights with zero points": {**UNSIGNED, "weight_type": QuantType.QUInt8},
    "float weights and a pair for each reader": {
        **UNSIGNED,
        "per_channel": True,
        "extra_options": {"AddQDQPairToWeight": True, "DedicatedQDQPair": True},
    },
    "only before products": {
        **SIGNED,
        "per_channel": True,
        "op_types_to_quantize": ["Conv", "ConvTranspose", "Gemm", "MatMul"],
        "extra_options": {
            "ActivationSymmetric": True,
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": ["Conv", "ConvTranspose", "Gemm", "MatMul"],
        },
    },
    "some layers in float": {**UNSIGNED, "nodes_to_exclude": ["node0", "node3"]},
}


def network(shape, body, weights, opset=21, types=("float", "float")):
    random = np.random.default_rng(0)
    ports = f"({types[0]}[1, {', '.join(map(str, shape))}] x) => ({types[1]} y)"
    proto = parsed(body, ports, opset)
    proto.ir_version = 10
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    for index, node in enumerate(proto.graph.node):
        node.name = f"node{index}"
    for name, value in weights.items():
        if not isinstance(value, np.ndarray | np.generic):
            value = random.normal(0.1, 1, value).astype(np.float32)
            value = np.abs(value) + 0.5 if name == "v" else value / value[0].size ** 0.5
        proto.graph.initializer.append(numpy_helper.from_array(value, name))
    return onnx.shape_inference.infer_shapes(proto)


def samples(shape, count=4):
    return np.random.default_rng(1).normal(0, 1, (count, *shape)).astype(np.float32)


class Reader(quantization.CalibrationDataReader):
    def __init__(self, batch, name="x"):
        self.feeds = ({name: x[None]} for x in batch)

    def get_next(self):
        return next(self.feeds, None)


def quantized(name, folder, **settings):
    source, target = saved(network(*NETWORKS[name]), folder), folder / "quantized.onnx"
    quantization.quantize_static(source, target, Reader(samples(NETWORKS[name][0])), **settings)
    return target


def assert_runs_alike(path, batch, share_changed=0.03):
    """A rounding that was left out would change most values. A tie changes a few, by a little."""
    model, proto = load_model(path), onnx.load(path)
    lowered = lower(model, [batch.shape[1:]], float32=not model.is_quantized)
    (ours,) = ReferenceProgram(lowered).run([batch.astype(np.float32)])
    theirs = np.concatenate([onnx_runtime(proto, [x[None]])["y"] for x in batch])
    errors = np.abs(ours - theirs) / np.ptp(theirs)
    assert errors.max() < 0.02
    assert (errors > 2e-4).mean() < share_changed
    return lowered


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("name", NETWORKS)
def test_a_file_from_onnx_runtimes_quantizer(name, settings, tmp_path):
    path = quantized(name, tmp_path, **SETTINGS[settings])
    # With no rounding inside it, a SiLU is our polynomial, which moves more values over a tie.
    has_own_silu = (name, settings) == ("gated", "only before products")
    steps = assert_runs_alike(path, samples(NETWORKS[name][0]), 0.3 if has_own_silu else 0.03).steps
    if settings != "some layers in float":
        products = [step for step in steps if isinstance(step, plan.Conv | plan.Depthwise)]
        assert {step.weights.dtype for step in products} == {np.dtype(np.int8)}


def test_a_head_whose_logits_alone_are_rounded_is_decoded_in_one_step(tmp_path):
    source, path = saved(yolov8(size=(32, 32)), tmp_path), tmp_path / "quantized.onnx"
    batch, nodes = samples((3, 32, 32), 2), onnx.load(source).graph.node
    options = {
        "op_types_to_quantize": ["Conv"],
        "nodes_to_exclude": [[n.name for n in nodes if n.op_type == "Conv"][-1]],
    }
    quantization.quantize_static(source, path, Reader(batch, "images"), **UNSIGNED, **options)
    model = load_model(path)
    assert set(model.network.head.inputs) <= model.network.grids.keys()
    assert lower(model, [(3, 32, 32)]).is_detector
    assert_layers_within_one_step(path, [batch[:1]])


def test_integer_operators_are_refused_with_the_way_out(tmp_path):
    path = quantized("residual", tmp_path, quant_format=QuantFormat.QOperator, **UNSIGNED)
    assert "QDQ format" in refusal(load_model, path)


FILTERS = {
    "q": np.random.default_rng(2).integers(-127, 128, (6, 3, 3, 3), np.int8),
    "steps": np.linspace(0.002, 0.004, 6, dtype=np.float32),
}


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_integer_ports_with_channels_last_as_tflite_has_them(dtype, tmp_path):
    body = """t = Transpose<perm=[0,3,1,2]>(x)  a = DequantizeLinear(t, s0, zero)
        w = DequantizeLinear<axis=0>(q, steps)  c = Conv(a, w)  r = QuantizeLinear(c, s1, zero)
        y = Transpose<perm=[0,2,3,1]>(r)"""
    limits = np.iinfo(dtype)
    numbers = {"s0": np.float32(1 / 128), "s1": np.float32(0.017), "zero": dtype(limits.min + 120)}
    proto = network((8, 9, 3), body, FILTERS | numbers, types=[np.dtype(dtype).name] * 2)
    batch = np.random.default_rng(0).integers(limits.min, limits.max, (2, 8, 9, 3), dtype, True)
    model = load_model(saved(proto, tmp_path))
    lowered = lower(model, [(8, 9, 3)])
    (ours,) = model.in_file_form(ReferenceProgram(lowered).run([batch.astype(np.float32)]))
    theirs = np.concatenate([onnx_runtime(proto, [x[None]])["y"] for x in batch])
    np.testing.assert_array_equal(ours, theirs, strict=True)
    assert [step.weights.dtype for step in lowered.steps if isinstance(step, plan.Conv)] == [
        np.int8
    ]


def test_activations_with_a_step_for_each_channel(tmp_path):
    body = """r = QuantizeLinear(x, units, zeros)  a = DequantizeLinear(r, units, zeros)
        w = DequantizeLinear<axis=0>(q, steps)  y = Conv(a, w)"""
    numbers = {"units": np.float32([0.01, 0.1, 1]), "zeros": np.uint8([100, 128, 3])}
    path = saved(network((3, 8, 9), body, FILTERS | numbers), tmp_path)
    assert_runs_alike(path, samples((3, 8, 9)))
