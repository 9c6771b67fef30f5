"""How far a model's answers are those of the float model that it came from. No labels needed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cugemm.graph.model import Model
from cugemm.graph.task import gives_probabilities
from cugemm.tasks.boxes import overlaps
from cugemm.tasks.classify import softmax
from cugemm.tasks.detect import DEFAULT_CONF, DEFAULT_IOU, Detections, class_scores, detections_in

BROKEN_BELOW = 0.8
# A detection is still there if a box of its class overlaps it by half and has this share of its
# score. So a score that wavers around the threshold is no loss, and one that is capped is.
_KEPT_SCORE_SHARE = 0.6
_SAME_PLACE_IOU = 0.5
_MOST_BOXES = 300
MOST_CHANCE_MISSES = 2
# Classes closer than this share of the winner's lead over the mean logit are a tie.
_TIE_SHARE = 0.05
_TIE_LOGITS = 0.1  # So are these, as long as the two models' logits are alike.
_LEAST_PROBABILITY = 1e-12
# For raw outputs that are probabilities.
_LEAST_SCORE_DEVIATION, _FIRING_SCORE, _CHANGED_SCORE = 0.1, 0.5, 0.4


class Answer(NamedTuple):
    """What matters of one sample's outputs."""

    values: tuple[np.ndarray, ...]  # logits: each class's or each anchor's best; or raw outputs
    found: Detections | None = None  # a detector's, in pixels of the input
    probabilities: np.ndarray | None = None  # a classifier's


@dataclass(frozen=True, eq=False)
class Agreement:
    """`share` is from 0 to 1, and `measure` says what it is a share of."""

    share: float
    measure: str
    likeness: float  # from 0 to 1: how alike the logits or raw outputs are
    cases: int  # the detections, samples or outputs behind it; 0 if only score maps were compared
    expected: np.ndarray  # int64 [classes]: the float model's detections or choices
    lost: np.ndarray  # of those, how many the other model does not have
    new: np.ndarray  # the other model's that the float model does not have
    score_shifts: np.ndarray  # other score - float score, for each of `expected` that has a box

    @property
    def is_broken(self) -> bool:
        """Among a few cases one or two misses can be chance, so the logits must then differ too."""
        misses = max(self.lost.sum(), self.new.sum())
        is_sure = misses > MOST_CHANCE_MISSES or self.likeness < BROKEN_BELOW
        return bool(self.share < BROKEN_BELOW and is_sure)

    @property
    def score_shift(self) -> float | None:
        return float(self.score_shifts.mean()) if len(self.score_shifts) else None


def _logarithm(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities, np.float32(_LEAST_PROBABILITY)))


def answer(model: Model, outputs: Sequence[np.ndarray]) -> Answer:
    """From the outputs for one sample, with or without a batch axis."""
    arrays = [np.asarray(output, np.float32) for output in outputs]
    if not model.has_classes:
        return Answer(tuple(array.ravel() for array in arrays))
    if model.task == "detect":
        output = arrays[0].reshape(arrays[0].shape[-2:])
        floor = DEFAULT_CONF * _KEPT_SCORE_SHARE
        found = detections_in(model, output, floor, DEFAULT_IOU, _MOST_BOXES, every_class=True)
        return Answer((_logarithm(class_scores(model, output).max(axis=0)),), found)
    values = arrays[0].ravel()
    if gives_probabilities(model):
        return Answer((_logarithm(values),), probabilities=values)
    return Answer((values,), probabilities=softmax(values))


def agreement(model: Model, expected: Sequence[Answer], actual: Sequence[Answer]) -> Agreement:
    """Compare the float model's answers with another's, to the same samples."""
    if not model.has_classes:
        return _of_tensors(model, expected, actual)
    measure = _of_detections if model.task == "detect" else _of_choices
    return measure(len(model.names), expected, actual)


def _likeness(
    expected: Sequence[Answer], actual: Sequence[Answer], scores: Collection[int] = ()
) -> float:
    """1 - the error's RMS over the values' deviation, for the worst output.

    `scores` are the outputs that are probabilities.
    """
    worst = 0.0
    for index in range(len(expected[0].values)):
        wanted = [each.values[index] for each in expected]
        mean = np.mean([values.mean(dtype=np.float64) for values in wanted])
        spread = sum(float(np.square(values - mean).sum()) for values in wanted)
        # A lone or constant value has no deviation, so its size stands in.
        count = sum(values.size for values in wanted)
        spread = spread or float(mean**2) * count
        if index in scores:
            # A mask is all but zero on most pictures, so its faint detail must not decide.
            spread = max(spread, _LEAST_SCORE_DEVIATION**2 * count)
            worst = max(worst, _changed_share(wanted, [each.values[index] for each in actual]))
        error = sum(
            float(np.square(values - each.values[index], dtype=np.float64).sum())
            for values, each in zip(wanted, actual, strict=True)
        )
        if error:  # NaN counts as the worst.
            worst = max(worst, (error / spread) ** 0.5 if error < spread else 1.0)
    return 1 - worst


def _changed_share(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> float:
    """Of the probabilities that are high in either model, the share that is far from the other."""
    firing = changed = 0
    for ours, theirs in zip(expected, actual, strict=True):
        fires = np.maximum(ours, theirs) > _FIRING_SCORE
        firing += int(fires.sum())
        changed += int((np.abs(ours - theirs)[fires] > _CHANGED_SCORE).sum())
    return changed / max(firing, 1)


def _of_tensors(model: Model, expected: Sequence[Answer], actual: Sequence[Answer]) -> Agreement:
    none = np.zeros(0, np.int64)
    outputs = range(len(model.network.outputs))
    scores = [index for index in outputs if gives_probabilities(model, index)]
    share, measure = _likeness(expected, actual, scores), "1 - relative error, on the worst output"
    return Agreement(share, measure, share, len(expected), none, none, none, np.zeros(0))


def _of_choices(classes: int, expected: Sequence[Answer], actual: Sequence[Answer]) -> Agreement:
    logits = np.array([each.values[0] for each in expected])
    others = np.array([each.values[0] for each in actual])
    rows, best, chosen = np.arange(len(logits)), logits.argmax(axis=1), others.argmax(axis=1)
    lead = logits[rows, best] - logits.mean(axis=1)
    likeness = _likeness(expected, actual)
    # With two classes, the lead is never small beside the gap.
    tie = np.maximum(_TIE_SHARE * lead, _TIE_LOGITS if likeness >= BROKEN_BELOW else 0)
    differs = logits[rows, best] - logits[rows, chosen] > tie
    differs |= ~np.isfinite(others).all(axis=1)
    scores, other_scores = (
        np.array([each.probabilities for each in side])[rows, best] for side in (expected, actual)
    )
    expected_counts, lost, new = (
        np.bincount(ids, minlength=classes) for ids in (best, best[differs], chosen[differs])
    )
    share, measure = 1 - float(differs.mean()), "same top class, near ties aside"
    shifts = other_scores - scores
    return Agreement(share, measure, likeness, len(rows), expected_counts, lost, new, shifts)


def _counterparts(found: Detections, other: Detections) -> tuple[np.ndarray, np.ndarray]:
    """The other's best score for each detection's class and place, and its closest box's; or 0."""
    fits = overlaps(found.boxes, other.boxes) * (found.class_ids[:, None] == other.class_ids)
    scores = (fits >= _SAME_PLACE_IOU) * other.scores
    if not scores.size:
        return np.zeros(len(found)), np.zeros(len(found))
    return scores.max(axis=1), scores[np.arange(len(found)), fits.argmax(axis=1)]


def _of_detections(classes: int, expected: Sequence[Answer], actual: Sequence[Answer]) -> Agreement:
    counts, missing = np.zeros((2, 2, classes), np.int64)  # the float model's, then the other's
    shifts = []
    for pair in zip(expected, actual, strict=True):
        for side in (0, 1):
            found, other = pair[side].found, pair[1 - side].found
            assert found is not None and other is not None
            is_shown, (best, closest) = found.scores > DEFAULT_CONF, _counterparts(found, other)
            np.add.at(counts[side], found.class_ids[is_shown], 1)
            is_missing = is_shown & (best < _KEPT_SCORE_SHARE * found.scores)
            np.add.at(missing[side], found.class_ids[is_missing], 1)
            if side == 0:
                shifts.append((closest - found.scores)[is_shown & (closest > 0)])
    # Most anchors are background, whose scores vary little, so a sound model errs by up to 20%.
    share = likeness = 1 - (1 - _likeness(expected, actual)) ** 2
    measure = "variance of the log scores that is kept"
    if counts.any():
        share, measure = 1 - float(missing.sum() / counts.sum()), "detections that both models have"
    cases, (lost, new) = int(counts.sum(axis=1).max()), missing
    return Agreement(share, measure, likeness, cases, counts[0], lost, new, np.concatenate(shifts))
