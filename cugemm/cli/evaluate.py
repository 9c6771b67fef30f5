"""`cugemm eval`."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import click
import numpy as np

from cugemm.cli.options import (
    PATH,
    imgsz_option,
    json_option,
    kernel_option,
    preprocessing_options,
    threads_option,
)
from cugemm.cli.outputs import Inputs, as_csv_text, csv_file, writing
from cugemm.cli.terminal import notice, say, say_json, say_table, with_progress
from cugemm.cli.workers import Workers
from cugemm.graph.model import load_model
from cugemm.session import BUNDLED_DETECTOR
from cugemm.tasks.classify import Classification
from cugemm.tasks.datasets import label_file
from cugemm.tasks.detect import DEFAULT_CONF
from cugemm.tasks.evaluation import (
    ClassifierScores,
    DetectorScores,
    picture_predictions,
    predictions,
    score,
)
from cugemm.tasks.labelled import Labelled, open_labelled
from cugemm.tasks.overrides import override
from cugemm.tasks.predictors import Result

_DETECTOR_COLUMNS = ("source", "class_id", "name", "score", "x1", "y1", "x2", "y2")
_CLASSIFIER_COLUMNS = ("source", "class_id", "name", "score", "true_class_id", "true_name")
_MOST_CLASSES_SHOWN = 20
_MOST_MISTAKES_SHOWN = 10


@click.command("eval", short_help="Score a detector or a classifier on labelled data.")
@click.argument("model_path", type=PATH, default=BUNDLED_DETECTOR, metavar="[MODEL]")
@click.option(
    "--data",
    type=PATH,
    required=True,
    metavar="DATA",
    help="A detection dataset's YAML file, a folder of class folders, or a .npz with x and y.",
)
@click.option(
    "--split",
    "split_lists",
    multiple=True,
    metavar="NAME",
    help="The split to score: val by default, else test. Give test,val to score several as one.",
)
@kernel_option
@imgsz_option
@preprocessing_options
@threads_option
@json_option
@click.option("--csv", "csv_path", type=PATH, help="Write every prediction to this file.")
def evaluate(
    model_path: Path,
    data: Path,
    split_lists: tuple[str, ...],
    kernel: str,
    imgsz: tuple[int, int] | None,
    overrides: dict[str, Any],
    threads: int | None,
    as_json: bool,
    csv_path: Path | None,
) -> None:
    """Score a model, by default the bundled fire and smoke detector, on labelled data.

    A detector gets mAP. A classifier of pictures or sensor windows gets top-1, macro F1 and a
    confusion matrix.
    """
    splits = [name.strip() for names in split_lists for name in names.split(",")]
    model = override(load_model(model_path), **overrides)
    sized = model if imgsz is None else model.at([port.shape for port in model.inputs_at(imgsz)])
    with open_labelled(data, sized, splits) as labelled:
        samples, names = labelled.samples, labelled.names
        if csv_path:
            Inputs([*model.files, *samples.files]).check_output(csv_path, [".csv"])
        with closing(Workers(model, kernel, threads, imgsz, len(samples.pictures))) as workers:
            session = workers.session
            if model.task == "detect":
                _note_unlabelled(samples.pictures)
            results = _predictions(workers, labelled)
            if csv_path:
                results = _written_to_csv(results, labelled, model.task, csv_path)
            scores = score(model, labelled, with_progress(results, samples.count, "Scoring"))
    if as_json:
        record: dict[str, Any] = {
            "model": str(model_path),
            "kernel": session.kernel,
            "splits": labelled.splits,
        }
        record[samples.noun] = samples.count
        if isinstance(scores, DetectorScores):
            say_json(record | _detector_record(scores, names))
        else:
            say_json(record | _classifier_record(scores, names))
        return
    of_splits = f" of {'+'.join(labelled.splits)}" if labelled.splits else ""
    say(f"{model_path}: {samples.count} {samples.noun}{of_splits}, kernel {session.kernel}")
    if isinstance(scores, DetectorScores):
        _say_detector_scores(scores, names)
    else:
        _say_classifier_scores(scores, names)


def _predictions(workers: Workers, labelled: Labelled) -> Iterator[Result]:
    def predict(paths: list[Path]) -> list[Result]:
        with workers.borrowed() as session:
            return list(picture_predictions(session, paths))

    pictures = labelled.samples.pictures
    return workers.map(predict, pictures) if pictures else predictions(workers.session, labelled)


def _note_unlabelled(pictures: Sequence[Path]) -> None:
    if unlabelled := sum(label_file(picture) is None for picture in pictures):
        notice(f"{unlabelled} of {len(pictures)} pictures have no label file, and count as empty.")


def _csv_rows(index: int, result: Result, labelled: Labelled) -> list[tuple[Any, ...]]:
    source = index if result.source is None else as_csv_text(str(result.source))
    if not isinstance(result, Classification):
        return [
            (source, each.class_id, as_csv_text(each.name), each.score, *each.box)
            for each in result
        ]
    label: Any = labelled.labels[index]
    name, true_name = (as_csv_text(labelled.names[at]) for at in (result.class_id, label))
    return [(source, result.class_id, name, result.score, label, true_name)]


def _written_to_csv(
    results: Iterable[Result], labelled: Labelled, task: str, path: Path
) -> Iterator[Result]:
    """Pass the results on; the file appears after the last."""
    with csv_file(path) as text, writing(path):
        rows = csv.writer(text)
        rows.writerow(_DETECTOR_COLUMNS if task == "detect" else _CLASSIFIER_COLUMNS)
        for index, result in enumerate(results):
            rows.writerows(_csv_rows(index, result, labelled))
            yield result


def _detector_record(scores: DetectorScores, names: Sequence[str]) -> dict[str, Any]:
    return {
        "objects": scores.overall.objects,
        "map50": scores.overall.ap50,
        "map": scores.overall.ap,
        "classes": [
            {"class_id": class_id, "name": name}
            | {"objects": each.objects, "map50": each.ap50, "map": each.ap}
            for class_id, (name, each) in enumerate(zip(names, scores.classes, strict=True))
        ],
        "empty_pictures": scores.empty_pictures,
        "false_alarms_per_picture": scores.false_alarms_per_picture,
    }


def _say_detector_scores(scores: DetectorScores, names: Sequence[str]) -> None:
    rows = [
        [name, str(each.objects)]
        + ["undefined" if ap is None else f"{ap:.4f}" for ap in (each.ap50, each.ap)]
        for name, each in zip((*names, "all"), (*scores.classes, scores.overall), strict=True)
    ]
    say_table(["class", "objects", "mAP@0.5", "mAP@0.5:0.95"], rows)
    if scores.empty_pictures:
        say(
            f"False alarms above {DEFAULT_CONF} on the {scores.empty_pictures} pictures "
            f"with no objects: {scores.false_alarms_per_picture:.3f} per picture"
        )


def _classifier_record(scores: ClassifierScores, names: Sequence[str]) -> dict[str, Any]:
    confusion = scores.confusion
    columns = (confusion.support, confusion.precision, confusion.recall, confusion.f1)
    rows = zip(names, *(column.tolist() for column in columns), strict=True)
    keys = ("name", "samples", "precision", "recall", "f1")
    return {
        "top1": confusion.top1,
        "top5": scores.top5,
        "macro_f1": confusion.macro_f1,
        "classes": [
            {"class_id": class_id} | dict(zip(keys, row, strict=True))
            for class_id, row in enumerate(rows)
        ],
        "confusion": confusion.matrix,
    }


def _say_classifier_scores(scores: ClassifierScores, names: Sequence[str]) -> None:
    confusion = scores.confusion
    top5 = f"  top-5 {scores.top5:.4f}" if len(names) > _MOST_CLASSES_SHOWN else ""
    say(f"top-1 {confusion.top1:.4f}{top5}  macro F1 {confusion.macro_f1:.4f}")
    say()
    matrix, seen = confusion.matrix, confusion.seen.tolist()
    if len(seen) <= _MOST_CLASSES_SHOWN:
        say("Confusion matrix: a row for each true class, and a column for each predicted id.")
        shares = (confusion.precision, confusion.recall, confusion.f1)
        rows = [
            [str(at), names[at], *map(str, matrix[at, seen]), *(f"{x[at]:.3f}" for x in shares)]
            for at in seen
        ]
        header = ["id", "class", *map(str, seen), "precision", "recall", "F1"]
        say_table(header, rows, text_columns=2)
        return
    mistakes = [pair for pair in np.argwhere(matrix).tolist() if pair[0] != pair[1]]
    mistakes.sort(key=lambda pair: -matrix[tuple(pair)])
    say("The commonest mistakes; --json has the whole confusion matrix.")
    rows = [
        [names[truth], names[guess], str(matrix[truth, guess])]
        for truth, guess in mistakes[:_MOST_MISTAKES_SHOWN]
    ]
    say_table(["class", "taken for", "times"], rows, text_columns=2)
