"""From a detector's anchors to boxes on the picture."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
from PIL import Image

from cugemm.graph.model import Model
from cugemm.kernels.letterbox import PAD_PIXEL, fit
from cugemm.runtime.program import keep_confident
from cugemm.tasks.boxes import Box, suppress
from cugemm.tasks.inputs import layout_of
from cugemm.tasks.pictures import PictureSource, load_picture
from cugemm.tasks.saving import Drawable

DEFAULT_CONF = 0.25
DEFAULT_IOU = 0.7


class Detection(NamedTuple):
    class_id: int
    name: str
    score: float
    box: Box


@dataclass(frozen=True, eq=False, repr=False)
class Detections(Drawable):
    """What was found in one picture, best first. Iterating gives one `Detection` each."""

    boxes: np.ndarray  # float32 [count, 4]: x1, y1, x2, y2 in pixels of the upright picture
    scores: np.ndarray  # float32 [count]
    class_ids: np.ndarray  # int64 [count]
    names: list[str]  # the class name of each box
    width: int
    height: int
    source: PictureSource  # what `draw` draws on; an array is not copied

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detection]:
        boxes = map(tuple, self.boxes.tolist())
        return map(Detection, self.class_ids.tolist(), self.names, self.scores.tolist(), boxes)

    def __repr__(self) -> str:
        found = [f"{each.name} {each.score:.2f}" for each in self]
        return f"<Detections in {self.width}x{self.height}: {found}>"

    def draw(self) -> Image.Image:
        """A new picture with the boxes and their labels."""
        from cugemm.tasks.drawing import draw_boxes

        image = Image.fromarray(load_picture(self.source))
        draw_boxes(image, list(self))
        return image


class BoxFinder(NamedTuple):
    """Suppression, and undoing the letterbox, for one model and one choice of thresholds."""

    class_names: tuple[str, ...]
    input_size: tuple[int, int]  # height, width
    conf: float
    iou: float
    limit: int | None = None
    every_class: bool = False  # An anchor offers a box for each likely class, not just its best.

    def find(self, anchors: np.ndarray, size: tuple[int, int], source: PictureSource) -> Detections:
        """`anchors` is [count, 4 + classes], as `Program.detect` keeps them for this `conf`.

        `size` is the picture's (height, width).
        """
        if self.every_class:
            rows, class_ids = np.nonzero(anchors[:, 4:] > np.float32(self.conf))
            anchors, scores = anchors[rows, :4], anchors[rows, 4 + class_ids]
        else:
            class_ids, scores = anchors[:, 4:].argmax(axis=1), anchors[:, 4:].max(axis=1)

        height, width = size
        place = fit(size, self.input_size)
        across, down = width / place.width, height / place.height
        boxes, kept_scores, kept_ids = [], [], []
        survivors = islice(suppress(anchors, scores, class_ids, self.iou), self.limit)
        for class_id, score, (x1, y1, x2, y2) in survivors:
            x1, x2 = max((x1 - place.left) * across, 0), min((x2 - place.left) * across, width)
            y1, y2 = max((y1 - place.top) * down, 0), min((y2 - place.top) * down, height)
            if x1 < x2 and y1 < y2:  # A box that lies wholly in the padding has no area left.
                boxes.append((x1, y1, x2, y2))
                kept_scores.append(score)
                kept_ids.append(class_id)
        return Detections(
            boxes=np.array(boxes, np.float32).reshape(-1, 4),
            scores=np.array(kept_scores, np.float32),
            class_ids=np.array(kept_ids, np.int64),
            names=[self.class_names[class_id] for class_id in kept_ids],
            width=width,
            height=height,
            source=source,
        )


def class_scores(model: Model, output: np.ndarray) -> np.ndarray:
    """[classes, anchors], from a detector's output for one sample."""
    assert model.head
    return (output[:, 5:] * output[:, 4:5]).T if model.head.objectness else output[4:]


def detections_in(
    model: Model,
    output: np.ndarray,
    conf: float = DEFAULT_CONF,
    iou: float = DEFAULT_IOU,
    limit: int | None = None,
    *,
    every_class: bool = False,
    picture: np.ndarray | None = None,
) -> Detections:
    """From a detector's output for one sample. With no picture, in pixels of the input."""
    assert model.head
    size = layout_of(model).size
    source = np.broadcast_to(np.uint8(PAD_PIXEL), (*size, 3)) if picture is None else picture
    values = np.asarray(output, np.float32).reshape(model.outputs[0].shape)
    anchors = keep_confident(values, conf, model.head.objectness)
    finder = BoxFinder(model.names, size, conf, iou, limit, every_class)
    return finder.find(anchors, source.shape[:2], source)
