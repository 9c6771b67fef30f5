import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cugemm
from cugemm.cli.measure import say_profile
from cugemm.runtime import backends
from cugemm.runtime.program import Profile, Timing
from cugemm.tasks.synthetic import render_fire
from tests.small_models import scene

CONF = 0.01


def photo(name, seed=0):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(scene(seed)).save(name)
    return Path(name)


def files():
    return sorted(path.as_posix() for path in Path().rglob("*") if path.is_file())


@pytest.fixture
def run(command, int8_detector):
    photo("photo.jpg")
    defaults = ("-m", int8_detector, "--kernel", "cpu-int8", "--conf", CONF)
    return lambda *arguments: command("run", *defaults, *arguments)


@pytest.fixture(scope="module")
def session(int8_detector):
    return cugemm.load(int8_detector, "cpu-int8")


def test_a_photo_gives_lines_and_a_labelled_copy(run, session):
    status, out, _ = run("photo.jpg")
    heading, *lines = out.splitlines()
    found = session.predict("photo.jpg", CONF)
    assert status == 0 and len(found)
    assert heading.startswith(f"photo.jpg: 120x90, kernel {session.kernel}, inference ")
    assert [line.split()[:2] for line in lines] == [[d.name, f"{d.score:.3f}"] for d in found]
    assert Image.open("photo_pred.jpg").size == (120, 90)


def test_json_is_one_line_per_picture_and_writes_nothing(run, session):
    status, out, _ = run("photo.jpg", photo("two.png", 1), "--json", "--iou", 0.3)
    assert (status, files()) == (0, ["photo.jpg", "two.png"])
    for name, record in zip(files(), map(json.loads, out.splitlines()), strict=True):
        heading = [record[key] for key in ("source", "width", "height", "kernel")]
        assert heading == [name, 120, 90, session.kernel]
        assert record["detections"] == [
            {
                "class_id": each.class_id,
                "name": each.name,
                "score": pytest.approx(each.score, abs=1e-6),
                "box": pytest.approx(each.box, abs=0.01),
            }
            for each in session.predict(name, CONF, 0.3)
        ]


def test_a_folder_run_twice_gives_the_same_distinct_files(run):
    for name in ("in/a.jpg", "in/a.png", "in/a.gif", "in/sub/a.jpg"):
        photo(name)
    for _ in range(2):
        assert run("in").status == 0
    made = ["a_gif_pred.png", "a_pred.jpg", "a_pred.png", "sub/a_pred.jpg"]
    assert [name for name in files() if "_pred" in name] == [f"in/{name}" for name in made]
    assert run("in", photo("other/a.jpg"), "-o", "out").status == 0
    made = ["a_2_pred.jpg", *made]
    assert [name for name in files() if name.startswith("out")] == [f"out/{name}" for name in made]


@pytest.mark.parametrize(
    "output", ["photo.jpg", "./photo.jpg", "new/../photo.jpg", "soft.jpg", "hard.jpg", "model.jpg"]
)
def test_an_input_is_never_overwritten(run, int8_detector, output):
    Path("soft.jpg").symlink_to("photo.jpg")
    Path("hard.jpg").hardlink_to("photo.jpg")
    Path("model.jpg").symlink_to(int8_detector)
    before = {name: Path(name).read_bytes() for name in files()}
    assert run("photo.jpg", "-o", output).is_one_error("never overwritten")
    assert {name: Path(name).read_bytes() for name in files()} == before


def test_an_input_with_an_outputs_name_is_kept(run):
    before = photo("photo_pred.jpg", 1).read_bytes()
    assert run("photo.jpg", "photo_pred.jpg").status == 0
    assert Path("photo_pred.jpg").read_bytes() == before
    assert files() == ["photo.jpg", "photo_2_pred.jpg", "photo_pred.jpg", "photo_pred_pred.jpg"]


def test_bad_files_are_named_and_the_rest_continue(run):
    Path("bad\x1b[2J.jpg").write_text("not a picture")
    status, out, err = run("missing.jpg", ".", "--json")
    assert (status, json.loads(out)["source"]) == (1, "photo.jpg")
    missing, bad, summary = err.splitlines()
    assert "missing.jpg" in missing and r"bad\x1b[2J.jpg" in bad
    assert summary == "2 failed, 1 done."


def test_a_full_disk_leaves_no_partial_file(run, monkeypatch):
    def fail(image, file, *_, **__):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Image.Image, "save", fail)
    status, out, err = run("photo.jpg")
    assert (status, files()) == (1, ["photo.jpg"])
    assert "detections" in out and "Cannot write photo_pred.jpg: No space" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.jpg", "missing.jpg: no such file"),
        ("notes.txt", "notes.txt: not a picture"),
        ("empty", "no pictures"),
        ("photo.jpg -m missing.onnx", "missing.onnx"),
        ("photo.jpg -m photo.jpg", "photo.jpg"),
        ("photo.jpg -m cut.onnx", "cut.onnx"),
        ("photo.jpg -o notes.txt", "another kind of file"),
        ("photo.jpg -o out.doc", "not a picture's name"),
        ("photo.jpg -o notes.txt/out.jpg", "not a folder"),
        ("photo.jpg notes.txt -o out.jpg", "Give a folder"),
        ("photo.jpg -o -", "needs a path"),
        ("cut.onnx photo.jpg", "Give it as -m cut.onnx"),
        ("photo.jpg --conf 25", "conf must be from 0 to 1"),
        ("photo.jpg --imgsz 100", "multiples of 32"),
        ("photo.jpg --imgsz big", "HEIGHTxWIDTH"),
        ("photo.jpg --kernel gpu", "cuda-int8-fused"),
        ("photo.jpg --cuda-profile", "Use --profile"),
        ("--input-bin notes.txt", "49,152"),
        ("--input-bin missing.bin", "missing.bin"),
    ],
)
def test_bad_input_gets_one_line(run, int8_detector, arguments, message):
    Path("notes.txt").write_text("notes")
    Path("cut.onnx").write_bytes(int8_detector.read_bytes()[:9999])
    Path("empty").mkdir()
    ended = run(*arguments.split())
    assert ended.is_one_error(message), ended


def test_cuda_profile_never_falls_back_to_the_cpu(run, monkeypatch):
    def open_backend(name, threads=None):
        raise cugemm.KernelUnavailableError(f"No GPU for {name}.")

    monkeypatch.setattr(backends, "open_backend", open_backend)
    ended = run("photo.jpg", "--kernel", "auto", "--cuda-profile")
    assert ended.is_one_error("No GPU for cuda-int8-fused")


def test_a_raw_tensor_stands_for_its_picture(run, session):
    session.preprocess("photo.jpg").tofile("input.bin")
    plain = json.loads(run("photo.jpg", "--json").out)["detections"]
    Image.new("RGB", (120, 90)).save("black.png")
    assert (
        json.loads(run("black.png", "--input-bin", "input.bin", "--json").out)["detections"]
        == plain
    )
    alone = json.loads(run("--input-bin", "input.bin", "--json", "-o", "out.png", "--conf", 1).out)
    assert (alone["width"], alone["height"]) == (64, 64)
    np.testing.assert_array_equal(session.preprocess("out.png"), session.preprocess("photo.jpg"))


@pytest.mark.parametrize(("scale", "noticed"), [(1, False), (255, True)])
def test_a_tensor_of_unscaled_pixels_gets_a_notice(run, session, scale, noticed):
    (scale * session.preprocess("photo.jpg")).tofile("input.bin")
    status, _, err = run("--input-bin", "input.bin")
    assert (status, "this model takes 0 to 1" in err) == (0, noticed)


def test_a_model_with_no_head_gives_its_outputs(run, raw_model):
    tensor = np.linspace(-1, 1, 144, dtype=np.float32).reshape(1, 4, 6, 6)
    tensor.tofile("input.bin")
    model = ("-m", raw_model(["x"]), "--kernel", "cpu-fp32")
    record = json.loads(run(*model, "--input-bin", "input.bin", "--json").out)
    np.testing.assert_array_equal(record["outputs"]["y"], tensor.clip(0))
    assert run(*model, "photo.jpg").is_one_error("not a picture")


def test_layer_dumps_are_the_same_files_on_every_kernel(run, session):
    dumps = []
    for kernel in ("cpu-int8", "reference"):
        assert run("photo.jpg", "--kernel", kernel, "--dump-layers", kernel).status == 0
        dumps.append({path.name: path.read_bytes() for path in Path(kernel).iterdir()})
    assert dumps[0] == dumps[1]
    layers = session.trace(session.preprocess("photo.jpg")).values()
    for name, values in zip(sorted(dumps[0]), layers, strict=True):
        np.testing.assert_array_equal(np.load(f"reference/{name}"), values)


def test_bench_and_profile_as_text_and_json(run):
    options = ("--bench", 2, "--profile", "--imgsz", "32x64")
    record = json.loads(run("photo.jpg", *options, "--json").out)
    assert [times["runs"] for times in record["bench"].values()] == [2, 2]
    out = run(*options).out
    assert "median ms" in out and "GMAC/s" in out
    assert all(timing["name"] in out for timing in record["profile"]["timings"])


def test_the_profile_table_shows_peak_parts_and_facts(capsys):
    parts = (("im2col", 1.0), ("gemm", 2.0))
    timings = (Timing("upload", "copy", 1.0), Timing("conv", "dp4a", 3.0, 600_000_000, parts))
    say_profile(Profile(timings, peak_gmacs=1000, facts=(("launches", "4"),)))
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[1:]] == [
        "layer kernel ms share GMAC/s of peak im2col ms gemm ms",
        "upload copy 1.000 25.0%",
        "conv dp4a 3.000 75.0% 200.0 20.0% 1.000 2.000",
        "total 4.000 100.0% 150.0 15.0% 1.000 2.000",
        "launches: 4",
    ]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and pipes")
@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_a_real_process_ends_without_a_traceback(float_detector, tmp_path, ending):
    first = photo(tmp_path / "first.jpg")
    for index in range(500):
        (tmp_path / f"{index}.jpg").hardlink_to(first)
    options = ["-m", float_detector, "--kernel", "cpu-fp32", "--conf", "0"]
    with subprocess.Popen(
        [sys.executable, "-m", "cugemm", "run", tmp_path, *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # Background jobs inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert "0.jpg" in process.stdout.readline()
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        _, err = process.communicate(timeout=60)
    expected = (130, "Interrupted.") if ending == "interrupt" else (1, "")
    assert (process.returncode, err.strip()) == expected
    assert not list(tmp_path.glob(".*"))


def test_with_no_source_the_model_runs_on_a_synthetic_picture(run, session):
    status, out, err = run("--json")
    scores = [each["score"] for each in json.loads(out)["detections"]]
    assert (status, files()) == (0, ["photo.jpg"]) and "synthetic" in err
    assert scores == pytest.approx(session.predict(render_fire(), CONF).scores, abs=1e-6)
    assert run().status == 0 and Image.open("synthetic_pred.jpg").size == (800, 600)
