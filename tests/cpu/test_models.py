"""Whole networks, layer by layer."""

import numpy as np
import pytest

import cugemm
from tests.cpu.builds import NATIVE
from tests.small_models import scene


def assert_same_layers(path, picture, threads, imgsz=None):
    reference = cugemm.load(path, "reference", imgsz=imgsz)
    tensor = reference.preprocess(picture)
    layers, (output,) = reference.trace(tensor), reference.run(tensor)
    assert len(layers) > 60
    for name in NATIVE:
        session = cugemm.load(path, f"{name}-int8", threads, imgsz=imgsz)
        traced = session.trace(tensor)
        assert [k for k, want in layers.items() if want.tobytes() != traced[k].tobytes()] == []
        assert session.run(np.repeat(tensor, 2, axis=0))[0].tobytes() == 2 * output.tobytes()


@pytest.mark.parametrize(("threads", "imgsz"), [(1, (32, 32)), (3, (160, 96)), (7, (224, 288))])
def test_sample_network_at_any_size_and_thread_count(int8_detector, threads, imgsz, monkeypatch):
    monkeypatch.setattr("cugemm.runtime.cpu.threads.usable_cores", lambda: 8)
    assert_same_layers(int8_detector, scene(9), threads, imgsz)


def test_threads_are_capped_at_the_usable_cores(int8_detector, monkeypatch):
    monkeypatch.setattr("cugemm.runtime.cpu.threads.usable_cores", lambda: 3)
    session = cugemm.load(int8_detector, "cpu-int8", threads=1000, imgsz=320)
    assert dict(session.profile(session.preprocess(scene(0)), 1).facts)["threads"] == "3"


def test_fire_detector(fire_int8, shared):
    assert_same_layers(fire_int8, min((shared / "data/fire/test/images").iterdir()), threads=2)
