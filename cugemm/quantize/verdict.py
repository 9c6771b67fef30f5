"""Whether a quantized model can be trusted: the saved file against float, on samples held out."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cugemm.errors import InputError
from cugemm.graph.model import Model
from cugemm.quantize.options import FLOAT_KERNEL, INT8_KERNEL
from cugemm.session import Session
from cugemm.tasks.agreement import (
    BROKEN_BELOW,
    MOST_CHANCE_MISSES,
    Agreement,
    Answer,
    agreement,
    answer,
)
from cugemm.tasks.samples import Sample, Samples, UnreadablePictureError, evenly_spread

_BUDGET_MACS = 72e9  # 16 float passes of YOLOv8n
_BUDGET_OUTPUT_VALUES = 2**24
_FEWEST_SAMPLES = 8
_MOST_SAMPLES = 200
_FEW_CASES = 10
_DOUBTFUL_BELOW = 0.9
_FEW_CLASSES = 10  # Up to this many are listed even if nothing changed for them.
_MOST_CLASSES_LISTED = 30
# Of this many classes, a calibration set is not expected to hold every one.
_MANY_CLASSES = 200


@dataclass(frozen=True, eq=False)
class Verdict:
    agreement: Agreement
    task: str
    names: tuple[str, ...]
    noun: str  # what the samples are, in the plural
    held_out: int  # samples that it was checked on, and not calibrated on
    reused: int  # calibration samples that made up for too few of those
    unseen: tuple[int, ...]  # the classes that never appeared in calibration
    float_bytes: int
    int8_bytes: int
    float_ms: float  # the quickest run, which others disturbed least
    int8_ms: float
    kernel: str

    @property
    def is_broken(self) -> bool:
        return self.agreement.is_broken

    def lines(self) -> list[str]:
        """The report. Class names are as the file has them, so escape them where they are shown."""
        rows = [
            ("Size", f"{_size(self.int8_bytes)}, from {_size(self.float_bytes)} in float"),
            (
                "Speed",
                f"{self.int8_ms:.3g} ms on {self.kernel}, from {self.float_ms:.3g} ms in float",
            ),
            ("Checked on", self._checked_on()),
            *agreement_rows(self.agreement, self.task, self.names),
        ]
        if self.unseen and len(self.names) <= _MANY_CLASSES:
            missing = ", ".join(self.names[class_id] for class_id in self.unseen)
            rows.append(("Never seen", f"{missing}: no confident result in calibration"))
        return [
            *(f"{label:13}{text}" for label, text in rows),
            f"Verdict      {self._conclusion()}",
        ]

    def _checked_on(self) -> str:
        held_out = f"{_counted(self.held_out, self.noun)} that it was not calibrated on"
        if not self.reused:
            return held_out
        if not self.held_out:
            return f"{self.reused} of the calibration {self.noun}, as there were no others"
        return f"{held_out}, and {self.reused} that it was"

    def _conclusion(self) -> str:
        found = self.agreement
        if self.is_broken:
            return (
                f"BROKEN. Agreement is under {BROKEN_BELOW:.0%}. Check the preprocessing, "
                "calibrate on typical data, and find the layers at fault with `cugemm compare`."
            )
        if self.task == "detect" and not found.cases:
            return (
                "unproven. Neither model detects anything here, though their scores "
                "agree. Add pictures that show each class."
            )
        if found.share < BROKEN_BELOW or not self.held_out or found.cases < _FEW_CASES:
            return f"no fault found, on little evidence. Give more {self.noun}."
        failing = np.flatnonzero(
            (found.lost > MOST_CHANCE_MISSES) & (2 * found.lost > found.expected)
        )
        if len(failing) or found.share < _DOUBTFUL_BELOW:
            cause = f"Agreement is under {_DOUBTFUL_BELOW:.0%}"
            cause = f"Most of {self.names[failing[0]]} is lost" if len(failing) else cause
            return f"doubtful. {cause}. Measure it with `cugemm eval`, or see `cugemm compare`."
        if self.unseen and len(self.names) <= _MANY_CLASSES:
            return "good on these, but untested on the classes that were never seen."
        return "good."


def agreement_rows(found: Agreement, task: str, names: Sequence[str]) -> list[tuple[str, str]]:
    """A label and a text for each finding."""
    rows = [("Agreement", f"{found.share:.1%} ({found.measure})")]
    if found.score_shift is not None:
        largest = found.score_shifts[np.abs(found.score_shifts).argmax()]
        rows.append(("Score shift", f"{found.score_shift:+.3f} on average, {largest:+.3f} at most"))
    if not found.expected.size or not found.cases:  # no classes, or nothing found
        return rows
    what = "Detections" if task == "detect" else "Choices"
    rows.append((what, _lost_and_new(found, slice(None))))
    changes = found.lost + found.new
    shown = np.flatnonzero(changes if len(names) > _FEW_CLASSES else changes + found.expected)
    shown = shown[(-changes[shown]).argsort(kind="stable")]
    rows += [
        ("", f"{names[at]}: {_lost_and_new(found, at)}") for at in shown[:_MOST_CLASSES_LISTED]
    ]
    if len(shown) > _MOST_CLASSES_LISTED:
        rows.append(("", f"and {len(shown) - _MOST_CLASSES_LISTED} more classes"))
    return rows


def _lost_and_new(found: Agreement, classes: int | slice) -> str:
    expected, lost, new = (
        np.sum(each[classes]) for each in (found.expected, found.lost, found.new)
    )
    return f"{expected} in float, {lost} lost, {new} new"


def _counted(count: int, plural: str) -> str:
    return f"{count} {plural.removesuffix('s') if count == 1 else plural}"


def _size(size_bytes: int) -> str:
    return f"{size_bytes / 1e6:.2f} MB" if size_bytes >= 1e6 else f"{size_bytes / 1e3:.1f} kB"


def affordable_samples(model: Model) -> int:
    """How many samples can go through the float model in a few seconds, and be kept."""
    kept = 1 if model.has_classes else sum(port.size for port in model.outputs)
    count = min(
        int(_BUDGET_MACS // max(model.macs, 1)), _BUDGET_OUTPUT_VALUES // kept, _MOST_SAMPLES
    )
    return max(count, _FEWEST_SAMPLES)


def _timed_answer(session: Session, sample: Sample) -> tuple[Answer, float]:
    inputs = [sample[port.name][None] for port in session.model.inputs]
    began = time.perf_counter()
    outputs = session.run(inputs)
    time_ms = (time.perf_counter() - began) * 1000
    return answer(session.model, outputs), time_ms


def judge(
    float_model: Model,
    int8_model: Model,
    samples: Samples,
    held_out: Sequence[int],
    calibration: Sequence[int],
    *,
    size_bytes: int,
    unseen: Sequence[int] | None = None,
) -> Verdict:
    """Run both on as many of `held_out` as is quick, and on some of `calibration` if they are few.

    `int8_model` should be read back from the saved bytes. `unseen` are the classes that the float
    model never gave in calibration.
    """
    answers: tuple[list[Answer], list[Answer]] = ([], [])
    times_ms: tuple[list[float], list[float]] = ([], [])
    with (
        Session(float_model, FLOAT_KERNEL) as float_session,
        Session(int8_model, INT8_KERNEL) as int8_session,
    ):

        def check(indices: Sequence[int], limit: int) -> int:
            before = len(answers[0])
            for at in evenly_spread(len(indices), limit):
                try:
                    sample = samples.read(indices[at])
                except UnreadablePictureError:
                    continue
                for side, session in enumerate((float_session, int8_session)):
                    found, time_ms = _timed_answer(session, sample)
                    answers[side].append(found)
                    times_ms[side].append(time_ms)
            return len(answers[0]) - before

        checked = check(held_out, affordable_samples(float_model))
        reused = check(calibration, max(0, _FEWEST_SAMPLES - checked))
        if not checked + reused:
            raise InputError(f"None of the {samples.noun} can be read. Give other ones.")
    return Verdict(
        agreement=agreement(float_model, *answers),
        task=float_model.task,
        names=float_model.names,
        noun=samples.noun,
        held_out=checked,
        reused=reused,
        unseen=tuple(unseen or ()),
        float_bytes=sum(file.stat().st_size for file in float_model.files),
        int8_bytes=size_bytes,
        float_ms=min(times_ms[0]),
        int8_ms=min(times_ms[1]),
        kernel=int8_session.kernel,
    )
