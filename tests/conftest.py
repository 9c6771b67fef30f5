import os
from pathlib import Path

import pytest

# ONNX Runtime, the tests' oracle, would otherwise send usage statistics.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The folder of real models and pictures, which the repository cannot hold."""
    if not (SHARED / "models").is_dir():
        pytest.skip("needs the models and pictures in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def fire_int8(shared, tmp_path_factory):
    """The fire detector, quantized with default settings."""
    import cugemm

    # The workers of one run have their folders side by side, and `save` is atomic.
    folder = tmp_path_factory.getbasetemp()
    path = (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "fire.int8.onnx"
    if not path.exists():
        model = shared / "models/fire_yolov8n.onnx"
        cugemm.quantize_onnx(model, shared / "data/fire/train/images").save(path)
    return path
