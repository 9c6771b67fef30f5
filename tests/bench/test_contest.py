"""Peers that misbehave, kept files, and the GPU's peers. All but cugemm are stand-ins."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchmarks import speed_table
from cugemm.bench import contest, entries, store
from cugemm.bench.contest import compare
from cugemm.bench.entries import Entry, Rules
from cugemm.bench.process import Worker
from cugemm.bench.report import Report, Row
from cugemm.bench.runtimes import Setup, write_tensors
from cugemm.bench.store import open_store
from cugemm.bench.subject import open_subject
from tests.bench.conftest import STAND_INS
from tests.small_models import channel_classifier

ONLY_FLOAT = {"ONNX Runtime INT8", "ONNX Runtime INT8, same file"}


@pytest.fixture
def fault(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(STAND_INS / "faulty")
    return lambda name: monkeypatch.setenv("FAULT", name)


def compared(model, pictures, kernels=(), **rules):
    with (
        open_subject(model, calibration=pictures) as subject,
        open_store(subject, None, len) as files,
    ):
        return compare(files, Rules(kernels, threads=1, seconds=0.02, **rules))


def peer_facts():
    return json.loads(Path("peer.json").read_text())


def state(pid):
    """The kernel's letter for it: T if it is stopped, and Z if it has ended."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def peer_alone(monkeypatch, classifier, pictures):
    """The stand-in's row, with no process for cugemm."""
    monkeypatch.setattr(contest, "peer_entries", lambda *_: [Entry("onnxruntime", "float")])
    return lambda **rules: compared(classifier, pictures, **rules).rows[0]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("raises", "ValueError: no such operator"),
        ("cuts", "Its outputs do not have the model's shapes."),
        ("hangs", "It gave no answer in 0.5 s. Raise --timeout."),
    ],
)
def test_a_failure_is_a_row_that_says_why(fault, peer_alone, name, reason):
    fault(name)
    row = peer_alone(timeout_s=0.5 if name == "hangs" else 300)
    assert (row.error, row.p50_ms) == (reason, None)


def test_a_crash_costs_only_its_own_row(fault, classifier, pictures):
    fault("crashes")
    report = compared(
        classifier, pictures, ["cpu-fp32"], peers=["onnxruntime"], left_out=ONLY_FLOAT
    )
    ours, theirs = report.rows
    assert ours.p50_ms and not report.gains
    assert (theirs.error, theirs.p50_ms) == ("It crashed (exit status 7). last words", None)


@pytest.mark.parametrize("name", ["lies", "nan", "none"])
def test_wrong_answers_are_marked(fault, peer_alone, name):
    fault(name)
    row = peer_alone()
    assert row.p50_ms and ("differs" in row.label) == ("differs" in row.remark) == (name != "none")


def test_a_peers_process_is_light_silent_and_stopped_between_turns(fault):
    fault("spins")
    batch = write_tensors(Path("x.npz"), {"file": np.zeros((1, 3, 2, 2), np.float32)})
    ballast = np.ones(200_000_000, np.uint8)
    with closing(Worker(300)) as worker:
        worker.ask("start", "onnxruntime", Setup(Path(), "cpu", 1), [batch])
        facts = peer_facts()
        wait_until(lambda: state(facts["pid"]) == "T")
        assert worker.ask("peak_bytes") < ballast.nbytes
    assert state(facts["pid"]) == "Z"
    assert {"onnx", "PIL", "llvmlite", "click", "cugemm.session"}.isdisjoint(facts["modules"])
    assert facts["environment"]["OPENVINO_TELEMETRY_OPTOUT"] == "1"


def test_stopping_the_command_leaves_no_process_and_no_file(fault, classifier, tmp_path):
    fault("hangs")
    (temporary := tmp_path / "temporary").mkdir()
    options = ["--kernel", "cpu-fp32", "--peers", "onnxruntime"]
    with subprocess.Popen(
        [sys.executable, "-m", "cugemm", "bench", classifier, *options],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(temporary)},
        stderr=subprocess.PIPE,
    ) as process:
        wait_until(Path("peer.json").exists)
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1].endswith(b"Interrupted.\n")
    assert [*map(state, children)] == ["Z", "Z"] and not any(temporary.iterdir())


def test_kept_files_are_reused_until_what_they_came_from_changes(pictures, tmp_path, monkeypatch):
    class Converter:
        close = __init__ = lambda *_: None

        def ask(self, method, runtime, converter, source, target, calibration):
            target.touch()

    monkeypatch.setattr(store, "Worker", Converter)
    model = channel_classifier(tmp_path / "model.onnx", (3, 32, 32))

    def made(batch=1, **options):
        lines = []
        with (
            open_subject(model, calibration=pictures, **options) as subject,
            open_store(subject, tmp_path / "keep", lines.append) as files,
        ):
            for entry in (
                entries.own_entry("auto"),
                Entry("openvino", "INT8", converter="quantize"),
            ):
                assert files.file_for(entry, batch, 1).exists()
        return len(lines)

    assert (made(), made(), made(batch=2)) == (2, 0, 1)
    assert made(imgsz=(16, 16)) == made(overrides={"std": [0.5]}) == 2
    Image.new("RGB", (9, 9)).save(pictures / "red/0.png")
    assert made() == 2
    channel_classifier(model, (3, 32, 32), ending="Softmax")
    assert made() == 2
    monkeypatch.setattr(store, "_tool_versions", lambda: ["newer"])
    assert made() == 1


def test_on_a_gpu_the_peers_are_those_for_it(classifier, pictures, nvml_library, monkeypatch):
    monkeypatch.syspath_prepend(STAND_INS / "gpu")
    monkeypatch.setattr(entries, "is_cuda", lambda kernel: True)
    monkeypatch.setattr(store, "_gpu_name", lambda: "stand-in")
    peers, left_out = ["onnxruntime", "tensorrt"], {"ONNX Runtime CUDA float"}
    report = compared(classifier, pictures, ["cpu-fp32"], peers=peers, left_out=left_out)
    _, without_cuda, *engines = report.rows
    assert "onnxruntime-gpu" in without_cuda.error
    assert [(row.name, row.agreement) for row in engines] == [
        ("TensorRT CUDA FP16", 1),
        ("TensorRT CUDA INT8", 1),
    ]
    watts = engines[0].energy_mj * engines[0].samples_per_s / 1000
    assert watts == pytest.approx(64) and report.gains[0].peer.startswith("TensorRT")


def test_the_table_ranks_models_by_their_least_gain():
    def report(batch, peer_ms):
        rows = [Row("ours", "cugemm", "INT8", "cpu", p50_ms=1)]
        rows.append(Row("theirs", "openvino", "float", "cpu", p50_ms=peer_ms))
        return Report({}, batch, 1, "", [], rows)

    results = {"a": [report(1, 2), report(16, 2)], "b": [report(1, 3), report(16, 1.5)]}
    assert speed_table.table(results).split("\n")[2:] == [
        "| b | 1.00 | 3.00 (float) | 3.00x | 1.50x |",
        "| a | 1.00 | 2.00 (float) | 2.00x | 2.00x |",
    ]
