"""What is timed: one model, in float and INT8, and the samples that every runtime gets."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from cugemm.bench.graphs import dequantized
from cugemm.bench.runtimes import Tensors
from cugemm.compare.accuracy import matching_float_model
from cugemm.errors import InputError, ModelError
from cugemm.graph.model import Model, load_model
from cugemm.session import Session
from cugemm.tasks.agreement import Answer, answer
from cugemm.tasks.inputs import picture_input
from cugemm.tasks.labelled import Labelled, open_labelled
from cugemm.tasks.overrides import override
from cugemm.tasks.samples import (
    Sample,
    Samples,
    UnreadablePictureError,
    evenly_spread,
    open_samples,
    sized_for,
)
from cugemm.tasks.synthetic import render_fire

_TIMED_SAMPLES = 4  # Kernels that skip zeros are faster on some inputs than on others.
_SYNTHETIC_SAMPLES = 4


@dataclass(frozen=True, eq=False)
class Subject:
    model: Model  # in float, at the size to time. It has no files if it was dequantized.
    int8: Model | None  # the user's quantized file at that size, if there is one
    samples: Samples  # to calibrate and to time on. They have no files if they are synthetic.
    labelled: Labelled | None

    @property
    def files(self) -> list[Path]:
        parts = (self.model, self.int8, self.samples, self.labelled and self.labelled.samples)
        return [file for part in parts if part for file in part.files]

    @property
    def is_scored_on_its_calibration(self) -> bool:
        if self.labelled is None:
            return False
        own, scored = (x.pictures or x.files for x in (self.samples, self.labelled.samples))
        return not set(map(Path.resolve, own)).isdisjoint(map(Path.resolve, scored))

    def readable(self, indices: Sequence[int]) -> Iterator[Sample]:
        for index in indices:
            with suppress(UnreadablePictureError):
                yield self.samples.read(index)

    @cached_property
    def timed_samples(self) -> list[Sample]:
        indices = evenly_spread(self.samples.count, _TIMED_SAMPLES)
        return list(self.readable(indices)) or [self.samples.read(0)]

    @cached_property
    def expected(self) -> list[Answer]:
        """The float model's answers to the timed samples."""
        with Session(self.model, "cpu-fp32") as session:
            batches = (self.stacked([sample], 1) for sample in self.timed_samples)
            return [answer(self.model, session.run(batch)) for batch in batches]

    def stacked(self, samples: Sequence[Sample], batch: int) -> dict[str, np.ndarray]:
        """Inputs of the file's own types. Samples repeat until they fill the batch."""
        chosen = [samples[at % len(samples)] for at in range(batch)]
        return {
            name: np.stack([each[name] for each in chosen]).astype(self.model.form(name).dtype)
            for name in (port.name for port in self.model.inputs)
        }

    def unstacked(self, parts: Sequence[Tensors], batch: int) -> list[list[np.ndarray]]:
        """Each sample's outputs, from those of a batch's parts; none if their sizes are wrong."""
        outputs = [np.concatenate(each, axis=None) for each in zip(*parts, strict=True)]
        ports = self.model.outputs
        if [x.size for x in outputs] != [batch * port.size for port in ports]:
            return []
        shaped = [x.reshape(batch, *port.shape) for x, port in zip(outputs, ports, strict=True)]
        return [[x[at] for x in shaped] for at in range(batch)]


def _synthetic(model: Model) -> Samples:
    scene = cache(render_fire)

    def read(index: int) -> Sample:
        if model.takes_pictures:
            turned = np.ascontiguousarray(np.rot90(scene(), index))
            return {model.inputs[0].name: picture_input(model, turned)}
        random = np.random.default_rng(index)
        return {port.name: random.random(port.shape, np.float32) for port in model.inputs}

    return Samples("synthetic samples", _SYNTHETIC_SAMPLES, read)


@contextmanager
def open_subject(
    path: Path,
    *,
    int8: Path | None = None,
    calibration: Path | None = None,
    data: Path | None = None,
    splits: Sequence[str] = (),
    imgsz: tuple[int, int] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Iterator[Subject]:
    """`int8` is a quantized form of the model at `path`. By default `data` also calibrates."""
    source, given = calibration or data, load_model(path)
    if int8 and given.is_quantized:
        raise InputError(f"{path} is already quantized. Give its float form, or leave out --int8.")
    model = load_model(int8) if int8 else given
    if int8 and not model.is_quantized:
        raise ModelError(f"{int8} is not quantized. Give a file that `cugemm quantize` wrote.")
    if source and imgsz is None:
        model = sized_for(source, model)
    model = model.at([port.shape for port in model.inputs_at(imgsz)])
    exact = model = override(model, **(overrides or {}))
    if int8:
        exact = replace(matching_float_model(given, model), metadata=model.metadata)
    elif model.is_quantized:
        exact = dequantized(model)
    with ExitStack() as stack:
        labelled = stack.enter_context(open_labelled(data, exact, splits)) if data else None
        if source is None:
            samples = _synthetic(exact)
        else:
            preferred = ("train",) if calibration else ("train", "val", "test")
            samples = stack.enter_context(open_samples(source, exact, preferred))
        yield Subject(exact, model if model.is_quantized else None, samples, labelled)
