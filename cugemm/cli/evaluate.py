"""`cugemm eval`."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from cugemm.cli.options import PATH, imgsz_option, json_option, kernel_option, threads_option
from cugemm.cli.outputs import Inputs, as_csv_text, writing
from cugemm.cli.terminal import notice, say, say_json, say_table, with_progress
from cugemm.files import atomic_write
from cugemm.graph.model import load_model
from cugemm.session import Session
from cugemm.tasks import evaluation
from cugemm.tasks.datasets import label_file, load_dataset
from cugemm.tasks.detect import DEFAULT_CONF, Detections
from cugemm.tasks.evaluation import EVAL_CONF, EVAL_IOU, EVAL_LIMIT, Evaluation

_CSV_HEADER = ("source", "class_id", "name", "score", "x1", "y1", "x2", "y2")


@click.command("eval", short_help="Score a detector on labelled pictures.")
@click.argument("model_path", type=PATH, metavar="MODEL")
@click.option("--data", type=PATH, required=True, metavar="YAML", help="The dataset's YAML file.")
@click.option(
    "--split",
    "split_lists",
    multiple=True,
    default=["val"],
    metavar="NAME",
    help="The split to score, val by default. Give test,val to score several as one.",
)
@kernel_option
@imgsz_option
@threads_option
@json_option
@click.option("--csv", "csv_path", type=PATH, help="Write every detection to this file.")
def evaluate(
    model_path: Path,
    data: Path,
    split_lists: tuple[str, ...],
    kernel: str,
    imgsz: tuple[int, int] | None,
    threads: int | None,
    as_json: bool,
    csv_path: Path | None,
) -> None:
    """Score a detector on labelled pictures: mAP, overall and for each class."""
    splits = [name.strip() for names in split_lists for name in names.split(",")]
    dataset = load_dataset(data, splits)
    labels = [dataset.labels(picture) for picture in dataset.pictures]
    if csv_path:
        Inputs([model_path, data, *dataset.pictures]).check_output(csv_path, [".csv"])
    model = load_model(model_path)
    evaluation.check_classes(model, dataset.names)

    with Session(model, kernel, threads, imgsz) as session:
        if unlabelled := sum(label_file(picture) is None for picture in dataset.pictures):
            notice(
                f"{unlabelled} of {len(labels)} pictures have no label file, and count as empty."
            )
        results = session.predict_each(
            dataset.pictures, EVAL_CONF, EVAL_IOU, EVAL_LIMIT, every_class=True
        )
        if csv_path:
            results = _written_to_csv(results, csv_path)
        results = with_progress(results, len(labels), "Scoring")
        scores = evaluation.evaluate(labels, results, len(dataset.names))
    if as_json:
        heading = {"model": str(model_path), "kernel": session.kernel, "splits": splits}
        say_json(heading | _record(scores, dataset.names))
    else:
        say(f"{model_path}: {len(labels)} pictures of {'+'.join(splits)}, kernel {session.kernel}")
        _say_scores(scores, dataset.names)


def _written_to_csv(results: Iterable[Detections], path: Path) -> Iterator[Detections]:
    """Pass the results on; the file appears after the last."""
    with writing(path), atomic_write(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        with text:
            rows = csv.writer(text)
            rows.writerow(_CSV_HEADER)
            for found in results:
                source = as_csv_text(str(found.source))
                rows.writerows(
                    (source, each.class_id, as_csv_text(each.name), each.score, *each.box)
                    for each in found
                )
                yield found


def _record(scores: Evaluation, names: Sequence[str]) -> dict[str, Any]:
    return {
        "pictures": scores.pictures,
        "objects": scores.overall.objects,
        "map50": scores.overall.ap50,
        "map": scores.overall.ap,
        "classes": [
            {"class_id": class_id, "name": name}
            | {"objects": score.objects, "map50": score.ap50, "map": score.ap}
            for class_id, (name, score) in enumerate(zip(names, scores.classes, strict=True))
        ],
        "empty_pictures": scores.empty_pictures,
        "false_alarms_per_picture": scores.false_alarms_per_picture,
    }


def _say_scores(scores: Evaluation, names: Sequence[str]) -> None:
    rows = [
        [name, str(score.objects)]
        + ["undefined" if ap is None else f"{ap:.4f}" for ap in (score.ap50, score.ap)]
        for name, score in zip((*names, "all"), (*scores.classes, scores.overall), strict=True)
    ]
    say_table(["class", "objects", "mAP@0.5", "mAP@0.5:0.95"], rows)
    if scores.empty_pictures:
        say(
            f"False alarms above {DEFAULT_CONF} on the {scores.empty_pictures} pictures "
            f"with no objects: {scores.false_alarms_per_picture:.3f} per picture"
        )
