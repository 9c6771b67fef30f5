"""Both studies from start to end, on toys."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.compress import toys

pytest.importorskip("torch")

from recipes import detector_study, sensor_models, sensor_study
from tests.compress.test_training import one_thread

__all__ = ["one_thread"]


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "docs").mkdir()
    shutil.copy(Path(__file__).parents[2] / "docs/studies.md", tmp_path / "docs")
    return tmp_path / "docs"


def test_the_detector_study_trains_once_and_rewrites_its_table(docs, tmp_path, capsys):
    model = toys.detector(tmp_path / "model.onnx", width=32)
    data = toys.rectangles(tmp_path / "data", 12)
    data.write_text("train: images\nval: images\ntest: images\nnames: [red, blue]")
    paths = [model.files[0], data, "-o", tmp_path / "work", "--docs", docs]
    arguments = [
        *map(str, paths),
        "--ratio=0.1",
        "--epochs=1",
        "--timing-seconds=0",
        "--device=cpu",
    ]
    detector_study.main(arguments)
    assert "epoch 1" in capsys.readouterr().out
    detector_study.main(arguments)
    out, page = capsys.readouterr().out, (docs / "studies.md").read_text("utf-8")
    assert out in page and "| red | blue |" in out and out.count("| Pruned") == 4
    assert "epoch 1" not in out and "## A sensor classifier" in page
    assert "Pruned, distilled, INT8" in (docs / "detector-study.svg").read_text("utf-8")


def test_the_sensor_study_keeps_its_subjects_apart(docs, tmp_path):
    x, y = toys.windows(60)
    subject = np.arange(60) // 10
    x = np.tile(x, (1, 3, 1)) + subject[:, None, None].astype(np.float32)
    for split in ("train", "test"):
        np.savez(tmp_path / f"{split}.npz", x=x, y=y, subject=subject, names=["a", "b", "c"])
    trial = sensor_models.Trial(
        sensor_models.Windows.read(tmp_path / "train.npz"), 0, tmp_path, 1, "cpu"
    )
    data = trial.data
    held = trial.is_validation
    assert set(subject[held]).isdisjoint(subject[~held]) and len(data.held_out) == 30
    first = data.model.network.layers[0]
    np.testing.assert_allclose(-first.bias / first.scale, x[~held].mean(axis=(0, 2)), rtol=1e-4)

    arguments = [tmp_path, "-o", tmp_path / "work", "--docs", docs, "--device=cpu"]
    sensor_study.main([*map(str, arguments), "--seeds=2", "--effort=0.02", "--timing-seconds=0.01"])
    page = (docs / "studies.md").read_text("utf-8")
    assert "| True, by predicted | a | b | c |" in page and "| ONNX Runtime INT8 (" in page


def test_the_interval_is_students():
    assert sensor_study.half_width(np.arange(5.0)) == pytest.approx(2.776 * 0.5**0.5, 1e-3)
