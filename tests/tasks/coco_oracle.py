"""pycocotools, as the judge of our scores."""

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def coco_scores(truths, detections, pictures, classes):
    """[classes, 2] of AP@0.5 and AP@0.5:0.95, NaN for a class with no objects.

    Truths are (picture, class, box) and detections (picture, class, box, score).
    """

    def record(picture, class_id, box, score=1.0):
        x1, y1, x2, y2 = map(float, box)
        return {
            "image_id": picture,
            "category_id": int(class_id),
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "area": (x2 - x1) * (y2 - y1),
            "iscrowd": 0,
            "score": float(score),
        }

    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": picture} for picture in range(pictures)],
        "categories": [{"id": class_id} for class_id in range(classes)],
        "annotations": [record(*each) | {"id": at} for at, each in enumerate(truths, start=1)],
    }
    truth.createIndex()
    judge = COCOeval(truth, truth.loadRes([record(*each) for each in detections]), "bbox")
    judge.params.areaRng, judge.params.maxDets = judge.params.areaRng[:1], [100]
    judge.evaluate()
    judge.accumulate()
    precision = judge.eval["precision"][..., 0, 0]
    scores = np.stack([precision[0].mean(axis=0), precision.mean(axis=(0, 1))], axis=1)
    return np.where(scores < 0, np.nan, scores)
