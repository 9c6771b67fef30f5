"""A quantized model against its float form, layer by layer and in its results."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from cugemm.compare.layer_errors import LayerError, LayerErrors
from cugemm.errors import InputError, ModelError
from cugemm.graph.model import Model
from cugemm.session import Session
from cugemm.tasks.agreement import Agreement, Answer, agreement, answer
from cugemm.tasks.classify import ClassFinder
from cugemm.tasks.detect import detections_in
from cugemm.tasks.inputs import input_picture
from cugemm.tasks.pictures import load_picture
from cugemm.tasks.predictors import Result
from cugemm.tasks.samples import Sample, Samples, UnreadablePictureError
from cugemm.tasks.saving import shrunk

WORST_LAYERS = 6
_UNRELATED_WEIGHTS_ERROR = 0.3
_MOST_EXAMPLES = 8
_EXAMPLE_SIDE = 640
_WAY_OUT = "Give the float model that it was quantized from."


class Example(NamedTuple):
    """What the two models make of one sample."""

    label: str
    results: tuple[Result, Result]  # float, then INT8; they draw on a picture of screen size
    likeness: tuple[float, float]  # lower is further apart


@dataclass(frozen=True, eq=False)
class Comparison:
    layers: list[LayerError]  # in the order in which they run
    agreement: Agreement
    examples: list[Example]  # those that differ most
    samples: int
    skipped: list[str]  # why, for each picture that could not be read

    @property
    def seems_unrelated(self) -> bool:
        """Rounding never changes most layers' weights this much."""
        errors = [layer.weights for layer in self.layers if layer.kind in ("Conv", "Depthwise")]
        return bool(errors) and float(np.median(errors)) > _UNRELATED_WEIGHTS_ERROR

    @property
    def worst(self) -> list[LayerError]:
        ranked = sorted(self.layers, key=lambda layer: -layer.own)
        return [layer for layer in ranked[:WORST_LAYERS] if layer.own]


def matching_float_model(float_model: Model, int8_model: Model) -> Model:
    """The float model at the quantized one's size, or an error if they are not a pair."""
    names = [[port.name for port in model.inputs] for model in (float_model, int8_model)]
    if names[0] != names[1]:
        raise ModelError(f"The models' inputs differ: {names[0]} and {names[1]}. {_WAY_OUT}")
    try:
        sized = float_model.at([port.shape for port in int8_model.inputs])
    except InputError as error:
        raise ModelError(f"The float model cannot take the same input. {_WAY_OUT}") from error
    shapes = [[list(port.shape) for port in model.outputs] for model in (sized, int8_model)]
    if shapes[0] != shapes[1]:
        raise ModelError(f"The models' outputs differ: {shapes[0]} and {shapes[1]}. {_WAY_OUT}")
    return sized


def compare_models(
    float_model: Model, session: Session, samples: Samples, indices: Iterable[int]
) -> Comparison:
    """`session` runs the quantized model, whose preprocessing and names serve for both."""
    model = session.model
    errors = LayerErrors(matching_float_model(float_model, model), model)
    if not errors.rows:
        raise ModelError(f"The models share no layer. {_WAY_OUT}")
    answers: tuple[list[Answer], list[Answer]] = ([], [])
    examples: list[Example] = []
    skipped = []
    for index in indices:
        try:
            sample = samples.read(index)
        except UnreadablePictureError as error:
            skipped.append(str(error))
            continue
        inputs = [sample[port.name][None] for port in model.inputs]
        outputs = (errors.add(sample, session.trace(inputs)), session.run(inputs))
        for side, each in zip(answers, outputs, strict=True):
            side.append(answer(model, each))
        if model.has_classes:
            alone = agreement(model, answers[0][-1:], answers[1][-1:])
            label = samples.pictures[index].name if samples.pictures else f"sample {index}"
            picture = _picture(model, sample, samples.pictures[index] if samples.pictures else None)
            first, second = (_result(model, each[0], picture) for each in outputs)
            shift = float(np.abs(alone.score_shifts).max(initial=0))
            examples.append(
                Example(label, (first, second), (alone.share if alone.cases else 1, -shift))
            )
            examples = sorted(examples, key=lambda each: each.likeness)[:_MOST_EXAMPLES]
    if not answers[0]:
        raise InputError(f"No picture can be read. {skipped[0]}")
    return Comparison(errors.rows, agreement(model, *answers), examples, len(answers[0]), skipped)


def _picture(model: Model, sample: Sample, path: Path | None) -> np.ndarray | None:
    if path is None:
        return input_picture(model, *sample.values()) if model.takes_pictures else None
    return np.asarray(shrunk(Image.fromarray(load_picture(path)), _EXAMPLE_SIDE))


def _result(model: Model, output: np.ndarray, picture: np.ndarray | None) -> Result:
    if model.task == "detect":
        return detections_in(model, output, picture=picture)
    size = None if picture is None else picture.shape[:2]
    return ClassFinder.of(model).find(output, size, picture)
