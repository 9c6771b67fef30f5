"""Which of the arrays in a file hold a model's inputs, or a recording to cut into them."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from cugemm.errors import InputError
from cugemm.graph.model import Model
from cugemm.plan import Port
from cugemm.tasks.inputs import (
    without_ones,
)
from cugemm.tasks.recordings import GROUP_KEYS, Recording, Windows, as_time_steps, window_layout
from cugemm.tasks.stored import StoredArray, stored_values, whole
from cugemm.tasks.tables import read_table

LABEL_KEYS = ("y", "Y", "labels", "label")

Stack = np.ndarray | StoredArray | Windows


def _count_in(stack: Stack, port: Port) -> int | None:
    """How many of the port's samples the array holds; None if it has another shape."""
    wanted = without_ones(port.shape)
    if stack.shape and without_ones(stack.shape[1:]) == wanted:
        return stack.shape[0]
    return 1 if without_ones(stack.shape) == wanted else None


def stacks_offered(port: Port, stacks: Mapping[str, Stack], alone: bool) -> list[Stack]:
    key = next((key for key in (port.name, *(("x", "X") * alone)) if key in stacks), None)
    return [stacks[key]] if key else list(stacks.values()) * alone


def stack_for(port: Port, stacks: Mapping[str, Stack], name: object, alone: bool) -> Stack:
    """The array named after the input; a lone input also takes `x`, or the only one that fits."""
    offered = stacks_offered(port, stacks, alone)
    fitting = [stack for stack in offered if _count_in(stack, port) is not None]
    if len(fitting) != 1:
        found = ", ".join(f"{key!r} {list(stack.shape)}" for key, stack in stacks.items())
        is_permuted = any(
            sorted(stack.shape[-len(port.shape) :]) == sorted(port.shape) for stack in offered
        )
        way_out = (
            "Its axes are in another order; transpose it."
            if is_permuted and not fitting
            else "Save it in that layout, under the input's name if there are several"
            + (", or set imgsz to its size." if len(port.shape) > 1 else ".")
        )
        raise InputError(
            f"{name}: the input {port.name!r} needs one array of "
            f"[samples, {', '.join(map(str, port.shape))}], but there is {found or 'none'}. "
            + way_out
        )
    (stack,) = fitting
    if stack.shape[:1] == (_count_in(stack, port),):
        return stack
    return whole(stack, name)[None]


def recording_in(stacks: Mapping[str, Stack], model: Model, name: object) -> Recording | None:
    """The one array that is a stretch of time longer than a window, if none is a stack of them."""
    if (layout := window_layout(model)) is None:
        return None
    port, described = model.inputs[0], (*LABEL_KEYS, *GROUP_KEYS)
    others = {key: stack for key, stack in stacks.items() if key not in described}
    offered = stacks_offered(port, others or stacks, alone=True)
    long = [
        x for x in offered if as_time_steps(x.shape, layout) is not None and x.dtype.kind in "fiu"
    ]
    if len(long) != 1 or any(_count_in(stack, port) is not None for stack in offered):
        return None
    values = whole(long[0], name)
    values = (values if as_time_steps(values.shape, layout) else values.T).reshape(
        -1, layout.channels
    )
    if not (is_finite := np.isfinite(values)).all():
        step, channel = np.argwhere(~is_finite)[0]
        raise InputError(f"{name}: step {step}, channel {channel} is NaN or infinite. Fill it in.")

    def of_each_step(keys: Sequence[str]) -> np.ndarray | None:
        fitting = (
            k for k in keys if others and k in stacks and stacks[k].shape[:1] == values.shape[:1]
        )
        if (key := next(fitting, None)) is None or math.prod(stacks[key].shape) != len(values):
            return None
        return stored_values(stacks, key, name).ravel()

    return Recording(values, of_each_step(LABEL_KEYS), of_each_step(GROUP_KEYS))


def table_recording(path: Path, model: Model) -> Recording:
    if (layout := window_layout(model)) is None:
        raise InputError(
            f"{path}: a table is read as a sensor recording, and this model takes no windows of "
            "one. Give it pictures, or a .npy or .npz file of its inputs."
        )
    return read_table(path, layout.channels, model.metadata.columns)
