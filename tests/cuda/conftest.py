import shutil

import numpy as np
import onnx
import pytest

import cugemm
from cugemm.graph.model import load_model
from cugemm.graph.random_yolov8 import yolov8
from cugemm.runtime.cuda import CudaBackend, backend
from tests.cuda.emulator import EMULATED_T4, EmulatedDriver


@pytest.fixture(autouse=True)
def no_saved_winners(monkeypatch, tmp_path):
    monkeypatch.setattr("cugemm.runtime.cuda.winners.cache_folder", lambda: tmp_path / "cache")


@pytest.fixture
def emulated(monkeypatch):
    """Opens a kernel family on the emulator."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")

    def open_backend(name="cuda-int8-mma", gpu=EMULATED_T4, **options):
        driver = EmulatedDriver(gpu)
        monkeypatch.setattr(backend, "open_driver", lambda: driver)
        return CudaBackend(name, **options)

    return open_backend


@pytest.fixture(scope="session")
def yolov8n_path(tmp_path_factory):
    """A quantized YOLOv8n with random weights and 80 classes."""
    folder = tmp_path_factory.mktemp("yolov8n")
    onnx.save(yolov8(classes=80, size=(64, 96)), folder / "float.onnx")
    np.save(folder / "samples.npy", np.random.default_rng(0).random((4, 3, 64, 96), np.float32))
    quantized = cugemm.quantize_onnx(folder / "float.onnx", folder / "samples.npy", progress=False)
    quantized.save(folder / "int8.onnx")
    return folder / "int8.onnx"


@pytest.fixture(scope="session")
def yolov8n(yolov8n_path):
    return load_model(yolov8n_path)
