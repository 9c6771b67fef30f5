"""For each task, the way from what users have to its results, through a compiled program."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cugemm.graph.model import Model
from cugemm.plan import Pair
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


class PicturePredictor(ABC):
    """One task's way from pictures to results."""

    def __init__(self, model: Model) -> None:
        self._model, self._layout = model, layout_of(model)

    @abstractmethod
    def postprocess(
        self, outputs: Sequence[np.ndarray], size: Pair, source: PictureSource, wanted: Thresholds
    ) -> Result:
        """From the outputs for one picture, whose own height and width are `size`."""

    def predict(
        self,
        program: Program,
        pictures: Sequence[Any],
        sources: Sequence[PictureSource],
        wanted: Thresholds,
    ) -> Sequence[Result]:
        """By way of a float input. Subclasses are quicker where they can hand over bytes."""
        pictures = [load_picture(picture) for picture in pictures]
        outputs = program.run([np.stack([picture_input(self._model, each) for each in pictures])])
        return [
            self.postprocess(own, picture.shape[:2], source, wanted)
            for picture, source, *own in zip(pictures, sources, *outputs, strict=True)
        ]


class Detector(PicturePredictor):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        assert model.head and model.metadata.preprocessing
        self._objectness = model.head.objectness
        self._channels = model.metadata.preprocessing.channels

    def postprocess(
        self, outputs: Sequence[np.ndarray], size: Pair, source: PictureSource, wanted: Thresholds
    ) -> Detections:
        output = np.asarray(outputs[0], np.float32).reshape(self._model.outputs[0].shape)
        anchors = keep_confident(output, wanted.conf, self._objectness)
        return BoxFinder(self._model.names, self._layout.size, *wanted).find(anchors, size, source)

    def predict(
        self,
        program: Program,
        pictures: Sequence[Any],
        sources: Sequence[PictureSource],
        wanted: Thresholds,
    ) -> Sequence[Result]:
        if self._channels == "gray":
            return super().predict(program, pictures, sources, wanted)
        if self._channels == "BGR":
            pictures = [load_picture(load_picture(picture)[..., ::-1]) for picture in pictures]
        model, (size, _, channels_last) = self._model, self._layout
        finder, conf = BoxFinder(model.names, size, *wanted), float(wanted.conf)
        request = Detect(
            size, model.pixel_values, conf, self._objectness, channels_last=channels_last
        )
        kept = program.detect(pictures, request)
        return [
            finder.find(anchors, picture.shape[:2], source)
            for anchors, picture, source in zip(kept, pictures, sources, strict=True)
        ]


class PictureClassifier(PicturePredictor):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._finder = ClassFinder.of(model)

    def _finder_for(self, wanted: Thresholds) -> ClassFinder:
        return self._finder._replace(limit=wanted.limit) if wanted.limit else self._finder

    def postprocess(
        self, outputs: Sequence[np.ndarray], size: Pair, source: PictureSource, wanted: Thresholds
    ) -> Classification:
        return self._finder_for(wanted).find(outputs[0], size, source)

    def predict(
        self,
        program: Program,
        pictures: Sequence[Any],
        sources: Sequence[PictureSource],
        wanted: Thresholds,
    ) -> Sequence[Result]:
        model, (size, channels, channels_last) = self._model, self._layout
        if channels == 1:
            return super().predict(program, pictures, sources, wanted)
        pictures = [load_picture(picture) for picture in pictures]
        request = Pictures(size, model.pixel_values, channels_last=channels_last)
        canvases = [picture_canvas(model, picture) for picture in pictures]
        (output,) = program.run_pictures(canvases, request)
        sizes = [picture.shape[:2] for picture in pictures]
        return self._finder_for(wanted).find_each(output, sizes, sources)


_PREDICTORS: dict[str, Callable[[Model], PicturePredictor]] = {
    "detect": Detector,
    "classify": PictureClassifier,
}


def predictor_for(model: Model) -> PicturePredictor | None:
    """None for a model that has no results for pictures."""
    return _PREDICTORS[model.task](model) if model.predicts_on_pictures else None


def sample_batches(model: Model, samples: Samples) -> Iterator[list[np.ndarray]]:
    """The model's inputs for all the samples."""
    most = max(1, _BATCH_VALUES // sum(port.size for port in model.inputs))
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
