"""Convolutions to steps: siblings are merged, and grouped ones are cut into dense ones."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from cugemm import plan
from cugemm.graph import layers
from cugemm.plan import CHANNEL_ALIGNMENT, Epilogue, View, padded
from cugemm.runtime.lowering.draft import Draft, step_name
from cugemm.runtime.lowering.layout import runs_in_float

# A grouped convolution's steps are at least this wide: narrower ones leave a GEMM tile half empty.
_GROUP_RUN_CHANNELS = 32


def _joined(steps: Sequence[plan.Conv]) -> plan.Conv:
    """One step for convolutions that differ only in their filters and write side by side."""
    first = steps[0]
    if len(steps) == 1:
        return first
    channels = sum(step.target.channels for step in steps)
    arrays = {
        field: np.concatenate([getattr(step.epilogue, field) for step in steps])
        for field in first.epilogue.arrays
    }
    return replace(
        first,
        name=" + ".join(step.name for step in steps),
        target=first.target.buffer.view(first.target.channel_offset, channels),
        weights=np.concatenate([step.weights for step in steps]),
        epilogue=replace(first.epilogue, **arrays),  # type: ignore[arg-type]
    )


def _touches(first: View, second: View) -> bool:
    end = first.channel_offset + first.channels
    return first.buffer is second.buffer and end == second.channel_offset


def _channels_last(filters: np.ndarray) -> np.ndarray:
    weights = filters.transpose(0, 2, 3, 1)
    if weights.flags.c_contiguous:  # 1x1
        return weights
    copy = np.empty(weights.shape, weights.dtype)
    for row, column in np.ndindex(weights.shape[1:3]):  # faster than one transposing copy
        copy[:, row, column] = weights[:, row, column]
    return copy


def _group_runs(sources: np.ndarray, targets: np.ndarray) -> Iterator[tuple[slice, slice]]:
    """Aligned runs of stored target channels, each with the run of the source that it needs.

    `sources` [n, c / groups] has the stored channels that each filter reads.
    """
    start, low, high = 0, 0, 0
    for block in range(0, int(targets[-1]) + 1, CHANNEL_ALIGNMENT):
        read = sources[(targets >= block) & (targets < block + CHANNEL_ALIGNMENT)]
        first, end = int(read.min()), padded(int(read.max()) + 1)
        if end > high and block - start >= _GROUP_RUN_CHANNELS:
            yield slice(start, block), slice(low, high)
            start, low = block, first - first % CHANNEL_ALIGNMENT
        high = end
    yield slice(start, padded(int(targets[-1]) + 1)), slice(low, high)


class ConvLowering:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._layout = draft, draft.layout
        self._siblings = self._find_siblings()

    def add(self, layer: layers.Conv) -> None:
        if layer.output in self._draft.stored:  # with a sibling
            return
        siblings = self._siblings.get(layer, [layer])
        if layer.is_depthwise:
            self._draft.steps.append(self._depthwise(layer))
        elif layer.groups > 1:
            self._draft.steps.extend(self._grouped(layer))
        else:
            self._draft.steps.append(_joined([self._dense(each) for each in siblings]))
        for each in siblings:
            self._draft.record(each.output)

    def _find_siblings(self) -> dict[layers.Conv, list[layers.Conv]]:
        """For each dense convolution, all that share its step, in the order of their channels."""
        network = self._draft.network
        families: dict[object, list[layers.Conv]] = {}
        for layer in network.layers:
            if isinstance(layer, layers.Conv) and layer.groups == 1:
                types = (runs_in_float(layer, network.grids), self._layout.dtype(layer.output))
                activation = (self._draft.activation(layer), layer.limits)
                key = (layer.inputs, layer.window, activation, types)
                families.setdefault(layer if layer.has_residual else key, []).append(layer)
        for family in families.values():
            self._layout.place_side_by_side([layer.output for layer in family])
        siblings: dict[layers.Conv, list[layers.Conv]] = {}
        for family in families.values():
            views = {layer: self._layout.view(layer.output) for layer in family}
            for layer, view in sorted(views.items(), key=lambda item: item[1].channel_offset):
                before = [siblings[other] for other in family if _touches(views[other], view)]
                siblings[layer] = before[0] if before else []
                siblings[layer].append(layer)
        return siblings

    def _operands(self, layer: layers.Conv) -> tuple[View, np.ndarray, int, Epilogue]:
        """The source, the filters in its type, its zero point, and the epilogue."""
        draft, name = self._draft, layer.inputs[0]
        if layer.weight_scale is None or runs_in_float(layer, draft.network.grids):
            source = draft.as_float(name, step_name(layer))
            return source, layer.float_weights(), 0, draft.epilogue(layer, 0, 1)
        grid, filters = draft.grid(name), layer.weights
        totals = np.zeros(self._layout.view(layer.output).channels, np.int32)
        channels = self._layout.channels(layer.output)
        totals[channels] = filters.reshape(len(filters), -1).sum(axis=1, dtype=np.int32)
        # A dense step sums the two bytes of a uint16 apart, and this offset is the low byte's.
        offset = -(grid.zero_point if layer.is_depthwise else grid.zero_point & 255) * totals
        epilogue = draft.epilogue(layer, offset, layer.weight_scale * np.float32(grid.scale))
        return self._layout.view(name), filters, grid.zero_point, epilogue

    def _geometry(self, layer: layers.Conv) -> tuple[plan.Pair, plan.Pair, plan.Pair]:
        _, padding = layer.window.fit(self._draft.shapes[layer.inputs[0]][1:])
        return layer.window.stride, layer.window.dilation, padding

    def _dense(self, layer: layers.Conv) -> plan.Conv:
        source, filters, zero_point, epilogue = self._operands(layer)
        target, kernel = self._layout.view(layer.output), layer.window.kernel
        if filters.shape[:2] != (target.channels, source.channels):
            spread = np.zeros((target.channels, source.channels, *kernel), filters.dtype)
            places = map(self._layout.channels, (layer.output, layer.inputs[0]))
            spread[np.ix_(*places)] = filters
            filters = spread
        weights, geometry = _channels_last(filters), self._geometry(layer)
        return plan.Conv(step_name(layer), source, target, weights, *geometry, zero_point, epilogue)

    def _depthwise(self, layer: layers.Conv) -> plan.Depthwise:
        source, filters, zero_point, epilogue = self._operands(layer)
        weights = np.zeros((*layer.window.kernel, source.channels), filters.dtype)
        weights[..., self._layout.channels(layer.output)] = filters[:, 0].transpose(1, 2, 0)
        ends, geometry = (source, self._layout.view(layer.output)), self._geometry(layer)
        return plan.Depthwise(step_name(layer), *ends, weights, *geometry, zero_point, epilogue)

    def _grouped(self, layer: layers.Conv) -> Iterator[plan.Conv]:
        """Dense steps with block-diagonal weights."""
        source, filters, zero_point, epilogue = self._operands(layer)
        target, targets = self._layout.view(layer.output), self._layout.channels(layer.output)
        sources = self._layout.channels(layer.inputs[0]).reshape(layer.groups, -1)
        sources = sources.repeat(len(filters) // layer.groups, axis=0)
        for written, read in _group_runs(sources, targets):
            ends = (source.part(read), target.part(written))
            shape = (ends[1].channels, *layer.window.kernel, ends[0].channels)
            weights = np.zeros(shape, filters.dtype)
            own = (targets >= written.start) & (targets < written.stop)
            rows, columns = targets[own, None] - written.start, sources[own] - read.start
            weights[rows, :, :, columns] = filters[own]
            rule = epilogue.part(written)
            name = f"{step_name(layer)}[{written.start}:{written.stop}]"
            yield plan.Conv(name, *ends, weights, *self._geometry(layer), zero_point, rule)
