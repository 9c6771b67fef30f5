"""Scoring a detector on a labelled dataset."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cugemm.errors import InputError
from cugemm.graph.model import Model
from cugemm.tasks.datasets import Labels
from cugemm.tasks.detect import DEFAULT_CONF, Detections
from cugemm.tasks.metrics import AveragePrecision, ClassScore, mean_scores

# The thresholds behind published YOLO scores.
EVAL_CONF = 0.001
EVAL_IOU = 0.7
EVAL_LIMIT = 300


@dataclass(frozen=True)
class Evaluation:
    pictures: int
    overall: ClassScore
    classes: list[ClassScore]
    empty_pictures: int  # those with no objects
    false_alarms: int  # boxes on them above the default confidence

    @property
    def false_alarms_per_picture(self) -> float | None:
        return self.false_alarms / self.empty_pictures if self.empty_pictures else None


def evaluate(labels: Sequence[Labels], results: Iterable[Detections], classes: int) -> Evaluation:
    precision = AveragePrecision(classes)
    empty_pictures = false_alarms = 0
    for truth, found in zip(labels, results, strict=True):
        true_boxes = truth.boxes * ((found.width, found.height) * 2)
        precision.add(found.boxes, found.scores, found.class_ids, true_boxes, truth.class_ids)
        if not len(true_boxes):
            empty_pictures += 1
            false_alarms += int((found.scores > DEFAULT_CONF).sum())
    scores = precision.per_class()
    return Evaluation(len(labels), mean_scores(scores), scores, empty_pictures, false_alarms)


def check_classes(model: Model, dataset_names: Sequence[str]) -> None:
    """Refuse a dataset whose class ids mean something other than the model's."""
    if model.task != "detect":
        raise InputError("Only detectors can be scored. Give a model with a YOLOv8-style head.")
    way_out = "Use the dataset that the model was trained for, or correct its `names`."
    if len(model.names) != len(dataset_names):
        raise InputError(
            f"The model has {len(model.names)} classes and the dataset {len(dataset_names)}. "
            + way_out
        )
    for class_id, (ours, theirs) in enumerate(zip(model.names, dataset_names, strict=True)):
        if model.has_names and ours.strip().casefold() != theirs.strip().casefold():
            raise InputError(
                f"Class {class_id} is {ours!r} in the model but {theirs!r} in the dataset. "
                + way_out
            )
