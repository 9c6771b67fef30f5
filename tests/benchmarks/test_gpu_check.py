"""Running stages, with small scripts in their place."""

import fcntl
import json
import os
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from benchmarks import gpu_check, gpu_report
from benchmarks.gpu_check import Runner, Stage
from benchmarks.gpu_report import Result
from benchmarks.gpu_stages import RECORD_MARK, STAGES


def stage(name, *records, then="", **options):
    lines = [f"print({RECORD_MARK + json.dumps(record)!r}, flush=True)" for record in records]
    command = (sys.executable, "-S", "-c", "\n".join([*lines, then]))
    return Stage(name, command, options.pop("weight", 1), **options)


def run(*stages, seconds=600, workers=2):
    results = []
    Runner(stages, seconds, dict(os.environ), workers).run(results.append)
    return results


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Runs the command on the given stages: its exit status, its output and the report."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def check(stages, *arguments):
        monkeypatch.setattr(gpu_check, "all_stages", lambda *_: stages)
        ended = CliRunner().invoke(gpu_check.main, arguments, catch_exceptions=False)
        report = tmp_path / "gpu-report.json"
        return ended.exit_code, ended.output, report.exists() and json.loads(report.read_text())

    return check


def test_it_carries_on_past_every_kind_of_failure():
    results = run(
        stage("wrong", {"fault": "3 values differ"}, timed=False),
        stage("crash", {"check": "first"}, then="import os; os.kill(os.getpid(), 9)"),
        stage("raises", then="print('noise\\n' * 999); raise ValueError('why')"),
        stage("absent", missing="torch is not installed"),
        stage("unsuited", {"skipped": "no dp4a"}),
        stage("sanitizer memcheck", then="print('==== Error: Device not supported'); 1 / 0"),
        stage("fine", {"check": "all"}, then=f"print({RECORD_MARK!r} + '{{\"cut')"),
    )
    assert [each.status for each in results] == ["failed"] * 3 + ["skipped"] * 3 + ["ok"]
    assert results[1].records == [{"check": "first"}] and results[6].records == [{"check": "all"}]
    assert len(results[2].log) < 50 and results[2].log[-1] == "ValueError: why"


def test_a_hang_is_ended_with_its_children_and_leaves_time_for_the_rest(tmp_path):
    lock = tmp_path / "lock"
    hang = (
        f"import fcntl, os, time; file = open({str(lock)!r}, 'w');"
        "fcntl.flock(file, fcntl.LOCK_EX); os.fork(); time.sleep(9999)"
    )
    results = run(stage("hang", then=hang), stage("later", weight=1199))
    assert [each.status for each in results] == ["timed out", "ok"]
    with lock.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # This returns only once the child has gone too.


def test_a_slow_set_up_is_not_cut_short():
    slow = stage("model", then=f"import time; time.sleep(0.2); print({RECORD_MARK + '{}'!r})")
    assert [each.status for each in run(slow, stage("later", weight=10**6))] == ["ok", "ok"]


def test_without_a_gpu_it_fails_at_once_and_still_reports(check):
    doctor = stage("doctor", {"gpu": None, "fault": "No NVIDIA driver was found."})
    status, out, report = check([doctor, stage("model"), stage("speed")])
    assert status == 1 and "No NVIDIA driver" in out and out.count("no usable GPU") == 1
    assert [each["status"] for each in report["stages"]] == ["failed", "skipped", "skipped"]
    assert (report["gpu"], report["complete"], report["passed"]) == (None, True, False)


def test_the_real_command_needs_no_platformdirs_and_names_the_missing_gpu(tmp_path):
    (tmp_path / "platformdirs.py").write_text("raise ImportError")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "benchmarks.gpu_check", "-o", tmp_path / "report.json"]
    ended = subprocess.run(command, cwd=gpu_check.ROOT, env=environment, capture_output=True)
    doctor = json.loads((tmp_path / "report.json").read_text())["stages"][0]
    assert ended.returncode == 1 and "NVIDIA driver" in doctor["records"][0]["fault"]


def timing(runtime, what, batch, median_ms):
    return {"runtime": runtime, "what": what, "batch": batch, "median_ms": median_ms}


def test_only_keeps_the_set_up_and_the_summary_names_the_gpu(check):
    stages = [
        stage("doctor", {"gpu": "Tesla T4"}),
        stage("model", {"built_in": True}),
        stage("bytes a", {"fault": "wrong"}),
        stage("speed", timing("cuda-int8-mma", "network", 1, 0.8)),
    ]
    assert "choose from doctor, model, bytes, speed" in check(stages, "--only", "fast")[1]
    status, out, report = check(stages, "--only", "speed")
    assert (status, report["passed"], len(report["stages"])) == (0, True, 3)
    assert "Times on Tesla T4" in out and "MISSED: network in at most 0.7 ms: 0.800" in out


@pytest.mark.parametrize(
    ("gpu", "built_in", "verdicts"),
    [
        ("Tesla T4", True, [(0.5, True), (1.5, False)]),
        ("NVIDIA H100 80GB HBM3", True, [(4, True), (1.5, False)]),
        ("NVIDIA T400", True, []),
        ("Tesla T4", False, []),
    ],
)
def test_targets_apply_only_to_their_gpu_and_model(gpu, built_in, verdicts):
    records = [
        {"gpu": gpu, "built_in": built_in},
        timing("cuda-int8-mma", "network", 1, 0.5),
        timing("cuda-int8-mma", "network", 32, 8),
        timing("cuda-int8-mma", "picture to boxes", 1, 1.5),
        timing("cuda-int8-mma swept", "network", 1, 0.25),
        timing("PyTorch 2.11 FP16", "network", 1, 2),
        timing("PyTorch 2.11 FP16", "network", 32, 12),
    ]
    report = gpu_report.record([Result("all", "ok", records=records)], complete=True)
    assert [(each["measured"], each["met"]) for each in report["targets"]] == verdicts


def test_every_stage_is_scheduled(tmp_path):
    assert {each.kind for each in gpu_check.all_stages(tmp_path, None)} == set(STAGES)
