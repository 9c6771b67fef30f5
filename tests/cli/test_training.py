import json
import re
from importlib.util import find_spec

import numpy as np
import pytest

from cugemm.graph.model import load_model
from tests.compress import toys

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs the `train` extra")
QUICK = ("--epochs", 5, "--lr", 3e-3, "--batch", 16, "--threads", 1, "--device", "cpu")


@pytest.fixture
def waves(tmp_path):
    toys.classifier(tmp_path / "model.onnx")
    (x, y), (test_x, test_y) = toys.windows(), toys.windows(60, seed=1)
    np.savez(tmp_path / "train.npz", x=x, y=y)
    np.savez(tmp_path / "test.npz", x=test_x, y=test_y)
    np.save(tmp_path / "unlabelled.npy", x)
    return tmp_path


def top1(command, model, data):
    return json.loads(command("eval", model, "--data", data, "--kernel", "cpu-fp32", "--json").out)[
        "top1"
    ]


@needs_torch
def test_finetune_then_distil_with_no_labels(command, waves):
    ended = command("finetune", "model.onnx", "--data", ".", *QUICK)
    assert ended.status == 0 and "model.tuned.onnx" in ended.out and "epoch 1" in ended.err
    toys.classifier(waves / "small.onnx", width=6, seed=1)
    teacher = ("--teacher", "model.tuned.onnx")
    ended = command("distill", "small.onnx", *teacher, "--data", "unlabelled.npy", *QUICK)
    assert "without labels" in ended.err
    assert top1(command, "model.tuned.onnx", ".") > 0.9 < top1(command, "small.distilled.onnx", ".")
    assert not list(waves.glob("*.checkpoint"))


@needs_torch
def test_new_classes_come_from_the_data(command, tmp_path):
    toys.classifier(tmp_path / "model.onnx", (3, 32, 32), classes=5, softmax=True)
    toys.class_folders(tmp_path / "data")
    assert "--new-classes" in command("finetune", "model.onnx", "--data", "data").err
    command("finetune", "model.onnx", "--data", "data", "--new-classes", *QUICK, "--batch", 8)
    assert load_model("model.tuned.onnx").names == ("blue", "red")
    assert top1(command, "model.tuned.onnx", "data") > 0.9


@needs_torch
@pytest.mark.parametrize("rate", [30, 1e30])
def test_a_run_that_fails_replaces_no_file(command, waves, rate):
    command("finetune", "model.onnx", "--data", ".", *QUICK, "-o", "good.onnx")
    (waves / "out.onnx").write_bytes(b"an earlier result")
    ended = command("finetune", "good.onnx", "--data", ".", *QUICK, "--lr", rate, "-o", "out.onnx")
    assert ended.status == 1 and "out.onnx was not written" in ended.err
    assert (waves / "out.onnx").read_bytes() == b"an earlier result"


@needs_torch
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("finetune model.onnx --data . -o model.onnx", "is an input"),
        ("finetune model.onnx --data . -o train.npz", "another kind of file"),
        ("finetune model.onnx --data . --epochs 0", "above 0"),
        ("finetune model.onnx --data . --lr nan", "finite"),
        ("finetune model.onnx --data . --device cuda:99", "no device 'cuda:99'"),
        ("finetune model.onnx --data unlabelled.npy", "no labels"),
        ("finetune model.onnx --data nowhere", "no such file"),
        ("distill model.onnx --teacher four.onnx --data .", "not the teacher's 4"),
        ("distill model.onnx --teacher detector.onnx --data .", "same kind"),
        ("distill model.onnx --teacher four.onnx --data . -o four.onnx", "is an input"),
    ],
)
def test_mistakes_end_in_one_line(command, waves, arguments, message):
    toys.classifier(waves / "four.onnx", classes=4)
    toys.detector(waves / "detector.onnx")
    files = {path: path.read_bytes() for path in waves.iterdir()}
    ended = command(*arguments.split())
    assert ended.status == 1 and message in ended.err.splitlines()[-1] and not ended.out
    assert files == {path: path.read_bytes() for path in waves.iterdir()}


def test_without_torch_the_error_names_the_extra(command, waves, monkeypatch):
    monkeypatch.setattr("cugemm.compress.find_spec", lambda _: None)
    assert command("finetune", "model.onnx", "--data", ".").is_one_error("cugemm[train]")


@needs_torch
def test_a_teacher_of_qat_takes_the_given_preprocessing(command, tmp_path):
    toys.classifier(tmp_path / "model.onnx", (3, 32, 32), classes=2)
    toys.class_folders(tmp_path / "data")
    words = ("qat", "model.onnx", "--data", "data", "--mean", 0.9, "--std", 0.1, *QUICK)
    itself = command(*words, "--epochs", 1).err
    named = command(*words, "--epochs", 1, "--teacher", "model.onnx", "-o", "named.onnx").err
    losses = [re.findall(r"samples/s, loss ([\d.]+)", text) for text in (itself, named)]
    assert losses[0] and losses[0] == losses[1]
