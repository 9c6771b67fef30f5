"""Fixtures for testing the session and the commands: small models that need no shared files."""

from itertools import pairwise

import numpy as np
import onnx
import pytest
from PIL import Image

import cugemm
from cugemm.graph.random_yolov8 import yolov8


def scene(seed, size=(90, 120)):
    """A picture of smooth random blotches."""
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize(size[::-1]))


@pytest.fixture(scope="session")
def float_detector(tmp_path_factory):
    model = yolov8(size=(64, 64), width=0.125)
    onnx.helper.set_model_props(model, {"names": "{0: 'fire', 1: 'smoke'}"})
    path = tmp_path_factory.mktemp("small") / "detector.onnx"
    onnx.save(model, path)
    return path


@pytest.fixture(scope="session")
def calibration(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibration")
    for seed in range(4):
        Image.fromarray(scene(seed)).save(folder / f"{seed}.png")
    return folder


@pytest.fixture(scope="session")
def int8_detector(float_detector, calibration):
    path = float_detector.with_suffix(".int8.onnx")
    cugemm.quantize_onnx(float_detector, calibration, progress=False).save(path)
    return path


@pytest.fixture
def raw_model(tmp_path):
    """Makes a model with no head: the ReLU of its one input, or the sum of its two."""

    def make(inputs):
        ports = ", ".join(f"float[1, 4, 6, 6] {name}" for name in inputs)
        node = f"{'Relu' if len(inputs) == 1 else 'Add'}({', '.join(inputs)})"
        model = onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["" : 17]>'
            f"raw ({ports}) => (float[1, 4, 6, 6] y) {{ y = {node} }}"
        )
        onnx.save(model, tmp_path / "raw.onnx")
        return tmp_path / "raw.onnx"

    return make


COLOURS = ("red", "green", "blue")


def channel_classifier(path, shape, *, channels_last=False, ending=None, first=(), entries=None):
    """A model whose logit for class c is 4 times the mean of input channel c.

    `first` is (operator, constant) pairs that scale the input, and `ending` a last operator.
    """
    spatial, channels = len(shape) - 1, shape[-1] if channels_last else shape[0]
    weights = np.eye(channels).reshape(channels, channels, *[1] * spatial)
    constants = {"weights": weights, "matrix": 4 * np.eye(max(channels, 2), channels)}
    steps = [("Transpose", [], {"perm": [0, spatial + 1, *range(1, spatial + 1)]})] * channels_last
    for index, (operator, value) in enumerate(first):
        constants[f"first{index}"] = np.reshape(value, (1, -1, *[1] * spatial))
        steps.append((operator, [f"first{index}"], {}))
    steps += [("Conv", ["weights"], {}), ("GlobalAveragePool", [], {}), ("Flatten", [], {})]
    steps += [("Gemm", ["matrix"], {"transB": 1})] + ([(ending, [], {})] if ending else [])
    tensors = ["x", *(f"t{index}" for index in range(len(steps) - 1)), "y"]
    nodes = [
        onnx.helper.make_node(operator, [source, *others], [target], f"/{operator}", **attributes)
        for (operator, others, attributes), (source, target) in zip(
            steps, pairwise(tensors), strict=True
        )
    ]
    ports = [
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *sides])]
        for name, sides in (("x", shape), ("y", [max(channels, 2)]))
    ]
    arrays = [onnx.numpy_helper.from_array(np.float32(x), name) for name, x in constants.items()]
    graph = onnx.helper.make_graph(nodes, "channels", *ports, arrays)
    model = onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8
    )
    onnx.helper.set_model_props(model, entries or {})
    onnx.save(model, path)
    return path


def tinted(channel, size=(40, 50)):
    """A picture in which one colour is the strongest."""
    picture = scene(channel, size) // 4
    picture[..., channel] += 180
    return picture


def windows(labels, length=20):
    """Sensor windows [count, 3, length], each highest in the channel that is its label."""
    noise = np.random.default_rng(0).normal(0, 0.3, (len(labels), 3, length))
    return (noise + np.eye(3)[labels][..., None]).astype(np.float16)
