"""For each task, the way from what users have to its results, through a compiled program."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cugemm.graph.model import Model
from cugemm.runtime.program import Detect, Pictures, Program, keep_confident
from cugemm.tasks.classify import ClassFinder, Classification
from cugemm.tasks.detect import BoxFinder, Detections
from cugemm.tasks.inputs import layout_of, picture_canvas, picture_input
from cugemm.tasks.pictures import PictureSource, load_picture
from cugemm.tasks.samples import Samples

_BATCH_VALUES = 2**18  # Small inputs run in batches, so that calls do not cost more than they do.

Result = Detections | Classification
"""From a detector, and from a classifier of pictures or sensor windows."""


class Thresholds(NamedTuple):
    """A BoxFinder's. For a classifier, only the limit applies."""

    conf: float
    iou: float
    limit: int | None = None
    every_class: bool = False


class Detector:
    def __init__(self, model: Model) -> None:
        assert model.head and model.metadata.preprocessing
        self._model, self._layout = model, layout_of(model)
        self._objectness = model.head.objectness
        self._channels = model.metadata.preprocessing.channels

    def predict(
        self,
        program: Program,
        pictures: Sequence[Any],
        sources: Sequence[PictureSource],
        wanted: Thresholds,
    ) -> list[Detections]:
        finder = BoxFinder(self._model.names, self._layout.size, *wanted)
        kept = self._anchors(program, pictures, float(finder.conf))
        return [
            finder.find(anchors, picture.shape[:2], source)
            for anchors, picture, source in zip(kept, pictures, sources, strict=True)
        ]

    def _anchors(self, program: Program, pictures: Sequence[Any], conf: float) -> list[np.ndarray]:
        model, (size, _, channels_last) = self._model, self._layout
        if self._channels != "RGB":
            pictures = [load_picture(picture) for picture in pictures]
        if self._channels == "gray":
            outputs = (program.run([picture_input(model, each)[None]])[0] for each in pictures)
            return [keep_confident(output[0], conf, self._objectness) for output in outputs]
        if self._channels == "BGR":
            pictures = [load_picture(picture[..., ::-1]) for picture in pictures]
        table = model.pixel_values
        request = Detect(size, table, conf, self._objectness, channels_last=channels_last)
        return program.detect(pictures, request)


class PictureClassifier:
    def __init__(self, model: Model) -> None:
        self._model, self._layout = model, layout_of(model)
        self._finder = ClassFinder.of(model)

    def predict(
        self,
        program: Program,
        pictures: Sequence[Any],
        sources: Sequence[PictureSource],
        wanted: Thresholds,
    ) -> list[Classification]:
        model, (size, channels, channels_last) = self._model, self._layout
        pictures = [load_picture(picture) for picture in pictures]
        if channels == 1:
            (output,) = program.run([np.stack([picture_input(model, each) for each in pictures])])
        else:
            request = Pictures(size, model.pixel_values, channels_last=channels_last)
            canvases = [picture_canvas(model, picture) for picture in pictures]
            (output,) = program.run_pictures(canvases, request)
        finder = self._finder._replace(limit=wanted.limit) if wanted.limit else self._finder
        return finder.find_each(output, [picture.shape[:2] for picture in pictures], sources)


def predictor_for(model: Model) -> Detector | PictureClassifier | None:
    """None for a model that has no results for pictures."""
    if model.task == "detect":
        return Detector(model)
    return PictureClassifier(model) if model.task == "classify" else None


def sample_batches(model: Model, samples: Samples) -> Iterator[list[np.ndarray]]:
    """The model's inputs for all the samples."""
    most = max(1, _BATCH_VALUES // sum(math.prod(port.shape) for port in model.inputs))
    return ([batch[port.name] for port in model.inputs] for batch in samples.batches(most))


def classify_samples(
    model: Model,
    run: Callable[[list[np.ndarray]], list[np.ndarray]],
    samples: Samples,
    limit: int | None = None,
) -> Iterator[Classification]:
    finder = ClassFinder.of(model, limit)
    for batch in sample_batches(model, samples):
        yield from finder.find_each(run(batch)[0].reshape(len(batch[0]), -1))
