"""Small models, and data that they can learn in a second."""

import numpy as np
import onnx
from PIL import Image

from cugemm.graph.builder import Builder
from cugemm.graph.export.head_nodes import add_head
from cugemm.graph.layers import AnchorHead, AnchorLevel, Head, Level
from cugemm.graph.model import load_model

SIDE = 32
COLOURS = {"red": (230, 30, 30), "blue": (30, 30, 230)}


def _conv(builder, random, x, shape, stride=1, bias=0.0, gains=1.0):
    weights = random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape) * gains
    rank = len(shape) - 2
    window = {"pads": [shape[2] // 2] * 2 * rank, "strides": [stride] * rank}
    return builder.add("Conv", "conv", x, weights, np.full(shape[0], bias), **window)


def _saved(builder, path, shape, output, entries):
    onnx.save(builder.model({"x": ("n", *shape)}, {"y": ("n", *output)}, entries), path)
    return load_model(path)


def detector(path, anchors=False, width=16, seed=0):
    """One level, of stride 8, with YOLOv8's head or YOLOv5's."""
    builder, random, x = Builder(reserved=["x", "y"]), np.random.default_rng(seed), "x"
    for channels, stride in ((3, 2), (width, 2), (width, 2), (width, 1)):
        x = _conv(builder, random, x, (width, channels, 3, 3), stride)
        x = builder.add("Relu", "relu", x)
    if anchors:
        level = AnchorLevel(_conv(builder, random, x, (14, width, 1, 1)), 8, ((10, 12), (20, 18)))
        head, shapes = AnchorHead("y", (level,), 2), {level.logits: (14, 4, 4)}
    else:
        boxes = _conv(builder, random, x, (16, width, 1, 1))
        scores = _conv(builder, random, x, (2, width, 1, 1), bias=-3.0)
        head, shapes = Head("y", (Level(boxes, scores, 8),), 4, 2), {scores: (2, 4, 4)}
    add_head(builder, head, shapes)
    entries = {"names": str(list(COLOURS))}
    return _saved(builder, path, (3, SIDE, SIDE), head.shape(shapes), entries)


def classifier(path, shape=(2, 16), classes=3, width=8, seed=0, unevenness=1.0, softmax=False):
    """`unevenness` rescales the hidden channels as folding does, and leaves the outputs alone."""
    builder, random = Builder(reserved=["x", "y"]), np.random.default_rng(seed)
    kernel, ones = (3,) * (len(shape) - 1), (1,) * (len(shape) - 1)
    gains = np.geomspace(1 / unevenness, unevenness, width).reshape(-1, *ones)
    x = _conv(builder, random, "x", (width, shape[0], *kernel), gains=gains[:, None])
    x = builder.add("Relu", "relu", x)
    x = _conv(builder, random, x, (width, width, *kernel), gains=1 / gains)
    x = builder.add("GlobalAveragePool", "pool", builder.add("Relu", "relu", x))
    weights = random.normal(0, width**-0.5, (width, classes))
    x = builder.add("Gemm", "gemm", builder.add("Flatten", "flat", x), weights, np.zeros(classes))
    builder.add("Softmax" if softmax else "Identity", "end", x, output="y")
    return _saved(builder, path, shape, (classes,), {})


def windows(count=240, seed=0):
    """Waves of three frequencies, and which each has."""
    random, y = np.random.default_rng(seed), np.arange(count) % 3
    phases = random.uniform(0, 7, (count, 2, 1))
    x = np.sin((0.3 + y[:, None, None]) * np.arange(16) + phases)
    return (x + random.normal(0, 0.1, x.shape)).astype(np.float32), y


def scene(random, size=(SIDE, SIDE)):
    """A red or blue rectangle on dark noise: the picture, the class and the corners."""
    picture = random.integers(0, 80, (*size, 3), np.uint8)
    width, height = random.integers(10, 18, 2)
    left, top = random.integers(0, (size[1] - width, size[0] - height))
    class_id = random.integers(2)
    picture[top : top + height, left : left + width] = list(COLOURS.values())[class_id]
    return picture, class_id, np.array([left, top, left + width, top + height])


def rectangles(folder, count=96, size=(SIDE, SIDE), names=tuple(COLOURS)):
    """A detection dataset. Its validation split does not exist, as training never reads it."""
    random = np.random.default_rng(0)
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True)
    for index in range(count):
        picture, class_id, corners = scene(random, size)
        start, end = corners.reshape(2, 2) / size[::-1]
        Image.fromarray(picture).save(folder / f"images/{index:03}.png")
        numbers = " ".join(map(str, [class_id, *(start + end) / 2, *end - start]))
        (folder / f"labels/{index:03}.txt").write_text(numbers)
    (folder / "data.yaml").write_text(f"train: images\nval: missing\nnames: {list(names)}")
    return folder / "data.yaml"


def class_folders(folder, count=64):
    random = np.random.default_rng(0)
    for index in range(count):
        picture, class_id, _ = scene(random)
        (place := folder / list(COLOURS)[class_id]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(place / f"{index}.png")
    return folder
