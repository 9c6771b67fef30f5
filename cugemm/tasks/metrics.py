"""Average precision, as pycocotools defines it for all areas and 100 detections."""

from dataclasses import dataclass

import numpy as np

from cugemm.tasks.boxes import overlaps

_IOU_LEVELS = np.linspace(0.5, 0.95, 10)
_RECALL_LEVELS = np.linspace(0, 1, 101)
_MOST_PER_CLASS = 100  # in one picture


@dataclass(frozen=True)
class ClassScore:
    """`ap50` is at IoU 0.5 and `ap` the mean over 0.5 to 0.95; None if the class has no objects."""

    objects: int
    ap50: float | None
    ap: float | None


class AveragePrecision:
    """Collects pictures one at a time, keeping only each detection's score and hits."""

    def __init__(self, classes: int) -> None:
        self._objects = np.zeros(classes, np.int64)
        self._found: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in range(classes)]

    def add(
        self,
        boxes: np.ndarray,
        scores: np.ndarray,
        class_ids: np.ndarray,
        true_boxes: np.ndarray,
        true_class_ids: np.ndarray,
    ) -> None:
        self._objects += np.bincount(true_class_ids, minlength=len(self._objects))
        order = np.argsort(-scores, kind="stable")
        ious = overlaps(boxes.astype(np.float64), true_boxes.astype(np.float64))
        for class_id in np.unique(class_ids):
            chosen = order[class_ids[order] == class_id][:_MOST_PER_CLASS]
            hits = _match(ious[chosen][:, true_class_ids == class_id])
            self._found[class_id].append((scores[chosen], hits))

    def per_class(self) -> list[ClassScore]:
        return list(map(_score, self._objects.tolist(), self._found))


def mean_scores(scores: list[ClassScore]) -> ClassScore:
    """The means over the classes that have objects."""
    present = [(score.ap50, score.ap) for score in scores if score.objects]
    ap50, ap = np.array(present).mean(axis=0).tolist() if present else (None, None)
    return ClassScore(sum(score.objects for score in scores), ap50, ap)


def _match(ious: np.ndarray) -> np.ndarray:
    """Which detections, best first, claim an object at each IoU level: bool [count, levels]."""
    ious = ious[:, ::-1]  # Of equal overlaps pycocotools takes the last, and argmax the first.
    levels = np.arange(len(_IOU_LEVELS))
    hits = np.zeros((len(ious), len(levels)), bool)
    claimed = np.zeros((len(levels), ious.shape[1]), bool)
    for index in np.flatnonzero((ious >= _IOU_LEVELS[0]).any(axis=1)):
        offers = np.where(claimed, 0, ious[index])
        best = offers.argmax(axis=1)
        hits[index] = offers[levels, best] >= _IOU_LEVELS
        claimed[levels, best] |= hits[index]
    return hits


def _score(objects: int, found: list[tuple[np.ndarray, np.ndarray]]) -> ClassScore:
    if not objects:
        return ClassScore(0, None, None)
    if not found:
        return ClassScore(objects, 0.0, 0.0)
    scores, hits = map(np.concatenate, zip(*found, strict=True))
    averages = []
    for correct in hits[np.argsort(-scores, kind="stable")].cumsum(axis=0).T:
        precision = correct / np.arange(1, len(correct) + 1)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        reached = np.searchsorted(correct / objects, _RECALL_LEVELS)
        averages.append(float(np.append(envelope, 0)[reached].mean()))
    return ClassScore(objects, averages[0], float(np.mean(averages)))
