"""Results as plain values, for JSON, tables and YOLO text."""

from typing import Any

from cugemm.tasks.classify import Classification
from cugemm.tasks.detect import Detections

Record = dict[str, Any]


def result_record(result: Detections | Classification) -> Record:
    columns = zip(result.class_ids.tolist(), result.names, result.scores.tolist(), strict=True)
    found = [
        {"class_id": at, "name": name, "score": round(score, 6)} for at, name, score in columns
    ]
    if isinstance(result, Classification):
        return {"top": found}
    for each, box in zip(found, result.boxes.astype(float).round(2).tolist(), strict=True):
        each["box"] = box
    return {"detections": found}


def yolo_text(found: Detections) -> str:
    """A label file: each box's class, then its centre and size as shares of the picture."""
    lines = []
    for class_id, _, _, (x1, y1, x2, y2) in found:
        across, down = found.width, found.height
        shares = (
            (x1 + x2) / 2 / across,
            (y1 + y2) / 2 / down,
            (x2 - x1) / across,
            (y2 - y1) / down,
        )
        lines.append(f"{class_id} {' '.join(f'{share:.6g}' for share in shares)}\n")
    return "".join(lines)
