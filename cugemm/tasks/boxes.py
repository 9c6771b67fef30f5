"""Box geometry. Boxes are [count, 4] arrays of x1, y1, x2, y2."""

import numpy as np

# Candidates compared at once. Measured on Zen 3: larger blocks waste pairs, smaller ones calls.
_BLOCK = 96


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Intersection over union [len(first), len(second)]; 0 for boxes with no area."""
    left, top, right, bottom = first.T[:, :, None]
    others = np.ascontiguousarray(second.T)
    width = np.minimum(right, others[2]) - np.maximum(left, others[0])
    height = np.minimum(bottom, others[3]) - np.maximum(top, others[1])
    shared = width.clip(0) * height.clip(0)
    areas = (right - left) * (bottom - top) + (others[2] - others[0]) * (others[3] - others[1])
    return shared / np.maximum(areas - shared, np.finfo(shared.dtype).tiny)


def suppress(
    boxes: np.ndarray, scores: np.ndarray, class_ids: np.ndarray, iou: float, limit: int | None
) -> np.ndarray:
    """Greedy non-maximum suppression within each class: the kept indices, best first."""

    def clashes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        same_class = class_ids[first, None] == class_ids[second]
        return (overlaps(boxes[first], boxes[second]) > iou) & same_class

    order = np.argsort(-scores, kind="stable")
    kept = order[:0]
    for start in range(0, len(order), _BLOCK):
        block = order[start : start + _BLOCK]
        if len(kept):
            block = block[~clashes(kept, block).any(axis=0)]
        # As bit masks, the sequential part costs one integer operation per box.
        masks = np.packbits(clashes(block, block), axis=1, bitorder="little")
        winners, beaten = [], 0
        for index in range(len(block)):
            if not beaten >> index & 1:
                winners.append(index)
                beaten |= int.from_bytes(masks[index].tobytes(), "little")
        kept = np.concatenate([kept, block[winners]])
        if limit is not None and len(kept) >= limit:
            break
    return kept[:limit]
