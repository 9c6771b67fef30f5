"""A head as ONNX nodes, for any batch."""

from collections.abc import Callable, Mapping

import numpy as np

from cugemm.graph.builder import Builder
from cugemm.graph.layers import AnchorHead, Head, Shape
from cugemm.graph.numpy_functions import cell_centres


def _yolov5(add: Callable[..., str], head: AnchorHead, shapes: Mapping[str, Shape]) -> None:
    width, parts = 5 + head.classes, []
    for level in head.levels:
        planes = add("Reshape", level.logits, [0, len(level.anchors), width, -1])
        rows = add("Sigmoid", add("Transpose", planes, perm=[0, 1, 3, 2]))
        centres, sizes, scores = (
            add("Slice", rows, [start], [stop], [3]) for start, stop in ((0, 2), (2, 4), (4, width))
        )
        corners = cell_centres(*shapes[level.logits][1:]).T - 1
        centres = add("Mul", add("Add", add("Mul", centres, 2.0), corners), float(level.stride))
        sizes = add("Mul", sizes, 2.0)
        sizes = add("Mul", add("Mul", sizes, sizes), np.array(level.anchors)[:, None])
        parts.append(add("Reshape", add("Concat", centres, sizes, scores, axis=3), [0, -1, width]))
    add("Concat", *parts, axis=1, output=head.output)


def _yolov8(add: Callable[..., str], head: Head, shapes: Mapping[str, Shape]) -> None:
    def joined(names: tuple[str, ...]) -> str:
        return add("Concat", *(add("Reshape", name, [0, 0, -1]) for name in names), axis=2)

    centres = [cell_centres(*shapes[level.scores][1:]) for level in head.levels]
    cells = [level.shape[1] for level in centres]
    strides = np.repeat([float(level.stride) for level in head.levels], cells)
    anchors = add("Constant", value=np.concatenate(centres, axis=1))

    bins = add("Reshape", joined(head.inputs[0::2]), [0, 4, head.bins, -1])
    shares = add("Softmax", add("Transpose", bins, perm=[0, 2, 1, 3]), axis=1)
    means = add("Conv", shares, np.arange(head.bins, dtype=np.float32).reshape(1, -1, 1, 1))
    distances = add("Reshape", means, [0, 4, -1])
    near = add("Sub", anchors, add("Slice", distances, [0], [2], [1]))
    far = add("Add", anchors, add("Slice", distances, [2], [4], [1]))
    boxes = add("Concat", add("Div", add("Add", near, far), 2.0), add("Sub", far, near), axis=1)
    pixels = add("Mul", boxes, strides)
    add("Concat", pixels, add("Sigmoid", joined(head.inputs[1::2])), axis=1, output=head.output)


def add_head(builder: Builder, head: Head | AnchorHead, shapes: Mapping[str, Shape]) -> None:
    """Append the nodes from the head's logits to its output, with anchors for these shapes."""

    def add(op: str, *inputs: object, output: str = "", **attributes: object) -> str:
        return builder.add(op, f"/head/{op}", *inputs, output=output, **attributes)

    if isinstance(head, Head):
        _yolov8(add, head, shapes)
    else:
        _yolov5(add, head, shapes)
