"""Small YOLOv8s, spelled in the ways that exporters and their versions spell them."""

import numpy as np

from cugemm.graph.numpy_functions import cell_centres
from cugemm.graph.random_yolov8 import Feature, Yolov8


class Export(Yolov8):
    """`joined` heads concatenate boxes and scores per level, as Ultralytics did before 8.4.

    `mean` is how the bins are averaged, and `flaw` makes the head differ from YOLOv8's.
    """

    def __init__(
        self,
        classes=2,
        size=(64, 96),
        opset=17,
        *,
        dynamic=False,
        batch=1,
        pruned=False,
        batch_norm=False,
        chunk=False,
        joined=True,
        mean="Conv",
        bins=16,
        flaw=None,
    ):
        super().__init__(classes, size, width=1 / 16, depth=0.33, seed=0, opset=opset)
        self.dynamic, self.batch, self.pruned, self.batch_norm = dynamic, batch, pruned, batch_norm
        self.chunk, self.joined, self.mean, self.bins, self.flaw = chunk, joined, mean, bins, flaw

    def add(self, op, *inputs, **attributes):
        return self.builder.add(op, op, *inputs, **attributes)

    def split(self, x, sizes):
        names = [self.builder.tensor_name("part") for _ in sizes]
        old = self.builder.opset < 13
        inputs, attributes = ([x], {"split": sizes}) if old else ([x, sizes], {})
        self.builder.add_many("Split", "Split", inputs, names, axis=1, **attributes)
        return names

    def extent(self, x, axis):
        return self.add("Gather", self.add("Shape", x), [axis])

    def reshape(self, x, *shape):
        if not self.dynamic:
            return self.add("Reshape", x, [self.batch, *shape])
        return self.add("Reshape", x, self.add("Concat", self.extent(x, 0), list(shape), axis=0))

    def channels(self, nominal):
        if self.pruned:
            return nominal // 20 + 3 + nominal // 128 % 3
        return super().channels(nominal)

    def block(self, path, x, channels, kernel, stride=1):
        y = self.conv(path, x, channels, kernel, stride)
        if self.batch_norm:
            gain, bias, mean, variance = self.generator.uniform(0.7, 1.2, (4, channels))
            name = self.add(
                "BatchNormalization", y.name, gain, bias - 1, mean - 1, variance, epsilon=0.1
            )
            y = Feature(name, channels, y.stride)
        return self.silu(path, y)

    def halves(self, path, x):
        half = x.channels // 2
        if self.chunk:
            middle = self.add("Div", self.add("Add", self.extent(x.name, 1), [1]), [2])
            bounds = [([0], middle), (middle, self.add("Mul", middle, [2]))]
            names = [self.add("Slice", x.name, *bound, [1]) for bound in bounds]
        else:
            names = self.split(x.name, [half, half])
        return [Feature(name, half, x.stride) for name in names]

    def upsample(self, path, x):
        roi = np.zeros(0, np.float32) if self.builder.opset < 13 else ""
        modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        name = self.add("Resize", x.name, roi, [1.0, 1.0, 2.0, 2.0], **modes)
        return Feature(name, x.channels, x.stride // 2)

    def grid(self, x):
        """A level's anchors [2, cells] and strides [cells]."""
        offset = 0.0 if self.flaw == "anchors" else 0.5
        stride = float(x.stride * (2 if self.flaw == "strides" else 1))
        if not self.dynamic:
            centres = cell_centres(*self.shape(x)[1:]) - 0.5 + offset
            return centres, np.full(centres.shape[1], stride)
        size = self.add("Slice", self.add("Shape", x.name), [2], [4])
        planes = []
        for axis, shape in ((1, [1, -1]), (0, [-1, 1])):
            count = self.add("Cast", self.add("Gather", size, axis), to=1)
            line = self.add("Reshape", self.add("Range", offset, count, 1.0), shape)
            planes.append(self.add("Reshape", self.add("Expand", line, size), [1, -1]))
        strides = self.add("Reshape", self.add("Expand", stride, size), [-1])
        return self.add("Concat", *planes, axis=0), strides

    def distances(self, boxes):
        bins = np.arange(self.bins, dtype=np.float32) + (self.flaw == "bins")
        last = self.add("Transpose", self.reshape(boxes, 4, self.bins, -1), perm=[0, 1, 3, 2])
        shares = self.add("Softmax", last, axis=3)
        if self.mean == "MatMul":
            return self.add("MatMul", shares, bins)
        first = self.add("Transpose", shares, perm=[0, 3, 1, 2])
        return self.reshape(self.add("Conv", first, bins.reshape(1, -1, 1, 1)), 4, -1)

    def decode(self, logits):
        def flattened(maps):
            return self.add("Concat", *(self.reshape(x.name, x.channels, -1) for x in maps), axis=2)

        if self.joined:
            both = flattened([self.concat("level", *level) for level in logits])
            boxes, scores = self.split(both, [4 * self.bins, self.classes])
        else:
            boxes, scores = map(flattened, zip(*logits, strict=True))
        grids = zip(*(self.grid(x) for _, x in logits), strict=True)
        anchors, strides = (self.add("Concat", *parts, axis=-1) for parts in grids)
        before, after = self.split(self.distances(boxes), [2, 2])
        near, far = self.add("Sub", anchors, before), self.add("Add", anchors, after)
        box = [self.add("Div", self.add("Add", near, far), 2.0), self.add("Sub", far, near)]
        cells = self.add("Concat", *([near, far] if self.flaw == "corners" else box), axis=1)
        parts = [self.add("Mul", cells, strides), self.add("Sigmoid", scores)]
        if self.flaw == "objectness":
            parts[1] = self.add("Mul", parts[1], self.add("Slice", parts[1], [0], [1], [1]))
        if self.flaw == "mask coefficients":
            parts.append(scores)
        output = self.add("Concat", *parts, axis=1)
        if self.flaw == "transposed":
            self.add("Transpose", output, perm=[0, 2, 1])
        self.builder.rename_last_output("output0")

    def model(self):
        self.decode(self.logits(self.features()))
        shape = ("batch", 3, "height", "width") if self.dynamic else (self.batch, 3, *self.size)
        metadata = {"imgsz": str(list(self.size))}
        return self.builder.model({"images": shape}, {"output0": ("n", "c", "a")}, metadata)


def scrambled(proto):
    """The same graph with no node names, and numbers for the names of all tensors."""
    graph, numbers = proto.graph, {"": ""}

    def number(name):
        return numbers.setdefault(name, str(len(numbers)))

    for node in graph.node:
        node.name = ""
        node.input[:], node.output[:] = (
            map(number, list(node.input)),
            map(number, list(node.output)),
        )
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = number(value.name)
    return proto
