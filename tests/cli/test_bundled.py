"""With no model named, everything uses the bundled detector."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

import cugemm
from cugemm.session import BUNDLED_DETECTOR
from cugemm.tasks.boxes import overlaps
from cugemm.tasks.finding import find_pictures
from cugemm.tasks.synthetic import render_fire


def flames(picture):
    """The box around the pixels that are bright and not blue."""
    rows, columns = np.nonzero((picture[..., 0] > 240) & (picture[..., 2] < 150))
    return np.array([[columns.min(), rows.min(), columns.max(), rows.max()]], np.float32)


def test_it_finds_the_synthetic_fire_where_the_flames_are(command):
    picture = render_fire()
    found = cugemm.load().predict(picture)
    assert overlaps(found.boxes[found.class_ids == 0], flames(picture)).max() > 0.4
    status, out, _ = command("run")
    assert status == 0 and f"{found.names[0]} " in out and f"{found.scores[0]:.3f}" in out
    assert Path("synthetic_pred.jpg").exists()


def test_it_is_small_and_sees_nothing_in_black_or_grey():
    """White passes for smoke, as the model card says."""
    assert BUNDLED_DETECTOR.stat().st_size <= 3.5e6
    blanks = [np.full((90, 120, 3), level, np.uint8) for level in (0, 114)]
    assert not any(cugemm.load().predict(blanks))


def test_it_keeps_the_scores_that_its_card_promises(command, shared):
    ended = command("eval", "--data", shared / "data/fire/data.yaml", "--split", "test", "--json")
    assert json.loads(ended.out)["map50"] > 0.85
    harmless = find_pictures(shared / "data/coco/images/val")
    assert sum(map(bool, cugemm.load().predict_each(harmless))) <= 0.05 * len(harmless)


def test_eval_scores_it(command):
    Image.fromarray(render_fire()).save("fire.png")
    x1, y1, x2, y2 = cugemm.load().predict("fire.png").boxes[0] / (800, 600, 800, 600)
    box = f"{(x1 + x2) / 2} {(y1 + y2) / 2} {x2 - x1} {y2 - y1}"
    Path("fire.txt").write_text(f"0 {box}\n1 {box}\n")
    Path("data.yaml").write_text("val: fire.png\nnames: [fire, smoke]\n")
    record = json.loads(command("eval", "--data", "data.yaml", "--json").out)
    assert max(each["map50"] for each in record["classes"]) == 1
