"""Box geometry. Boxes are [count, 4] arrays of x1, y1, x2, y2, unless they are called centred."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

Box = tuple[float, float, float, float]

# Larger blocks compare more pairs in Python, and smaller ones call NumPy more often.
_BLOCK = 64


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Intersection over union [len(first), len(second)]; 0 for boxes with no area."""
    return _overlap(first.T[:, :, None], np.ascontiguousarray(second.T))


def _overlap(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Of arrays [4, ...] that broadcast."""
    left, top, right, bottom = boxes
    width = np.minimum(right, others[2]) - np.maximum(left, others[0])
    height = np.minimum(bottom, others[3]) - np.maximum(top, others[1])
    shared = width.clip(0) * height.clip(0)
    areas = (right - left) * (bottom - top) + (others[2] - others[0]) * (others[3] - others[1])
    return shared / np.maximum(areas - shared, np.finfo(shared.dtype).tiny)


def suppress(
    centred: np.ndarray, scores: np.ndarray, class_ids: np.ndarray, iou: float
) -> Iterator[tuple[int, float, Box]]:
    """Greedy non-maximum suppression within each class: (class id, score, box), best first.

    Each row of `centred` starts with a box's centre, width and height. The loop is plain Python,
    which beats NumPy on tens of boxes, above all once a network has emptied the caches. NumPy only
    thins the blocks after the first, which few pictures have.
    """
    order = (-scores).argsort(kind="stable")
    earlier = np.empty((5, 0))
    for start in range(0, len(order), _BLOCK):
        block = order[start : start + _BLOCK]
        if start:
            block = block[~_beaten(centred[block, :4], class_ids[block], earlier, iou)]
        kept: defaultdict[int, list[Box]] = defaultdict(list)
        columns = (class_ids[block].tolist(), scores[block].tolist(), centred[block, :4].tolist())
        for class_id, score, (x, y, width, height) in zip(*columns, strict=True):
            box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
            if not _overlaps_any(box, kept[class_id], iou):
                kept[class_id].append(box)
                yield class_id, score, box
        if start + _BLOCK < len(order):
            rows = [(*box, class_id) for class_id, boxes in kept.items() for box in boxes]
            earlier = np.hstack([earlier, np.reshape(rows, (-1, 5)).T])


def _overlaps_any(box: Box, others: list[Box], iou: float) -> bool:
    """Whether `overlaps` would exceed `iou` for one of the others, to the last bit."""
    left, top, right, bottom = box
    for x1, y1, x2, y2 in others:
        if x1 < right and left < x2 and y1 < bottom and top < y2:
            shared = (min(right, x2) - max(left, x1)) * (min(bottom, y2) - max(top, y1))
            areas = (right - left) * (bottom - top) + (x2 - x1) * (y2 - y1)
            if shared > 0 and shared / (areas - shared) > iou:
                return True
    return False


def _beaten(centred: np.ndarray, class_ids: np.ndarray, kept: np.ndarray, iou: float) -> np.ndarray:
    """Which boxes overlap one of their class in `kept`, [5, count]: corners, then classes."""
    centres, halves = centred[:, :2], centred[:, 2:].astype(np.float64) / 2
    boxes = np.concatenate([centres - halves, centres + halves], axis=1).T
    left, top, right, bottom = boxes[:, :, None]
    meet = (left < kept[2]) & (kept[0] < right) & (top < kept[3]) & (kept[1] < bottom)
    ours, theirs = np.divmod(np.flatnonzero(meet & (class_ids[:, None] == kept[4])), kept.shape[1])
    beaten = np.zeros(len(centred), bool)
    beaten[ours[_overlap(boxes[:, ours], kept[:4, theirs]) > iou]] = True
    return beaten
