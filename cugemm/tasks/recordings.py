"""Continuous sensor recordings, and cutting them into a model's windows."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cugemm.errors import InputError
from cugemm.graph import layers
from cugemm.graph.model import Model
from cugemm.tasks.inputs import without_ones

GROUP_KEYS = ("subject", "subjects", "group", "groups")


class WindowLayout(NamedTuple):
    length: int
    channels: int
    channels_last: bool


@dataclass(frozen=True, eq=False)
class Recording:
    values: np.ndarray  # [time steps, channels]
    labels: np.ndarray | None = None  # of each step; empty text where there is none
    groups: np.ndarray | None = None  # who or what each step is of


def window_layout(model: Model) -> WindowLayout | None:
    """How the model's one input holds a stretch of time, if it can."""
    sides = without_ones(model.inputs[0].shape)
    if len(model.inputs) != 1 or model.takes_pictures or len(sides) not in (1, 2):
        return None
    first, *others = model.network.layers
    convolutions = [x for x in others if isinstance(x, layers.Conv)]
    if len(sides) == 1:
        # A vector that no window slides along holds features, and each row of a table is one.
        is_signal = any(max(x.window.kernel) > 1 for x in convolutions)
        return WindowLayout(sides[0], 1, False) if is_signal else WindowLayout(1, sides[0], True)
    channels = next((x.weights.shape[1] * x.groups for x in convolutions), 0)
    channels = channels if channels in sides else min(sides)
    is_last = sides[1] == channels
    if sides[0] == sides[1]:
        is_last = isinstance(first, layers.Input) and first.order == layers.Order.CHANNELS_LAST
    return WindowLayout(sides[not is_last], channels, is_last)


class Windows:
    """A recording as a stack of windows, none of which spans two groups.

    With `by_label`, none spans two labels either, and steps with no label are left out.
    """

    def __init__(
        self, recording: Recording, model: Model, name: object, *, by_label: bool = False
    ) -> None:
        layout = window_layout(model)
        assert layout
        self._values, self._layout = recording.values, layout
        steps, labels = len(self._values), recording.labels if by_label else None
        changes = np.zeros(max(steps - 1, 0), bool)
        for column in (recording.groups, labels):
            if column is not None:
                changes |= column[1:] != column[:-1]
        edges = [0, *(np.flatnonzero(changes) + 1).tolist(), steps]
        hop = model.metadata.hop or layout.length
        runs = [np.arange(start, end - layout.length + 1, hop) for start, end in pairwise(edges)]
        self.starts = np.concatenate(runs)
        if labels is not None and labels.dtype.kind == "U":
            self.starts = self.starts[labels[self.starts] != ""]
        if not len(self.starts):
            among = " of one label and subject" if changes.any() or labels is not None else ""
            raise InputError(
                f"{name}: a window needs {layout.length} time steps in a row{among}, and the "
                f"recording of {steps} has no such stretch. Give a longer one."
            )
        self.shape, self.dtype = (len(self.starts), *model.inputs[0].shape), self._values.dtype
        self.labels, self.groups = (
            None if column is None else column[self.starts] for column in (labels, recording.groups)
        )

    def __getitem__(self, windows: slice) -> np.ndarray:
        cut = sliding_window_view(self._values, self._layout.length, axis=0)[self.starts[windows]]
        return (cut.mT if self._layout.channels_last else cut).reshape(-1, *self.shape[1:])


def as_time_steps(shape: tuple[int, ...], layout: WindowLayout) -> bool | None:
    """Whether an array that is a recording has time first; None if it is no recording.

    One that is no longer than a window is a window with its axes swapped, or the wrong length.
    """
    sides = shape + (1,) * (len(shape) == 1)
    if len(sides) == 2:
        for is_first, (steps, channels) in ((True, sides), (False, sides[::-1])):
            if channels == layout.channels and steps > layout.length:
                return is_first
    return None
