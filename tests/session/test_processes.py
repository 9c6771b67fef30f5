"""A session across forks, interrupts and its own end."""

import gc
import io
import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

import cugemm
from cugemm.runtime import backends
from cugemm.runtime.cpu.threads import Crew
from tests.graph.oracle import noise, refusal
from tests.small_models import channel_classifier, scene


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kernel", ["cpu-int8", "cpu-fp32"])
def test_a_fork_under_another_threads_call_can_plan_and_run(int8_detector, kernel, monkeypatch):
    """That thread holds the lock for planning a new size, or the one for BLAS's threads."""
    session, x = cugemm.load(int8_detector, kernel, threads=1), noise(1, 3, 32, 32)
    expected = cugemm.load(int8_detector, kernel, threads=1).run(x)[0].tobytes()
    inside, go_on = threading.Event(), threading.Event()
    target = (
        "cugemm.runtime.staged.lower_stages"
        if kernel == "cpu-int8"
        else "cugemm.runtime.float_graph.FloatProgram._outputs"
    )

    def stall(*_, **__):
        monkeypatch.undo()
        inside.set()
        go_on.wait(60)
        raise TimeoutError

    def check():
        assert session.run(x)[0].tobytes() == expected

    monkeypatch.setattr(target, stall)
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(session.run, x)
        assert inside.wait(60)
        child.start()
        go_on.set()
    child.join(60)
    assert child.exitcode == 0


def test_an_interrupt_while_a_helper_starts_stays_an_interrupt(monkeypatch):
    def start(_):
        try:
            raise KeyboardInterrupt
        finally:
            threading.Lock().release()  # as threading.Condition then does

    monkeypatch.setattr(threading.Thread, "start", start)
    with pytest.raises(KeyboardInterrupt):
        Crew(lambda *_: None, dict, 2).run(0, 2, 0, 1, None)


@pytest.mark.parametrize("kernel", ["cpu-int8", "cpu-fp32"])
def test_closing_lets_go_of_the_weights_at_once(int8_detector, kernel):
    session = cugemm.load(int8_detector, kernel)
    found, network = session.predict(scene(0)), weakref.ref(session.model.network)
    gc.disable()
    try:
        session.close()
        assert network() is None
    finally:
        gc.enable()
    assert (session.task, session.names) == ("detect", ("fire", "smoke"))
    assert session.kernel in backends.KERNELS and found.draw().size == (120, 90)
    assert "closed" in refusal(session.predict, scene(0))


@pytest.mark.parametrize("size", [(1, 1), (4000, 2), (2, 4000)])
def test_any_picture_shows_in_a_notebook(int8_detector, tmp_path, size):
    Image.new("RGB", size, "red").save(file := io.BytesIO(), "PNG")
    for model in (int8_detector, channel_classifier(tmp_path / "model.onnx", (3, 32, 32))):
        session = cugemm.load(model, "cpu-fp32")
        for result in (session.predict(file), *session.predict([file.getvalue()])):
            assert (result.width, result.height) == size
            shown = Image.open(io.BytesIO(result._repr_jpeg_()))
            assert shown.size == tuple(1280 if side > 2 else 1 for side in size)
