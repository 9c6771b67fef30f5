"""The antialiased resize that classifiers are trained with, whichever device runs the network.

It gives the bytes of Pillow's bicubic filter, across and then down, in a seventh of the time.
"""

import ctypes
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np

from cugemm.kernels.cpu import library
from cugemm.runtime.cpu.backend import choose_isa

Span = tuple[float, float]
"""Where a part of an axis starts and ends, in pixels."""

_KERNEL = "bicubic.resize"
_WEIGHT_ONE = 2**22
_TAP_MULTIPLE, _WIDTH_MULTIPLE = 4, 32


def resize(picture: np.ndarray, size: tuple[int, int], down: Span, across: Span) -> np.ndarray:
    """A part of a uint8 [height, width, 3] picture, at another (height, width)."""
    rows, columns = _taps(len(picture), down, size[0]), _taps(picture.shape[1], across, size[1])
    row_taps, column_taps = rows.shape[1] - 1, columns.shape[1] - 1
    if len(picture) < row_taps or picture.shape[1] < column_taps:  # Taps of no weight are read too.
        extra = (max(0, row_taps - len(picture)), max(0, column_taps - picture.shape[1]), 0)
        picture = np.pad(picture, [(0, each) for each in extra])
    picture = np.ascontiguousarray(picture)
    between = np.empty((rows[-1, 0] + row_taps - rows[0, 0], len(columns), 3), np.uint8)
    target = np.empty((size[0], len(columns), 3), np.uint8)
    _kernel()(
        *(picture.ctypes.data, 3 * picture.shape[1]),
        *(columns.ctypes.data, column_taps, rows.ctypes.data, row_taps),
        *(between.ctypes.data, target.ctypes.data, *target.shape[:2]),
    )
    return target[:, : size[1]]


@cache
def _kernel() -> Callable[..., None]:
    address = library.load(choose_isa("cpu-int8"), [_KERNEL])[_KERNEL]
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 10)(address)


@lru_cache(maxsize=256)
def _taps(given: int, span: Span, count: int) -> np.ndarray:
    """int32 [count or more, 1 + taps]: the first source pixel of each new one, then its weights."""
    start, end = np.array(span, np.float32)
    step = float(end - start) / count
    stretch = max(step, 1)
    # The last is repeated up to a whole number of vectors.
    places = np.arange(count + -count % _WIDTH_MULTIPLE).clip(max=count - 1)
    centres = (float(start) + (places + 0.5) * step)[:, None]
    taps = min(int(np.ceil(4 * stretch)), given)
    taps += -taps % _TAP_MULTIPLE
    first = np.floor(centres - 2 * stretch + 0.5).clip(0, max(0, given - taps))
    sources = first + np.arange(taps)
    x = np.abs((sources - centres + 0.5) * (1 / stretch))
    weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)
    weights[(x >= 2) | (sources >= given)] = 0
    weights /= weights.cumsum(axis=1)[:, -1:]  # summed in order, so the same on every CPU
    return np.hstack([first, weights * _WEIGHT_ONE + np.copysign(0.5, weights)]).astype(np.int32)
