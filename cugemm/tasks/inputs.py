"""From a picture or a sensor window to the tensor that a model takes."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from cugemm.errors import InputError
from cugemm.graph.model import Model
from cugemm.graph.task import PictureLayout, picture_layout
from cugemm.kernels.letterbox import letterbox
from cugemm.plan import Pair


def layout_of(model: Model) -> PictureLayout:
    """The layout of the model's picture; an error if it takes none."""
    if (layout := picture_layout(model.inputs)) is None:
        shapes = ", ".join(str([1, *port.shape]) for port in model.inputs)
        raise InputError(
            f"This model takes {shapes}, not a picture. "
            "Give it a .npy or .npz file, or arrays in Python."
        )
    return layout


def picture_canvas(model: Model, picture: np.ndarray) -> np.ndarray:
    """A uint8 RGB picture as C-contiguous [height, width, channels] of the model's input."""
    size, how = layout_of(model).size, model.metadata.preprocessing
    assert how
    if how.resize == "letterbox":
        picture = letterbox(picture, size)
    elif how.resize == "crop":
        picture = _resized(picture, size, *_centre(picture.shape[:2], size, how.crop_share))
    else:
        picture = _resized(picture, size, (0, len(picture)), (0, picture.shape[1]))
    if how.channels == "gray":
        return np.asarray(Image.fromarray(picture).convert("L"))[..., None]
    return np.ascontiguousarray(picture[..., ::-1] if how.channels == "BGR" else picture)


def picture_input(model: Model, picture: np.ndarray) -> np.ndarray:
    """The float32 input, with no batch axis, that stands for a uint8 RGB picture."""
    return canvas_input(model, picture_canvas(model, picture))


def canvas_input(model: Model, canvas: np.ndarray) -> np.ndarray:
    planes = [values[canvas[..., index]] for index, values in enumerate(model.pixel_values)]
    return np.stack(planes, axis=-1 if layout_of(model).channels_last else 0)


def input_picture(model: Model, sample: np.ndarray) -> np.ndarray:
    """The uint8 RGB picture that an input with no batch axis stands for."""
    planes = np.moveaxis(sample, -1, 0) if layout_of(model).channels_last else sample
    pixels = [
        np.interp(plane, values, np.arange(256))
        for plane, values in zip(planes, model.pixel_values, strict=True)
    ]
    assert model.metadata.preprocessing
    order = {"RGB": (0, 1, 2), "BGR": (2, 1, 0)}.get(model.metadata.preprocessing.channels)
    return np.stack([pixels[at] for at in order or (0, 0, 0)], axis=-1).round().astype(np.uint8)


def _centre(picture_size: Sequence[int], size: Pair, share: float) -> list[tuple[float, float]]:
    """The part of each axis that stays after torchvision's Resize and CenterCrop."""
    sides = list(zip(size, picture_size, strict=True))
    ratio = max(int(side / share) / given for side, given in sides)
    spans = []
    for side, given in sides:
        resized = max(side, int(given * ratio + 1e-6))
        start = round((resized - side) / 2)
        spans.append((start * given / resized, min(given, (start + side) * given / resized)))
    return spans


def _resized(picture: np.ndarray, size: Pair, *spans: tuple[float, float]) -> np.ndarray:
    (top, bottom), (left, right) = spans
    if (bottom - top, right - left) == size:
        return picture[int(top) : int(bottom), int(left) : int(right)]
    from cugemm.runtime.cpu.bicubic import resize  # LLVM is slow to load.

    return resize(picture, size, *spans)


def accepted_kinds(model: Model, name: str) -> str:
    """NumPy's kinds of number that an input takes. Else the scale of integers would be a guess."""
    return "f" if model.form(name).dtype.kind == "f" else "fiub"


def without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Shapes that differ only by axes of length 1 hold their values in the same order."""
    return tuple(side for side in shape if side != 1)


def window_input(model: Model, windows: np.ndarray) -> np.ndarray:
    """Sensor windows [count, ...] in their own units, as the model's float32 input."""
    shape, how = model.inputs[0].shape, model.metadata.preprocessing
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(windows, np.float32).reshape(-1, *shape)
    if how is None or how.channels != "sensors":
        return values
    after = math.prod(shape[shape.index(len(how.mean)) + 1 :]) if len(how.mean) > 1 else 1
    mean, std = np.array([how.mean, how.std], np.float32)[..., None]
    return ((values.reshape(-1, len(how.mean), after) - mean) / std).reshape(values.shape)
