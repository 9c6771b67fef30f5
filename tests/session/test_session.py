import pickle
import subprocess
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import cugemm
from cugemm import InputError
from cugemm.runtime import backends
from cugemm.runtime.program import Program
from cugemm.runtime.reference import ReferenceBackend, ReferenceProgram
from tests.small_models import scene

CONF = 0.01


def noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


@pytest.fixture(scope="module")
def session(int8_detector):
    with cugemm.load(int8_detector, "cpu-int8") as session:
        yield session


class Watched(ReferenceBackend):
    """The reference under another name, recording what happens to it."""

    def __init__(self):
        self.closed, self.programs, self.compiled = 0, weakref.WeakSet(), 0

    def compile(self, plan):
        self.compiled += 1
        self.programs.add(program := super().compile(plan))
        return program

    def close(self):
        self.closed += 1


@pytest.fixture
def watched(monkeypatch):
    backend = Watched()
    monkeypatch.setattr(backends, "open_backend", lambda *_: backend)
    return backend


@pytest.mark.parametrize("threads", [None, 1])
@pytest.mark.parametrize("kernel", ["scalar-fp32", "simd-fp32"])
def test_run_gives_what_onnx_runtime_gives(float_detector, kernel, threads):
    tensor = noise(1, 3, 64, 64)
    (expected,) = onnxruntime.InferenceSession(float_detector).run(None, {"images": tensor})
    session = cugemm.load(float_detector, kernel, threads)
    assert session.kernel == kernel.replace("scalar", "cpu")
    np.testing.assert_allclose(session.run(tensor)[0], expected, atol=2e-3)


def test_every_form_of_one_tensor_gives_the_same_bytes(session):
    tensor = noise(1, 3, 64, 64)
    (expected,) = session.run(tensor)
    read_only = np.frombuffer(tensor.tobytes(), np.float32).reshape(tensor.shape)
    forms = [[tensor], {"images": tensor}, np.asfortranarray(tensor), read_only]
    for form in (*forms, tensor.astype(np.float64), tensor.astype(">f4")):
        (actual,) = session.run(form)
        np.testing.assert_array_equal(actual, expected)
        assert not np.shares_memory(actual, expected)


def test_any_batch_and_size_give_the_same_bytes_per_sample(session):
    batch = noise(3, 3, 32, 96)
    (together,) = session.run(batch)
    assert together.shape == (3, 6, 4 * 12 + 2 * 6 + 3)
    np.testing.assert_array_equal(together, [session.run(each[None])[0][0] for each in batch])


def test_several_inputs_come_by_order_or_name(raw_model):
    session = cugemm.load(raw_model(["a", "b"]), "cpu-fp32")
    a, b = noise(2, 2, 4, 6, 6)
    np.testing.assert_array_equal(session.run([a, b])[0], a + b)
    np.testing.assert_array_equal(session.run({"b": b, "a": a})[0], a + b)
    with pytest.raises(InputError, match="batch sizes differ"):
        session.run([a, b[:1]])
    with pytest.raises(InputError, match="not a picture"):
        session.predict(scene(0))


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (noise(3, 64, 64), "batch"),
        (noise(1, 64, 64, 3), "batch"),
        (noise(0, 3, 64, 64), "batch"),
        (noise(1, 3, 60, 64), "multiples of 32"),
        (np.zeros((1, 3, 64, 64), np.uint8), "Session.predict"),
        ("photo.jpg", "Session.predict"),
        ({"input": noise(1, 3, 64, 64)}, "inputs are"),
        ([noise(1, 3, 64, 64)] * 2, "one for each input"),
    ],
    ids=range(8),
)
def test_wrong_tensors_are_refused(session, tensor, message):
    with pytest.raises(InputError, match=message):
        session.run(tensor)


@pytest.mark.parametrize(
    "option", [{"kernel": "gpu"}, {"threads": 0}, {"imgsz": "big"}, {"imgsz": (64, 0)}]
)
def test_wrong_options_are_refused(int8_detector, option):
    with pytest.raises(InputError, match=next(iter(option))):
        cugemm.load(int8_detector, **option)


@pytest.mark.parametrize("option", [{"conf": 25}, {"conf": np.nan}, {"iou": -1}, {"limit": 0}])
def test_wrong_thresholds_are_refused(session, option):
    with pytest.raises(InputError, match=next(iter(option))):
        session.predict(scene(0), **option)


def test_predict_equals_run_and_the_reference(session, int8_detector):
    picture = scene(7)
    found = list(session.predict(picture, CONF))
    assert found
    outputs = session.run(session.preprocess(picture))
    assert found == list(session.postprocess(outputs, picture, CONF))
    assert found == list(cugemm.load(int8_detector, "reference").predict(picture, CONF))
    assert found[:2] == list(session.predict(picture, CONF, limit=2))


def test_predict_never_copies_a_decoded_picture(session):
    picture = scene(0, (1080, 1920))
    session.predict(picture)
    tracemalloc.start()
    try:
        found = session.predict(picture)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert np.shares_memory(found.source, picture) and peak_bytes < picture.nbytes / 10


def test_imgsz_sets_the_size_that_pictures_are_fitted_to(int8_detector):
    session = cugemm.load(int8_detector, "cpu-int8", imgsz=(96, 128))
    assert session.preprocess(scene(0)).shape == (1, 3, 96, 128)
    found = session.predict(scene(0), CONF)
    assert len(found) and (found.width, found.height) == (120, 90)


def test_many_pictures_equal_one_at_a_time(session, tmp_path):
    pictures = [scene(seed, (40 + seed, 70)) for seed in range(20)]
    Image.fromarray(pictures[0]).save(tmp_path / "first.png")
    mixed = [tmp_path / "first.png", Image.fromarray(pictures[1]), *pictures[2:]]
    expected = [list(session.predict(picture, CONF)) for picture in pictures]
    assert list(map(list, session.predict(mixed, CONF))) == expected
    assert session.predict([]) == []
    for single in (mixed[0], str(mixed[0]), mixed[1]):
        with pytest.raises(InputError, match="takes a list"):
            next(session.predict_each(single))


def test_a_generator_may_reuse_its_frame(session):
    def camera(frame):
        for seed in range(3):
            frame[:] = scene(seed)
            yield frame

    expected = [list(session.predict(scene(seed), CONF)) for seed in range(3)]
    assert list(map(list, session.predict(camera(scene(0)), CONF))) == expected


def test_one_session_serves_many_threads(session):
    tensors = [noise(1, 3, 32, 32 * (1 + index % 5)) + index / 50 for index in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(session.run, tensors))
    for tensor, (actual,) in zip(tensors, results, strict=True):
        np.testing.assert_array_equal(actual, session.run(tensor)[0])


def test_a_pickle_needs_no_model_file(int8_detector, tmp_path):
    copy = tmp_path / "copy.onnx"
    copy.write_bytes(int8_detector.read_bytes())
    session = cugemm.load(copy, "cpu-int8", imgsz=96)
    copy.unlink()
    found = pickle.loads(pickle.dumps(session)).predict(scene(0), CONF)
    assert list(pickle.loads(pickle.dumps(found))) == list(session.predict(scene(0), CONF))


def test_programs_are_reused_and_bounded(int8_detector, watched):
    session = cugemm.load(int8_detector, "reference")
    for cells in (*range(1, 11), 10):
        session.run(noise(1, 3, 32, 32 * cells))
    session.run(noise(2, 3, 64, 64))
    assert (watched.compiled, len(watched.programs)) == (11, 8)


def test_closing_and_dropping_each_release_the_back_end_once(int8_detector, watched):
    with cugemm.load(int8_detector, "reference") as session:
        assert watched.closed == 0
    session.close()
    assert (watched.closed, len(watched.programs)) == (1, 0)
    with pytest.raises(InputError, match="closed"):
        session.run(noise(1, 3, 64, 64))
    cugemm.load(int8_detector, "reference")
    assert watched.closed == 2


def test_close_waits_for_a_running_call(int8_detector, watched, monkeypatch):
    started, resume = threading.Event(), threading.Event()
    monkeypatch.setattr(ReferenceProgram, "run", lambda *_: (started.set(), resume.wait(30)))
    session = cugemm.load(int8_detector, "reference")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(session.run, noise(1, 3, 64, 64))
        assert started.wait(30)
        session.close()
        closed_early = watched.closed
        resume.set()
    assert (closed_early, watched.closed) == (0, 1)


class OnGpu:
    """Says that it is on a GPU, and counts how often it is asked for its values."""

    def __init__(self, values):
        self.values, self.shape, self.downloads = values, values.shape, 0

    def __dlpack_device__(self):
        return (2, 0)

    def __dlpack__(self, **options):
        assert options["dl_device"] == (1, 0)
        self.downloads += 1
        return self.values.__dlpack__(**options)


def test_gpu_pictures_stay_there_until_they_are_drawn(int8_detector, session, watched, monkeypatch):
    def detect(program, pictures, request):
        return Program.detect(program, [each.values for each in pictures], request)

    def camera():
        for seed in range(3):
            frame.values = scene(seed)
            yield frame

    monkeypatch.setattr(ReferenceProgram, "detect", detect)
    watched.name = "cuda-int8-fused"
    on_gpu, frame = cugemm.load(int8_detector, "cuda-int8-fused"), OnGpu(scene(0))
    expected = session.predict([scene(seed) for seed in range(3)], CONF)
    assert list(map(list, on_gpu.predict(camera(), CONF))) == list(map(list, expected))
    found = on_gpu.predict(frame, CONF)
    assert (list(found), frame.downloads) == (list(expected[2]), 0)
    assert found.draw() == expected[2].draw()
    with pytest.raises(InputError, match="Move the channels last"):
        on_gpu.predict(OnGpu(scene(0).transpose(2, 0, 1)))


def test_gpu_arrays_reach_only_cuda_kernels(int8_detector, watched, monkeypatch):
    monkeypatch.setattr(ReferenceProgram, "run", lambda _, inputs: list(inputs))
    array = OnGpu(noise(1, 3, 64, 64))
    with pytest.raises(InputError, match="on the GPU"):
        cugemm.load(int8_detector, "reference").run(array)
    with pytest.raises(InputError, match="on the GPU"):
        cugemm.load(int8_detector, "reference").predict(OnGpu(scene(0)))
    watched.name = "cuda-int8-fused"
    assert cugemm.load(int8_detector, "cuda-int8-fused").run(array) == [array]


def test_imports_are_no_more_than_inference_needs(int8_detector, session):
    """The `session` fixture has filled the kernel cache."""
    script = (
        "import sys, cugemm; assert 'numpy' not in sys.modules; import numpy;"
        "cugemm.load(sys.argv[1], 'cpu-int8').predict(numpy.zeros((9, 9, 3), 'uint8'));"
        "import cugemm.cli.main, cugemm.cli.run; print(*sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, int8_detector], text=True)
    unneeded = {"numba", "torch", "cupy", "rich", "matplotlib", "yaml", "cugemm.quantize"}
    assert not unneeded & set(output.split())
