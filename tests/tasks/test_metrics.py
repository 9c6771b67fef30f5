import numpy as np
import pytest

from cugemm.tasks.metrics import AveragePrecision, ClassScore, mean_scores
from tests.tasks.coco_oracle import coco_scores

PICTURES, CLASSES = 8, 5


def random_boxes(rng, count):
    corners = rng.integers(0, 12, (count, 2))
    return np.hstack([corners, corners + rng.integers(4, 12, (count, 2))]).astype(np.float32)


@pytest.mark.parametrize("seed", range(12))
def test_scores_equal_pycocotools(seed):
    """Coarse boxes and scores make ties. Class 3 is never found, and class 4 has no objects."""
    rng = np.random.default_rng(seed)
    ours, truths, detections = AveragePrecision(CLASSES), [], []
    for picture in range(PICTURES):
        objects, count = rng.choice([0, 3, 12]), rng.choice([0, 10, 350]) if picture else 20
        true_boxes, true_ids = random_boxes(rng, objects), rng.integers(0, 4, objects)
        boxes, class_ids = random_boxes(rng, count), rng.choice([0, 0, 1, 2, 4], count)
        boxes += rng.random(boxes.shape, np.float32) * (seed % 2)
        scores = rng.random(count, np.float32).round(1 + seed % 3)
        ours.add(boxes, scores, class_ids, true_boxes, true_ids)
        truths += [(picture, *each) for each in zip(true_ids, true_boxes, strict=True)]
        detections += [(picture, *each) for each in zip(class_ids, boxes, scores, strict=True)]

    expected = coco_scores(truths, detections, PICTURES, CLASSES)
    scores = ours.per_class()
    actual = np.array([(score.ap50, score.ap) for score in scores], float)
    np.testing.assert_allclose(actual, expected, atol=1e-12)
    overall = mean_scores(scores)
    np.testing.assert_allclose((overall.ap50, overall.ap), np.nanmean(expected, 0), atol=1e-12)
    assert overall.ap50 > 0


def test_map_is_undefined_without_objects():
    assert mean_scores(AveragePrecision(2).per_class()) == ClassScore(0, None, None)
