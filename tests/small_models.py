"""Fixtures for testing the session and the commands: small models that need no shared files."""

import numpy as np
import onnx
import pytest
from PIL import Image

import cugemm
from cugemm.graph.sample import yolov8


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
