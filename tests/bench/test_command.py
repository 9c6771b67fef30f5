"""`cugemm bench` with the real peers that are installed."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cugemm
from cugemm.bench import entries, machine
from cugemm.bench.report import Report, Row, figure

BRIEFLY = ("--seconds", 0.01, "--threads", 1, "--kernel", "cpu-int8")


def test_every_runtime_is_timed_and_scored_alike(command, classifier, pictures):
    options = ("--data", pictures, "--batch", 2, "--peers", "onnxruntime", "--chart", "a.png")
    status, out, _ = command("bench", classifier, *BRIEFLY, *options, "--json")
    report = json.loads(out)
    ours, *peers = rows = report["rows"]
    assert status == 0 and ours["name"].startswith("cugemm ")
    assert [row["name"].removeprefix("ONNX Runtime ") for row in peers] == [
        f"{kind}{way}"
        for kind in ("float", "INT8", "INT8, same file")
        for way in ("", ", unbatched")
    ]
    for row in rows:
        assert (row["error"], row["agreement"], row["accuracy"]["top1"]) == (None, 1, 0.8)
        assert 0 < row["p50_ms"] <= row["p95_ms"] <= row["p99_ms"] and row["cold_start_s"] > 0
    assert peers[0]["peak_memory_mb"] < ours["peak_memory_mb"]  # It imports no compiler.
    assert report["gains"][0]["gain"] == min(row["p50_ms"] for row in peers) / ours["p50_ms"]
    assert any("also calibrate" in note for note in report["notes"])
    assert Image.open("a.png").format == "PNG"


@pytest.mark.parametrize(
    ("peer", "needs", "rows"), [("openvino", "nncf", 3), ("torch", "torch", 2)]
)
def test_the_other_peers_give_the_models_answers(command, classifier, pictures, peer, needs, rows):
    if not find_spec(needs):
        pytest.skip(f"needs {needs}")
    out = command("bench", classifier, *BRIEFLY, "--data", pictures, "--peers", peer, "--json").out
    found = [(x["error"], x["agreement"], x["accuracy"]["top1"]) for x in json.loads(out)["rows"]]
    assert found == [(None, 1, 0.8)] * (1 + rows)


def test_with_no_peer_and_no_data_it_says_so(command, classifier, monkeypatch):
    monkeypatch.setattr(entries, "find_spec", lambda name: None)
    samples = np.random.default_rng(0).random((2, 3, 32, 32), np.float32)
    cugemm.quantize_onnx(classifier, samples, progress=False).save("int8.onnx")
    status, out, _ = command("bench", "int8.onnx", *BRIEFLY, "--kernel", "cpu-fp32")
    assert status == 0 and out.startswith("int8.onnx: 3x32x32, batch 1, 1 thread, on ")
    assert out.count("\ncugemm ") == 2 and "as fast as" not in out
    assert all(text in out for text in ("p99 ms", "Speed only", "No peer is", "was recovered"))
    assert command("bench", "--peers", "torch").is_one_error("pip install torch")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--peers tvm", "no peer 'tvm'"),
        ("--kernel cpu-int8,fast", "'fast' is not one of"),
        ("--seconds nan", "more than 0"),
        ("--batch 1000000", "over 1 GiB"),
        ("--split test", "--data"),
        ("--chart a.txt", ".png"),
        ("--chart a.svg", "pip install matplotlib"),
        ("--int8 model.onnx", "not quantized"),
        ("--keep model.onnx", "not a folder"),
        ("--calib missing", "missing"),
    ],
)
def test_bad_options_are_refused_before_any_work(
    command, classifier, monkeypatch, arguments, message
):
    Path("model.onnx").symlink_to(classifier)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert command("bench", "model.onnx", *arguments.split()).is_one_error(message)


def test_the_gain_is_on_the_fastest_peer_of_the_same_device():
    rows = [
        Row("ours", "cugemm", "INT8", "cpu", p50_ms=2),
        Row("failed", "torch", "INT8", "cpu", error="why"),
        Row("slow", "torch", "float", "cpu", p50_ms=9),
        Row("wrong", "openvino", "INT8", "cpu", p50_ms=3, answers_differ=True),
        Row("on a GPU", "tensorrt", "FP16", "cuda", p50_ms=1),
    ]
    (gain,) = Report({}, 1, 1, "", [], rows).gains
    assert (gain.peer, gain.gain) == ("wrong", 1.5)


def test_figures_have_three_digits():
    values = (0.0012345, 0.9996, 12.34, 4567.8, None)
    assert [*map(figure, values)] == ["0.00123", "1.00", "12.3", "4568", "-"]


def test_energy_is_that_of_all_packages_across_a_counters_wrap(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_POWERCAP", tmp_path)
    assert machine.energy_meter()() == 0
    zones = {"0": ("package-0", 900, 100), "1": ("package-1", 0, 50), "0:0": ("core", 0, 7)}
    for number, (name, before, _) in zones.items():
        (zone := tmp_path / f"intel-rapl:{number}").mkdir()
        for file, value in {"name": name, "energy_uj": before, "max_energy_range_uj": 1000}.items():
            (zone / file).write_text(f"{value}\n")
    joules = machine.energy_meter()
    for number, (*_, after) in zones.items():
        (tmp_path / f"intel-rapl:{number}/energy_uj").write_text(str(after))
    assert joules() == pytest.approx(250e-6)
