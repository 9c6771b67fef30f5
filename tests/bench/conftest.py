from pathlib import Path

import pytest
from PIL import Image

from tests.cli.conftest import command
from tests.cli.fake_nvml import nvml_library
from tests.small_models import COLOURS, channel_classifier, float_detector, tinted

__all__ = ["command", "float_detector", "nvml_library"]

STAND_INS = Path(__file__).parent / "stand_ins"


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    """It names a picture's strongest colour."""
    path = tmp_path_factory.mktemp("bench") / "colours.onnx"
    return channel_classifier(path, (3, 32, 32), entries={"names": str(list(COLOURS))})


@pytest.fixture
def pictures(tmp_path):
    """Five in class folders, of which the last is in the wrong one."""
    for index, (label, colour) in enumerate([(0, 0), (1, 1), (2, 2), (2, 2), (2, 0)]):
        (folder := tmp_path / "pictures" / COLOURS[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(tinted(colour)).save(folder / f"{index}.png")
    return tmp_path / "pictures"
