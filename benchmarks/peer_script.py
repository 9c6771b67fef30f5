"""What a user would write without cugemm: OpenCV, ONNX Runtime or OpenVINO, and pycocotools.

    python peer_script.py RUNTIME MODEL JOB SOURCE [OUTPUT]

`pipelines.py` times this as a whole process, so it imports only what its job needs. It is a plain
loop that leaves the threads to each library, for YOLOv8, ImageNet and sensor models.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

# Neither runtime then sends usage statistics.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", CI="true")

Network = Callable[[np.ndarray], np.ndarray]
_MEAN, _STD = np.float32([[123.675, 116.28, 103.53], [58.395, 57.12, 57.375]])


def open_network(runtime: str, path: str) -> tuple[Network, list[Any]]:
    """The network, and its input's shape."""
    if runtime == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
        session = onnxruntime.InferenceSession(path, options)
        (port,) = session.get_inputs()
        return lambda x: session.run(None, {port.name: x})[0], port.shape
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU", {"PERFORMANCE_HINT": "LATENCY"})
    sides = [x.get_length() if x.is_static else None for x in compiled.input().partial_shape]
    request = compiled.create_infer_request()
    return lambda x: request.infer([x], share_inputs=True)[0], sides


def classify(network: Network, picture: np.ndarray) -> list[int]:
    import cv2

    side = round(min(picture.shape[:2]) * 224 / 256)
    top, left = ((length - side) // 2 for length in picture.shape[:2])
    crop = picture[top : top + side, left : left + side]
    crop = cv2.resize(crop, (224, 224), interpolation=cv2.INTER_AREA)[..., ::-1]
    tensor = np.ascontiguousarray(((crop - _MEAN) / _STD).transpose(2, 0, 1))
    return np.argsort(-network(tensor[None])[0])[:5].tolist()


def detect(network: Network, side: int, picture: np.ndarray, conf: float) -> list[Any]:
    """Each box's class, score, and left, top, width and height."""
    import cv2

    ratio = side / max(picture.shape[:2])
    height, width = (round(length * ratio) for length in picture.shape[:2])
    top, left = (side - height) // 2, (side - width) // 2
    canvas = np.full((side, side, 3), 114, np.uint8)
    canvas[top : top + height, left : left + width] = cv2.resize(picture, (width, height))
    output = network(cv2.dnn.blobFromImage(canvas, 1 / 255, swapRB=True))[0]
    class_ids, anchors = np.nonzero(output[4:] > conf)
    scores, boxes = output[4 + class_ids, anchors], output[:4, anchors].T
    boxes[:, :2] -= boxes[:, 2:] / 2 + (left, top)
    boxes /= ratio
    kept = cv2.dnn.NMSBoxesBatched(boxes, scores, class_ids, conf, 0.7)
    return [(int(class_ids[at]), float(scores[at]), boxes[at].tolist()) for at in kept]


def _pictures(source: Path) -> Iterator[tuple[Path, np.ndarray]]:
    import cv2

    if source.suffix == ".mp4":
        video = cv2.VideoCapture(source)
        while (frame := video.read()[1]) is not None:
            yield source, frame
    else:
        for path in sorted(source.rglob("*.[jJ][pP]*[gG]")) if source.is_dir() else [source]:
            yield path, cv2.imread(path)


def run(network: Network, side: int, source: Path, output: Path | None = None) -> None:
    import cv2

    writer = None
    for path, picture in _pictures(source):
        found = classify(network, picture) if side == 224 else detect(network, side, picture, 0.25)
        print(json.dumps({"source": str(path), "found": found}))
        if output is None:
            continue
        for class_id, score, box in found:
            left, top, width, height = map(round, box)
            cv2.rectangle(picture, (left, top, width, height), (0, 0, 255), 2)
            cv2.putText(picture, f"{class_id} {score:.2f}", (left, top), 0, 0.5, (0, 0, 255))
        if path.suffix == ".mp4":  # OpenCV's wheels have no H.264 encoder, and MPEG-4 is quicker.
            codec, size = cv2.VideoWriter.fourcc(*"mp4v"), picture.shape[1::-1]
            writer = writer or cv2.VideoWriter(output / path.name, codec, 25, size)
            writer.write(picture)
        else:
            cv2.imwrite(output / path.name, picture)


def score_boxes(network: Network, side: int, source: Path) -> None:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    images, objects, found = [], [], []
    for number, (path, picture) in enumerate(_pictures(source)):
        images.append({"id": number})
        labels = Path(str(path.with_suffix(".txt")).replace("/images/", "/labels/"))
        for line in labels.read_text().splitlines() if labels.exists() else ():
            class_id, x, y, width, height = map(float, line.split())
            shares = (x - width / 2, y - height / 2, width, height)
            box = np.multiply(shares, picture.shape[1::-1] * 2).tolist()
            place = {"id": len(objects) + 1, "image_id": number, "category_id": int(class_id)}
            objects.append(place | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0})
        for class_id, score, box in detect(network, side, picture, 0.001)[:300]:
            found.append({"image_id": number, "category_id": class_id, "score": score, "bbox": box})
    truth, classes = COCO(), [{"id": at} for at in {each["category_id"] for each in objects}]
    truth.dataset = {"info": {}, "images": images, "annotations": objects, "categories": classes}
    truth.createIndex()
    scores = COCOeval(truth, truth.loadRes(found), "bbox")
    scores.evaluate()
    scores.accumulate()
    scores.summarize()


def score_classes(network: Network, source: Path) -> None:
    names = (source.parent / "classes.txt").read_text().split()
    best = ((path, classify(network, picture)[0]) for path, picture in _pictures(source))
    print(np.mean([names[class_id] == path.parent.name for path, class_id in best]))


def sensor(network: Network, shape: list[Any], job: str, source: Path) -> None:
    _, channels, length = shape
    if source.suffix == ".csv":
        steps = np.loadtxt(source, np.float32, delimiter=",", skiprows=1)
        windows = steps[: len(steps) // length * length].reshape(-1, length, channels).mT
    else:
        windows = np.load(source)["x"]
    batch = 1 if shape[0] == 1 else 256
    batches = (windows[at : at + batch] for at in range(0, len(windows), batch))
    logits = np.concatenate([network(np.ascontiguousarray(x, np.float32)) for x in batches])
    if job == "eval":
        print((logits.argmax(axis=1) == np.load(source)["y"]).mean())
        return
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    for index, scores in enumerate((powers / powers.sum(axis=1, keepdims=True)).tolist()):
        top = sorted(enumerate(scores), key=lambda pair: -pair[1])[:5]
        print(json.dumps({"index": index, "top": top}))


def main(runtime: str, model: str, job: str, source: str, *output: str) -> None:
    network, shape = open_network(runtime, model)
    if len(shape) == 3:
        sensor(network, shape, job, Path(source))
    elif job == "run":
        run(network, shape[-1], Path(source), *map(Path, output))
    elif shape[-1] == 224:
        score_classes(network, Path(source))
    else:
        score_boxes(network, shape[-1], Path(source))


if __name__ == "__main__":
    main(*sys.argv[1:])
