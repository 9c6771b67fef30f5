"""The layers on feature maps, other than convolutions, to steps."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cugemm import plan
from cugemm.graph import layers
from cugemm.plan import FLOAT32, Buffer, Port, View, largest_value, padded
from cugemm.runtime.lowering.draft import UNROUNDED, Draft, inverse_step, plain_epilogue, step_name
from cugemm.runtime.lowering.tables import Table

# A float pool is summed in order, so a larger one is faster and more exact as rows, then columns.
_LARGEST_FLOAT_WINDOW = 1024


def _ends(draft: Draft, layer: layers.Layer) -> tuple[str, View, View]:
    return step_name(layer), draft.layout.view(layer.inputs[0]), draft.layout.view(layer.output)


def _epilogue(draft: Draft, layer: layers.Layer, scale: np.ndarray | float = 1) -> plan.Epilogue:
    """For sums that are the source's own values."""
    grid = draft.grid(layer.inputs[0])
    return draft.epilogue(layer, -grid.zero_point, scale * np.float32(grid.scale))


def _picking(draft: Draft, name: str, source: View, picks: np.ndarray, output: str) -> plan.Step:
    target = draft.layout.view(output)
    channels = np.zeros(target.channels, np.int32)
    channels[draft.layout.channels(output)] = picks
    return plan.MoveChannels(name, source, target, channels)


def ingest(draft: Draft, layer: layers.Input, port: Port) -> None:
    name, grid = layer.output, draft.grid(layer.output)
    target, count = draft.layout.view(name), draft.shapes[name][0]
    dense = np.arange(count, dtype=np.int32)
    has_gaps = not np.array_equal(draft.layout.channels(name), dense)
    if has_gaps:  # it is split at odd widths
        target = Buffer(target.height, target.width, padded(count), target.dtype).view()
    affine = None if layer.scale is None else np.array([layer.scale, layer.bias], np.float32)
    channels_last = layer.order == layers.Order.CHANNELS_LAST
    rounding = (inverse_step(grid), grid.zero_point)
    step = plan.Ingest(layer.name, port, target, *rounding, channels_last, affine)
    draft.steps.append(step)
    draft.stored[name] = plan.Traced(layer.name, target, dense)
    if has_gaps:
        draft.steps.append(_picking(draft, f"{layer.name} spread", target, dense, name))


def concat(draft: Draft, layer: layers.Concat) -> None:
    """Copies the parts that could not be written in place."""
    layout = draft.layout
    for source, target in layout.copies[layer.output]:
        part, view = f"[{target.start}:{target.stop}]", layout.view_of_run(target)
        read = (layout.view_of_run(source), draft.grid(source.tensor))
        draft.convert(step_name(layer) + part, *read, view, draft.grid(layer.output))
        channels = layout.channels(layer.output)[target.start : target.stop]
        name = layer.output + part
        draft.stored[name] = plan.Traced(name, view, channels - channels[0])


def _rescale(draft: Draft, layer: layers.Rescale) -> plan.Step:
    return plan.Rescale(*_ends(draft, layer), _epilogue(draft, layer, layer.scale))


def _multiply(draft: Draft, layer: layers.Multiply) -> plan.Step:
    grid = draft.grid(layer.inputs[1])
    factor = plan.Dequantized(draft.layout.view(layer.inputs[1]), grid.scale, grid.zero_point)
    return plan.Multiply(*_ends(draft, layer), factor, _epilogue(draft, layer))


def _bilinear(draft: Draft, layer: layers.Bilinear) -> plan.Step:
    name, source, target = _ends(draft, layer)
    rows, columns = (
        plan.Taps(np.stack([first, second], axis=1).astype(np.int32), shares)
        for first, second, shares in (layer.taps(source.shape[:2], axis) for axis in (0, 1))
    )
    return plan.Resize(name, source, target, rows, columns, _epilogue(draft, layer))


def _average_pool(draft: Draft, layer: layers.AveragePool) -> plan.Step:
    name, source, target = _ends(draft, layer)
    grid, window = draft.grid(layer.inputs[0]), layer.window_for(source.shape[:2])
    assert window.dilation == (1, 1)  # the importer leaves others to the host
    kernel, stride, padding = window.kernel, window.stride, window.fit(source.shape[:2])[1]
    factors = (1 / np.outer(*layer.divisors(source.shape[:2])).clip(1)).astype(np.float32)
    zero_point, taps, is_float = grid.zero_point, math.prod(kernel), source.dtype == FLOAT32
    most = _LARGEST_FLOAT_WINDOW if is_float else (2**31 - 1) // largest_value(source.dtype)
    if taps > most and kernel[0] > 1:
        sums = Buffer(source.height, target.width, source.channels, FLOAT32).view()
        rule = plain_epilogue(source.channels, -zero_point * kernel[1], 1, UNROUNDED)
        rows = ((1, kernel[1]), (1, stride[1]), (0, padding[1]), zero_point)
        ones = np.ones(sums.shape[:2], np.float32)
        draft.steps.append(plan.AveragePool(f"{name} rows", source, sums, *rows, ones, rule))
        kernel, stride, padding = (kernel[0], 1), (stride[0], 1), (padding[0], 0)
        source, zero_point = sums, 0
    elif taps > most and not is_float:
        source, grid, zero_point = draft.as_float(layer.inputs[0], name), UNROUNDED, 0
    rule = draft.epilogue(layer, -zero_point * taps, grid.scale)
    return plan.AveragePool(
        name, source, target, kernel, stride, padding, zero_point, factors, rule
    )


def _max_pool(draft: Draft, layer: layers.MaxPool) -> plan.Step:
    name, source, target = _ends(draft, layer)
    window = layer.window
    padding = window.fit(source.shape[:2])[1]
    return plan.MaxPool(name, source, target, window.kernel, window.stride, padding)


def _shuffle(draft: Draft, layer: layers.Shuffle) -> plan.Step:
    name, source, _ = _ends(draft, layer)
    picks = draft.layout.channels(layer.inputs[0])[layer.channels]
    return _picking(draft, name, source, picks, layer.output)


def _pairs(indices: np.ndarray, channel_offsets: np.ndarray | int) -> np.ndarray:
    return np.stack(np.broadcast_arrays(indices, channel_offsets), axis=1).astype(np.int32)


def _move_pixels(draft: Draft, layer: layers.PixelMove) -> plan.Step:
    name, source, target = _ends(draft, layer)
    sources = [layer.sources(source.shape[:2], axis) for axis in (0, 1)]
    repeats = (
        np.arange(side).repeat(len(found) // side)
        for side, found in zip(source.shape[:2], sources, strict=True)
    )
    if all(map(np.array_equal, sources, repeats)):
        return plan.Upsample(name, source, target)
    fill = draft.grid(layer.output).zero_point
    return plan.MovePixels(name, source, target, _pairs(sources[0], 0), _pairs(sources[1], 0), fill)


def _depth_to_space(draft: Draft, layer: layers.DepthToSpace) -> plan.Step:
    name, source, target = _ends(draft, layer)
    rows, row_phases = np.divmod(np.arange(target.height), layer.factor[0])
    columns, column_phases = np.divmod(np.arange(target.width), layer.factor[1])
    down = _pairs(rows, row_phases * layer.factor[1] * target.channels)
    return plan.MovePixels(
        name, source, target, down, _pairs(columns, column_phases * target.channels)
    )


def _lookup(draft: Draft, layer: Table) -> plan.Step:
    return plan.Lookup(*_ends(draft, layer), layer.table)


# Each gives the step that completes its layer.
STEPS: dict[type[layers.Layer], Callable[[Draft, Any], plan.Step]] = {
    layers.Rescale: _rescale,
    layers.Multiply: _multiply,
    layers.Bilinear: _bilinear,
    layers.AveragePool: _average_pool,
    layers.MaxPool: _max_pool,
    layers.Shuffle: _shuffle,
    layers.PixelMove: _move_pixels,
    layers.DepthToSpace: _depth_to_space,
    Table: _lookup,
}
