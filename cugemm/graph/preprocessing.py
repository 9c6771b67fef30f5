"""The preprocessing to assume when a file states none, and what to tell the user about it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from cugemm.errors import ModelError
from cugemm.graph import layers
from cugemm.graph.metadata import KEY, Preprocessing
from cugemm.graph.task import PictureLayout, gives_embedding, picture_layout

if TYPE_CHECKING:
    from cugemm.graph.model import Model

_IMAGENET = ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))
# torchvision's GoogLeNet and Inception v3 take ImageNet's scaling, and turn it into -1 to 1.
_FROM_IMAGENET = np.array(_IMAGENET[1]) / 127.5
_IMAGENET_CROP_SHARE = 224 / 256
_COARSEST_SCORE_STEP = 0.05


def _own_scaling(network: layers.Network) -> str | None:
    """`bytes` or `unit` if the network's first arithmetic shows which pixels it takes."""
    pixels: set[str] = set()
    for layer in network.layers:
        if not isinstance(layer, layers.Input) and pixels.isdisjoint(layer.inputs):
            continue
        if isinstance(layer, layers.Input | layers.Rescale) and layer.scale is not None:
            if np.abs(layer.scale).max() < 1 / 32:
                return "bytes"
            if len(layer.scale) == 3 and np.allclose(layer.scale, _FROM_IMAGENET, rtol=1e-3):
                return None
            if (layer.scale != 1).any() or np.any(layer.bias):
                # Caffe's networks subtract a mean in bytes, and divide by nothing.
                return "bytes" if np.abs(layer.bias / layer.scale).max() > 16 else "unit"
        if isinstance(layer, layers.Conv):
            # Trained filters give outputs of order 1, so only bytes make up for tiny ones.
            weights = layer.float_weights()
            norms = np.linalg.norm(weights.reshape(len(weights), -1), axis=1)
            return "bytes" if np.median(norms) < 0.05 and norms.max() < 0.5 else None
        pixels.add(layer.output)
    return None


def _assumed(model: "Model", task: str, layout: PictureLayout) -> Preprocessing:
    entries, count = model.metadata.entries, layout.channels
    takes_integers = model.form(model.inputs[0].name).dtype.kind != "f"
    own_scaling = "bytes" if takes_integers else _own_scaling(model.network)
    is_ultralytics = "names" in entries and ("stride" in entries or task == "detect")
    mean: tuple[float, ...] = (0.0,) * count
    std: tuple[float, ...] = (1.0 if own_scaling == "bytes" else 255.0,) * count
    resize = "letterbox" if task == "detect" or is_ultralytics else "stretch"
    crop_share = 1.0
    if task == "classify" and entries.get("task") == "classify":  # Ultralytics, since YOLOv8
        resize = "crop"
    elif task == "classify" and count == 3:
        if layout.size[0] == layout.size[1]:
            # Networks for thumbnails are trained on the whole picture.
            resize, crop_share = "crop", _IMAGENET_CROP_SHARE if layout.size[0] > 64 else 1.0
        if own_scaling is None:
            mean, std = _IMAGENET
    channels = "RGB" if count == 3 else "gray"
    is_known = is_ultralytics and task != "classify"  # Its classifiers' scaling varies.
    return Preprocessing(mean, std, resize, channels, crop_share, is_assumed=not is_known)


def _fits(how: Preprocessing, model: "Model", task: str) -> bool:
    if (layout := picture_layout(model.inputs)) is None:
        sides = (1, *model.inputs[0].shape)
        return task == "series" and how.channels == "sensors" and len(how.mean) in sides
    return (
        len(how.mean) == layout.channels
        and how.channels in (("RGB", "BGR") if layout.channels == 3 else ("gray",))
        and (task != "detect" or how.resize == "letterbox")
    )


def stated_or_assumed(model: "Model", task: str) -> Preprocessing | None:
    """None if the file states none, and takes no pictures."""
    how = model.metadata.preprocessing
    if how and not _fits(how, model, task):
        raise ModelError(
            f"the preprocessing in its metadata entry {KEY!r} does not fit its input. "
            "Remove that entry, or quantize the float model again."
        )
    if how is None and (layout := picture_layout(model.inputs)):
        return _assumed(model, "classify" if gives_embedding(model) else task, layout)
    return how


def describe_input(model: "Model") -> str:
    """One line on how a picture or a window becomes the input."""
    how, layout = model.metadata.preprocessing, picture_layout(model.inputs)
    if how is None:
        return "Preprocessing: none; inputs are used as they come."

    def listed(values: Sequence[float], unit: float) -> str:
        shown = values[:1] if len(set(values)) == 1 else values
        return ",".join(f"{value / unit:.4g}" for value in shown)

    if layout is None:
        return f"Preprocessing: mean {listed(how.mean, 1)}, std {listed(how.std, 1)}."
    size = "x".join(map(str, layout.size))
    fitted = {"letterbox": "letterboxed to", "stretch": "stretched to"}.get(how.resize)
    fitted = fitted or f"the central {how.crop_share * 100:.3g}% resized to"
    values = how.pixel_values()
    line = (
        f"{how.channels}, {fitted} {size}, mean {listed(how.mean, 255)}, "
        f"std {listed(how.std, 255)} (inputs from {values.min():.3g} to {values.max():.3g})."
    )
    if how.is_assumed:
        return f"Assumed preprocessing: {line} Override it with --mean, --std and --bgr."
    return f"Preprocessing: {line}"


def _suits_input_grid(model: "Model") -> bool:
    """Whether the pixels' values fit the input's grid, and use a fair part of it."""
    first = next(layer for layer in model.network.layers if isinstance(layer, layers.Input))
    if (grid := model.network.grids.get(first.output)) is None:
        return True
    values = model.pixel_values
    if first.scale is not None and first.bias is not None:
        values = values * first.scale[:, None] + first.bias[:, None]
    shares = (values / grid.scale + grid.zero_point) / grid.top
    return bool(np.abs(shares - 0.5).max() < 0.6 and np.ptp(shares) * grid.top > 32)


def cautions(model: "Model") -> list[str]:
    """What to know before trusting the model's results on pictures."""
    how, network = model.metadata.preprocessing, model.network
    lines = [describe_input(model)] if how and how.is_assumed else []
    if how and model.takes_pictures and not _suits_input_grid(model):
        values = model.pixel_values
        lines.append(
            f"This file was not calibrated for inputs from {values.min():.3g} to "
            f"{values.max():.3g}, so its results may be wrong. Give the same --mean and --std to "
            "`cugemm quantize`."
        )
    last = network.producers[network.results[0]]
    if model.head and isinstance(last, layers.Round) and last.grid.scale > _COARSEST_SCORE_STEP:
        lines.append(
            f"This file rounds its scores to steps of {last.grid.scale:.3g}, along with its boxes, "
            "so they mean little in any runtime. Run `cugemm quantize` on the float model."
        )
    return lines
