"""Scoring a model on labelled data."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from cugemm.graph.model import Model
from cugemm.tasks.classify import ClassFinder
from cugemm.tasks.confusion import Confusion
from cugemm.tasks.datasets import Labels
from cugemm.tasks.detect import DEFAULT_CONF, Detections, detections_in
from cugemm.tasks.labelled import Labelled
from cugemm.tasks.metrics import AveragePrecision, ClassScore, mean_scores
from cugemm.tasks.pictures import load_picture
from cugemm.tasks.predictors import Result, classify_samples

# The thresholds behind published YOLO scores.
EVAL_CONF = 0.001
EVAL_IOU = 0.7
EVAL_LIMIT = 300


@dataclass(frozen=True)
class DetectorScores:
    pictures: int
    overall: ClassScore
    classes: list[ClassScore]
    empty_pictures: int  # those with no objects
    false_alarms: int  # boxes on them above the default confidence
    metric: str = "mAP@0.5:0.95"

    @property
    def main(self) -> float | None:
        """The value of `metric`; None if the data has no objects."""
        return self.overall.ap

    @property
    def false_alarms_per_picture(self) -> float | None:
        return self.false_alarms / self.empty_pictures if self.empty_pictures else None


@dataclass(frozen=True)
class ClassifierScores:
    confusion: Confusion
    top5: float
    metric: str  # top-1 for pictures, and macro F1 for sensor windows

    @property
    def main(self) -> float:
        """The value of `metric`."""
        return self.confusion.top1 if self.metric == "top-1" else self.confusion.macro_f1


Scores = DetectorScores | ClassifierScores


class SessionLike(Protocol):
    """What is needed of a Session, which this package may not import."""

    @property
    def model(self) -> Model: ...

    def run(self, inputs: Any) -> list[np.ndarray]: ...

    def predict_each(
        self, images: Any, conf: float, iou: float, limit: int | None, *, every_class: bool
    ) -> Iterator[Any]: ...


def evaluate(session: SessionLike, labelled: Labelled) -> Scores:
    """`labelled` must have been opened for `session.model`."""
    return score(session.model, labelled, predictions(session, labelled))


def predictions(session: SessionLike, labelled: Labelled) -> Iterator[Result]:
    """The result for each sample, at the thresholds that scores need."""
    model, samples = session.model, labelled.samples
    if not samples.pictures:
        return classify_samples(model, session.run, samples)
    return picture_predictions(session, samples.pictures)


def picture_predictions(session: SessionLike, pictures: Sequence[Path]) -> Iterator[Result]:
    limit = EVAL_LIMIT if session.model.task == "detect" else None
    return session.predict_each(pictures, EVAL_CONF, EVAL_IOU, limit, every_class=True)


def score_outputs(
    model: Model,
    labelled: Labelled,
    outputs: Iterable[Sequence[np.ndarray]],
    indices: Sequence[int] | None = None,
) -> Scores:
    """Score the file's outputs for each of the samples, or for those at `indices`."""
    chosen = range(labelled.samples.count) if indices is None else indices
    finder = ClassFinder.of(model)

    def result(index: int, sample_outputs: Sequence[np.ndarray]) -> Result:
        output = np.asarray(sample_outputs[0], np.float32)
        if model.task != "detect":
            return finder.find(output)
        picture = load_picture(labelled.samples.pictures[index])
        thresholds = (EVAL_CONF, EVAL_IOU, EVAL_LIMIT)
        return detections_in(model, output, *thresholds, every_class=True, picture=picture)

    return score(model, labelled, map(result, chosen, outputs), indices)


def score(
    model: Model, labelled: Labelled, results: Iterable[Any], indices: Sequence[int] | None = None
) -> Scores:
    labels: Any = labelled.labels if indices is None else [labelled.labels[at] for at in indices]
    if model.task == "detect":
        return _score_detections(labels, results, len(model.names))
    best, in_top = [], 0
    for label, result in zip(np.asarray(labels).tolist(), results, strict=True):
        top = result.class_ids[:5].tolist()
        best.append(top[0])
        in_top += label in top
    confusion = Confusion.of(labels, np.array(best), len(model.names))
    metric = "top-1" if model.task == "classify" else "macro F1"
    return ClassifierScores(confusion, in_top / len(best), metric)


def _score_detections(
    labels: Sequence[Labels], results: Iterable[Detections], classes: int
) -> DetectorScores:
    precision = AveragePrecision(classes)
    empty_pictures = false_alarms = 0
    for truth, found in zip(labels, results, strict=True):
        true_boxes = truth.boxes * ((found.width, found.height) * 2)
        precision.add(found.boxes, found.scores, found.class_ids, true_boxes, truth.class_ids)
        if not len(true_boxes):
            empty_pictures += 1
            false_alarms += int((found.scores > DEFAULT_CONF).sum())
    scores = precision.per_class()
    return DetectorScores(len(labels), mean_scores(scores), scores, empty_pictures, false_alarms)
