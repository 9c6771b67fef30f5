"""Measuring models against each other: accuracy, agreement and latency. None of it needs torch."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cugemm.compress.data import TrainingData
from cugemm.errors import InputError
from cugemm.graph.model import Model
from cugemm.quantize.config import Precision, Rule
from cugemm.quantize.options import Options
from cugemm.quantize.quantizer import quantize_model
from cugemm.session import Session
from cugemm.tasks.agreement import Agreement, Answer, agreement, answer
from cugemm.tasks.evaluation import DetectorScores, Scores, score_outputs
from cugemm.tasks.labelled import open_labelled
from cugemm.tasks.samples import Samples, evenly_spread
from cugemm.timing import median_seconds

ALL_INT8 = (Rule(re.compile(".*"), Precision.INT8, "every layer"),)

_MOST_SCORED_PICTURES = 500
_TIMING_SECONDS = 1.0


class Row(NamedTuple):
    label: str
    values: list[float | None]  # for each model; None where the data has no objects


class Accuracy(NamedTuple):
    where: str
    rows: list[Row]  # the whole data's first, then each class's


def training_samples(data: TrainingData) -> Samples:
    """The training part, unaugmented, as the quantizer reads samples."""
    name, indices = data.model.inputs[0].name, np.unique(data.training)
    return Samples(
        data.samples.noun, len(indices), lambda at: {name: data.tensors([indices[at]])[0]}
    )


def cpu_session(model: Model, threads: int | None = None) -> Session:
    return Session(model, "cpu-int8" if model.is_quantized else "simd-fp32", threads)


def scores_of(model: Model, data: TrainingData) -> Scores:
    """On the labelled held-out part."""
    with cpu_session(model) as session:
        return data.score(session.run)


def answers_of(model: Model, data: TrainingData) -> list[Answer]:
    """To the held-out part."""
    with cpu_session(model) as session:
        batches = (session.run(data.tensors(indices)) for indices in data.held_out_batches())
        return [answer(model, each) for batch in batches for each in zip(*batch, strict=True)]


def agreement_on(model: Model, data: TrainingData, expected: Sequence[Answer]) -> Agreement:
    return agreement(model, expected, answers_of(model, data))


def _by_class(
    measure: str, names: Sequence[str], values: np.ndarray, cases: np.ndarray
) -> list[tuple[str, float]]:
    return [(f"  {names[at]}, {measure}", values[at]) for at in np.flatnonzero(cases).tolist()]


def _named_scores(scores: Scores, names: Sequence[str]) -> list[tuple[str, float | None]]:
    if isinstance(scores, DetectorScores):
        whole = [("mAP@0.5", scores.overall.ap50), ("mAP@0.5:0.95", scores.overall.ap)]
        pairs = zip(names, scores.classes, strict=True)
        return whole + [(f"  {name}, AP@0.5", each.ap50) for name, each in pairs if each.objects]
    found = scores.confusion
    recalls = _by_class("recall", names, found.recall, found.support)
    return [("top-1", found.top1), ("macro F1", found.macro_f1), *recalls]


def _named_agreement(found: Agreement, names: Sequence[str]) -> list[tuple[str, float | None]]:
    kept = 1 - found.lost / found.expected.clip(1)
    return [("Agreement", found.share), *_by_class("kept", names, kept, found.expected)]


def _validation_scores(models: Sequence[Model], source: Path) -> tuple[str, list[Scores]] | None:
    """None if the data has no labelled split beside the training one."""
    try:
        with open_labelled(source, models[0]) as labelled:
            if not labelled.splits:
                return None
            samples, found = labelled.samples, []
            most = _MOST_SCORED_PICTURES if samples.pictures else samples.count
            indices = evenly_spread(samples.count, most)
            for model in models:
                with cpu_session(model) as session:
                    batches = ({k: x[None] for k, x in samples.read(at).items()} for at in indices)
                    found.append(score_outputs(model, labelled, map(session.run, batches), indices))
    except InputError:
        return None
    return f"{len(indices)} {samples.noun} of the {labelled.splits[0]} split", found


def accuracy(models: Sequence[Model], source: Path, data: TrainingData) -> Accuracy:
    """On the validation split of `source`, or else the part of `data` that is held out.

    With no labels it is agreement with the first model.
    """
    where = f"the {len(data.held_out)} held-out {data.samples.noun}"
    if data.labelled:
        validated = _validation_scores(models, source)
        where, scores = validated or (where, [scores_of(model, data) for model in models])
        columns = [_named_scores(each, data.labelled.names) for each in scores]
    else:
        answers = [answers_of(model, data) for model in models]
        agreements = (agreement(models[0], answers[0], each) for each in answers)
        columns = [_named_agreement(each, models[0].names) for each in agreements]
    rows = zip(*columns, strict=True)
    return Accuracy(where, [Row(row[0][0], [value for _, value in row]) for row in rows])


def latencies(models: Sequence[Model], data: TrainingData | None) -> dict[str, list[float]]:
    """Seconds for one sample on one thread, by kernel: of float models, and of them in INT8."""
    random = np.random.default_rng(0)
    sample = {port.name: random.random(port.shape, np.float32) for port in models[0].inputs}
    if data is not None:
        sample = training_samples(data).read(0)
    samples, batch = Samples("samples", 1, lambda _: sample), [x[None] for x in sample.values()]
    options = Options(method="minmax", rules=ALL_INT8)
    found = {}
    for forms in (models, [quantize_model(model, samples, options).model for model in models]):
        sessions = [cpu_session(model, threads=1) for model in forms]
        calls = [partial(session.run, batch) for session in sessions]
        found[sessions[0].kernel] = median_seconds(calls, _TIMING_SECONDS)
    return found
