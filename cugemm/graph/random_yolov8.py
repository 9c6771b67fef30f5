"""A YOLOv8-shaped detector with random weights, for tests and benchmarks that have no model."""

import math
from dataclasses import dataclass

import numpy as np
import onnx

from cugemm.graph.builder import Builder
from cugemm.graph.export.head_nodes import add_head
from cugemm.graph.layers import Head, Level
from cugemm.plan import Pair

# With these, activations keep a spread near 1 through every layer, and few anchors score high.
_GAIN = 1.55
_BIAS_SPREAD = 0.3
_CLASS_BIAS = -4.0


@dataclass(frozen=True)
class Feature:
    name: str
    channels: int
    stride: int


class Yolov8:
    """Writes the modules under the names and in the operators of an Ultralytics export."""

    bins = 16

    def __init__(
        self, classes: int, size: Pair, width: float, depth: float, seed: int, opset: int = 17
    ) -> None:
        self.classes, self.size, self.width, self.depth = classes, size, width, depth
        self.builder = Builder(opset, reserved=["images", "output0"])
        self.generator = np.random.default_rng(seed)

    def channels(self, nominal: int) -> int:
        return math.ceil(nominal * self.width / 8) * 8

    def conv(
        self, path: str, x: Feature, channels: int, kernel: int, stride: int = 1, bias: float = 0
    ) -> Feature:
        shape = (channels, x.channels, kernel, kernel)
        weights = self.generator.standard_normal(shape, np.float32)
        weights -= weights.mean(axis=(1, 2, 3), keepdims=True)
        weights *= _GAIN / math.sqrt(weights[0].size)
        biases = self.generator.normal(bias, _BIAS_SPREAD, channels)
        window = {"kernel_shape": [kernel] * 2, "pads": [kernel // 2] * 4, "strides": [stride] * 2}
        name = self.builder.add(
            "Conv", f"{path}/Conv", x.name, weights, biases, output="", **window
        )
        return Feature(name, channels, x.stride * stride)

    def silu(self, path: str, x: Feature) -> Feature:
        gate = self.builder.add("Sigmoid", f"{path}/act/Sigmoid", x.name)
        return Feature(
            self.builder.add("Mul", f"{path}/act/Mul", x.name, gate), x.channels, x.stride
        )

    def block(self, path: str, x: Feature, channels: int, kernel: int, stride: int = 1) -> Feature:
        return self.silu(path, self.conv(f"{path}/conv", x, channels, kernel, stride))

    def concat(self, path: str, *parts: Feature) -> Feature:
        name = self.builder.add("Concat", f"{path}/Concat", *(part.name for part in parts), axis=1)
        return Feature(name, sum(part.channels for part in parts), parts[0].stride)

    def halves(self, path: str, x: Feature) -> list[Feature]:
        names = [self.builder.tensor_name(f"{path}/Split_output_{index}") for index in (0, 1)]
        half = x.channels // 2
        self.builder.add_many("Split", f"{path}/Split", [x.name, [half, half]], names, axis=1)
        return [Feature(name, half, x.stride) for name in names]

    def c2f(self, path: str, x: Feature, nominal: int, repeats: int, shortcut: bool) -> Feature:
        half = self.channels(nominal) // 2
        parts = self.halves(path, self.block(f"{path}/cv1", x, 2 * half, 1))
        for index in range(max(1, round(repeats * self.depth))):
            inner, x = f"{path}/m.{index}", parts[-1]
            y = self.block(f"{inner}/cv2", self.block(f"{inner}/cv1", x, half, 3), half, 3)
            if shortcut:
                y = Feature(self.builder.add("Add", f"{inner}/Add", x.name, y.name), half, y.stride)
            parts.append(y)
        return self.block(f"{path}/cv2", self.concat(path, *parts), self.channels(nominal), 1)

    def sppf(self, path: str, x: Feature) -> Feature:
        parts = [self.block(f"{path}/cv1", x, x.channels // 2, 1)]
        for _ in range(3):
            name = self.builder.add(
                "MaxPool", f"{path}/m/MaxPool", parts[-1].name, kernel_shape=[5, 5], pads=[2] * 4
            )
            parts.append(Feature(name, parts[0].channels, x.stride))
        return self.block(f"{path}/cv2", self.concat(path, *parts), x.channels, 1)

    def upsample(self, path: str, x: Feature) -> Feature:
        name = self.builder.add(
            "Resize",
            f"{path}/Resize",
            *(x.name, "", [1.0, 1.0, 2.0, 2.0]),
            coordinate_transformation_mode="asymmetric",
            mode="nearest",
            nearest_mode="floor",
        )
        return Feature(name, x.channels, x.stride // 2)

    def features(self) -> list[Feature]:
        """The backbone and the neck."""
        paths = (f"/model.{index}" for index in range(22))
        x = self.block(next(paths), Feature("images", 3, 1), self.channels(64), 3, 2)
        stages = []
        for nominal, repeats in ((128, 3), (256, 6), (512, 6), (1024, 3)):
            x = self.block(next(paths), x, self.channels(nominal), 3, 2)
            x = self.c2f(next(paths), x, nominal, repeats, shortcut=True)
            stages.append(x)
        downwards = [self.sppf(next(paths), x)]
        for nominal, stage in ((512, stages[2]), (256, stages[1])):
            x = self.upsample(next(paths), downwards[-1])
            x = self.concat(next(paths), x, stage)
            downwards.append(self.c2f(next(paths), x, nominal, 3, shortcut=False))
        upwards = [downwards[2]]
        for nominal, stage in ((512, downwards[1]), (1024, downwards[0])):
            x = self.block(next(paths), upwards[-1], upwards[-1].channels, 3, 2)
            x = self.concat(next(paths), x, stage)
            upwards.append(self.c2f(next(paths), x, nominal, 3, shortcut=False))
        return upwards

    def logits(self, features: list[Feature]) -> list[tuple[Feature, Feature]]:
        """The box and class logits of each level."""

        def branch(name: str, index: int, hidden: int, channels: int, bias: float) -> Feature:
            path = f"/model.22/{name}.{index}/{name}.{index}"
            x = self.block(
                f"{path}.1", self.block(f"{path}.0", features[index], hidden, 3), hidden, 3
            )
            return self.conv(f"{path}.2", x, channels, 1, bias=bias)

        box_width = max(features[0].channels // 4, 4 * self.bins)
        class_width = max(features[0].channels, min(self.classes, 100))
        return [
            (
                branch("cv2", index, box_width, 4 * self.bins, 1.0),
                branch("cv3", index, class_width, self.classes, _CLASS_BIAS),
            )
            for index in range(len(features))
        ]

    def shape(self, x: Feature) -> tuple[int, int, int]:
        return (x.channels, self.size[0] // x.stride, self.size[1] // x.stride)

    def decode(self, logits: list[tuple[Feature, Feature]]) -> None:
        levels = tuple(Level(boxes.name, scores.name, boxes.stride) for boxes, scores in logits)
        shapes = {scores.name: self.shape(scores) for _, scores in logits}
        add_head(self.builder, Head("output0", levels, self.bins, self.classes), shapes)

    def model(self) -> onnx.ModelProto:
        logits = self.logits(self.features())
        self.decode(logits)
        anchors = sum(math.prod(self.shape(scores)[1:]) for _, scores in logits)
        names = {number: f"class{number}" for number in range(self.classes)}
        return self.builder.model(
            {"images": (1, 3, *self.size)},
            {"output0": (1, 4 + self.classes, anchors)},
            {"task": "detect", "stride": "32", "imgsz": str(list(self.size)), "names": str(names)},
        )


def yolov8(
    classes: int = 2,
    size: Pair = (640, 640),
    width: float = 0.25,
    depth: float = 0.33,
    seed: int = 0,
) -> onnx.ModelProto:
    """The defaults give YOLOv8n. `size` is the height and width, both multiples of 32."""
    return Yolov8(classes, size, width, depth, seed).model()
