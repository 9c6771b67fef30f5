import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cugemm
from tests.small_models import scene
from tests.tasks.coco_oracle import coco_scores


@pytest.fixture
def evaluate(command, int8_detector):
    """Each picture's one label is the model's own best box."""
    session = cugemm.load(int8_detector, "cpu-int8")
    for seed, split in enumerate(("valid", "valid", "=test")):
        for kind in ("images", "labels"):
            Path(split, kind).mkdir(parents=True, exist_ok=True)
        Image.fromarray(scene(seed)).save(f"{split}/images/{seed}.png")
        (best,) = session.predict(scene(seed), 0.001, limit=1)
        x1, y1, x2, y2 = np.divide(best.box, (120, 90, 120, 90))
        row = f"{best.class_id} {(x1 + x2) / 2} {(y1 + y2) / 2} {x2 - x1} {y2 - y1}"
        Path(f"{split}/labels/{seed}.txt").write_text(row)
    Path("data.yaml").write_text("names: [Fire, Smoke]\nval: valid/images\ntest: =test/images")
    defaults = (int8_detector, "--data", "data.yaml", "--kernel", "cpu-int8")
    return lambda *arguments: command("eval", *defaults, *arguments)


def read_csv(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_a_models_own_boxes_score_one(evaluate):
    record = json.loads(evaluate("--split", "test", "--json").out)
    assert (record["pictures"], record["map50"], record["map"]) == (1, 1, 1)
    assert evaluate("--split", "test").out.splitlines()[-1].split() == ["all", "1", *["1.0000"] * 2]


def test_splits_are_scored_together_and_names_stay_text_in_the_csv(evaluate):
    joined = evaluate("--split", "test,valid", "--json", "--csv", "found.csv")
    assert joined == evaluate("--split", "test", "--split", "valid", "--json")
    assert json.loads(joined.out)["pictures"] == 3
    sources = {row["source"] for row in read_csv("found.csv")}
    assert sources == {"'=test/images/2.png", "valid/images/0.png", "valid/images/1.png"}


def test_a_set_with_no_objects_gives_false_alarms(evaluate):
    for path in Path("valid/labels").iterdir():
        path.unlink()
    status, out, err = evaluate("--json", "--csv", "found.csv")
    record = json.loads(out)
    alarms = sum(float(row["score"]) > 0.25 for row in read_csv("found.csv"))
    assert (status, record["map50"], record["map"]) == (0, None, None)
    assert record["false_alarms_per_picture"] == alarms / 2
    assert "2 of 2 pictures have no label file" in err


@pytest.mark.parametrize(
    ("names", "message"),
    [("[smoke, fire]", "Class 0 is 'fire' in the model"), ("[fire, smoke, ash]", "2 classes")],
)
def test_other_classes_are_refused(evaluate, names, message):
    Path("data.yaml").write_text(f"names: {names}\nval: valid/images")
    assert evaluate().is_one_error(message)


@pytest.mark.parametrize("name", ["data.yaml", "valid/labels/0.txt", "valid/images/0.png"])
def test_the_csv_never_replaces_an_input(evaluate, name):
    before = Path(name).read_bytes()
    assert evaluate("--csv", name).is_one_error(name)
    assert Path(name).read_bytes() == before


def test_a_damaged_picture_gives_no_score_and_no_csv(evaluate):
    Path("valid/images/1.png").write_text("damaged")
    assert evaluate("--csv", "found.csv").is_one_error("1.png")
    assert [path.name for path in Path().iterdir() if path.is_file()] == ["data.yaml"]


def test_the_fire_model_keeps_its_accuracy_as_pycocotools_scores_it(command, shared, fire_int8):
    def score(model, kernel):
        data = ("--data", shared / "data/fire/data.yaml", "--split", "test,valid")
        ended = command("eval", model, *data, "--kernel", kernel, "--json", "--csv", "found.csv")
        return json.loads(ended.out)

    in_float = score(shared / "models/fire_yolov8n.onnx", "cpu-fp32")
    in_int8 = score(fire_int8, "cpu-int8")
    assert round(in_float["map50"], 3) == 0.878
    assert in_int8["map50"] >= 0.99 * in_float["map50"]

    pictures = sorted((shared / "data/fire").glob("[tv][ea]*/images/*.jpg"))
    truths = []
    for index, picture in enumerate(pictures):
        rows = (picture.parents[1] / f"labels/{picture.stem}.txt").read_text().split()
        for class_id, x, y, width, height in np.array(rows, float).reshape(-1, 5):
            box = np.array([x - width / 2, y - height / 2, x + width / 2, y + height / 2])
            truths.append((index, class_id, box * (Image.open(picture).size * 2)))
    detections = [
        (
            pictures.index(Path(row["source"])),
            row["class_id"],
            [row[key] for key in ("x1", "y1", "x2", "y2")],
            row["score"],
        )
        for row in read_csv("found.csv")
    ]
    ours = [(each["map50"], each["map"]) for each in in_int8["classes"]]
    np.testing.assert_allclose(ours, coco_scores(truths, detections, len(pictures), 2), atol=1e-9)
