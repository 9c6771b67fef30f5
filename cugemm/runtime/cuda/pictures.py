"""From pictures to a model's outputs, or to the anchors that pass a threshold."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from cugemm.kernels.cuda import port_launches
from cugemm.kernels.cuda.launch import Launch
from cugemm.kernels.cuda.port_launches import SELECTION_HEADER_BYTES
from cugemm.kernels.letterbox import fit
from cugemm.kernels.reference import stored_input
from cugemm.plan import FLOAT32, UINT8, Decode, DecodeAnchors, Pair, Plan, round_up
from cugemm.runtime.cuda.driver import Driver, Event, Memory, Stream
from cugemm.runtime.cuda.network import DeviceNetwork
from cugemm.runtime.program import Detect, Pictures, keep_confident

BATCH = 8  # pictures in one run of the network, if there are that many
_FEWEST_IN_A_BATCH = 4  # the last few may leave places empty

# An upload, as letterbox.cu reads it: the pixel table, the confidence, a description of each
# picture, and then each picture's filter taps and bytes.
_CONFIDENCE_AT = 3 * 256 * 4
_DESCRIPTIONS_AT = _CONFIDENCE_AT + 16
_DESCRIPTION = np.dtype(
    [("address", "u8"), ("row_bytes", "u4"), ("taps_at", "u4"), ("box", "i4", 4)]
)
_MOST_UPLOAD_BYTES = 2**28  # of a batch, which keeps its offsets and its pinned memory small
# For each picture this much comes back before the count is known, and usually holds its anchors.
_FIRST_DOWNLOAD_BYTES = 64 * 1024


@dataclass(frozen=True, eq=False)
class _Sampling:
    """A letterbox. For a picture in host memory, it reads a copy of only the rows that count."""

    copied_rows: np.ndarray
    taps: np.ndarray  # as bytes: those of the rows, then those of the columns
    box: tuple[int, int, int, int]  # height, width, top, left
    size_bytes: int  # of its taps and rows in an upload


@lru_cache(maxsize=64)
def _sampling(picture_size: Pair, input_size: Pair, is_on_host: bool) -> _Sampling:
    box = fit(picture_size, input_size)
    rows, copied_rows = box.rows.copy(), np.empty(0, np.intp)
    if is_on_host:
        copied_rows = np.unique(rows[:, :2][rows[:, 2:] > 0])
        rows[:, :2] = np.searchsorted(copied_rows, rows[:, :2]) * (rows[:, 2:] > 0)
    taps = np.concatenate([rows, box.columns]).ravel().view(np.uint8)
    size = len(taps) + len(copied_rows) * picture_size[1] * 3
    place = (box.height, box.width, box.top, box.left)
    return _Sampling(copied_rows, taps, place, round_up(size, 16))


class _Slot(ABC):
    """The buffers of one batch on its way. With two, one is copied while the other computes."""

    def __init__(self, driver: Driver, network: DeviceNetwork, plan: Plan, batch: int) -> None:
        assert plan.picture_ingest
        self._driver, self._network, self._plan, self._batch = driver, network, plan, batch
        self._ingest = plan.picture_ingest
        self._staged = np.empty(0, np.uint8)
        self._borrowed: list[Memory] = []  # the caller's pictures on the GPU
        self._count = 0

    def _replacements(self, letterbox: Launch) -> dict[int, Launch]:
        """What runs in place of some of the network's launches, by their index."""
        target, launches = self._ingest.target, self._network.launches
        return {i: letterbox for i, each in enumerate(launches) if each.writes == (target,)}

    def _make_room(self, size_bytes: int) -> None:
        # Pinning and capturing are slow, so leave room for the next pictures to be larger.
        room = size_bytes + size_bytes // 2
        memory, staged = self._driver.allocate(room), self._driver.pinned(room)
        letterbox = port_launches.letterbox(self._ingest, self._batch).given(table=memory.ptr)
        replacements, calls = self._replacements(letterbox), list(self._network.calls)
        bound = self._network.bind(list(replacements.values()))
        for index, call in zip(replacements, bound, strict=True):
            calls[index] = call
        self._graph, self._upload, self._staged = self._network.capture(calls), memory, staged
        described = staged[_DESCRIPTIONS_AT:][: self._batch * _DESCRIPTION.itemsize]
        self._descriptions = described.view(_DESCRIPTION)
        self._confidence = staged[_CONFIDENCE_AT:][:4].view(FLOAT32)

    def upload(
        self, pictures: Sequence[Any], table: np.ndarray, confidence: float, stream: Stream
    ) -> None:
        """One copy carries it all."""
        size = self._ingest.target.shape[:2]
        samplings = [
            _sampling(tuple(each.shape[:2]), size, isinstance(each, np.ndarray))
            for each in pictures
        ]
        at = _DESCRIPTIONS_AT + self._batch * _DESCRIPTION.itemsize
        end = at + sum(sampling.size_bytes for sampling in samplings)
        if end > len(self._staged):
            self._make_room(end)
        staged, self._count, self._borrowed = self._staged, len(pictures), []
        staged[:_CONFIDENCE_AT], self._confidence[0] = table, confidence
        for index, (picture, sampling) in enumerate(zip(pictures, samplings, strict=True)):
            start, row_bytes = at + len(sampling.taps), 3 * picture.shape[1]
            staged[at:start] = sampling.taps
            if isinstance(picture, np.ndarray):
                address = self._upload.ptr + start
                rows = staged[start : start + len(sampling.copied_rows) * row_bytes]
                # The mode "raise" would buffer.
                picture.take(sampling.copied_rows, 0, rows.reshape(-1, *picture.shape[1:]), "clip")
            else:
                self._borrowed.append(self._driver.borrow(picture, UINT8, stream))
                address = self._borrowed[-1].ptr
            self._descriptions[index] = (address, row_bytes, at, sampling.box)
            at += sampling.size_bytes
        if len(pictures) < self._batch:  # An empty box is all padding.
            self._descriptions[len(pictures) :] = 0
        self._driver.copy(self._upload.ptr, staged.ctypes.data, end, stream)

    def compute(self, stream: Stream) -> Event:
        self._graph.launch(stream)
        self._download(stream)
        return stream.record()

    @abstractmethod
    def _download(self, stream: Stream) -> None: ...

    @abstractmethod
    def _result(self, stream: Stream) -> list[np.ndarray]: ...

    def collect(self, computed: Event, stream: Stream) -> list[np.ndarray]:
        computed.synchronize()
        self._borrowed = []
        return self._result(stream)


class _OutputSlot(_Slot):
    """Gives each of the model's outputs for the batch."""

    def __init__(self, driver: Driver, network: DeviceNetwork, plan: Plan, batch: int) -> None:
        super().__init__(driver, network, plan, batch)
        self._outputs = {
            port: driver.pinned(batch * port.size_bytes).view(FLOAT32).reshape(-1, *port.shape)
            for port in plan.outputs
        }

    def _download(self, stream: Stream) -> None:
        for port, values in self._outputs.items():
            size_bytes = self._count * port.size_bytes
            self._driver.copy(values.ctypes.data, self._network.locate(port), size_bytes, stream)

    def _result(self, stream: Stream) -> list[np.ndarray]:
        return [values[: self._count].copy() for values in self._outputs.values()]


class _AnchorSlot(_Slot):
    """Gives each picture's selected anchors, a row each. Its decoders fill a selection."""

    def __init__(self, driver: Driver, network: DeviceNetwork, plan: Plan, batch: int) -> None:
        super().__init__(driver, network, plan, batch)
        self._decodes = [step for step in plan.steps if isinstance(step, Decode | DecodeAnchors)]
        (port,) = plan.outputs
        values = port.shape[0] if isinstance(self._decodes[0], Decode) else port.shape[1]
        self._anchors, self._row_words = port.size // values, 1 + values
        size_bytes = SELECTION_HEADER_BYTES + 4 * batch * self._anchors * self._row_words
        self._selection = driver.allocate(size_bytes)
        self._selected = driver.pinned(min(size_bytes, batch * _FIRST_DOWNLOAD_BYTES))

    def _replacements(self, letterbox: Launch) -> dict[int, Launch]:
        (port,), launches = self._plan.outputs, self._network.launches
        places = [index for index, launch in enumerate(launches) if port in launch.ports]
        decodes = (port_launches.decode(step, self._batch, selects=True) for step in self._decodes)
        replacements = super()._replacements(letterbox) | dict(zip(places, decodes, strict=True))
        return {i: each.given(selection=self._selection.ptr) for i, each in replacements.items()}

    def _download(self, stream: Stream) -> None:
        selected = self._selected
        self._driver.copy(selected.ctypes.data, self._selection.ptr, len(selected), stream)

    def _result(self, stream: Stream) -> list[np.ndarray]:
        count = int(self._selected[:4].view(np.uint32)[0])
        end = SELECTION_HEADER_BYTES + 4 * count * self._row_words
        selected = self._selected
        if end > len(selected):
            selected = np.empty(end, np.uint8)
            self._driver.copy(selected.ctypes.data, self._selection.ptr, end, stream)
            stream.synchronize()
        rows = selected[SELECTION_HEADER_BYTES:end].view(np.uint32)
        rows = rows.reshape(count, self._row_words)
        rows = rows[np.argsort(rows[:, 0])]
        ends = np.searchsorted(rows[:, 0], self._anchors * np.arange(self._count + 1)).tolist()
        return [rows[start:stop, 1:].view(FLOAT32).copy() for start, stop in pairwise(ends)]


class PicturePath:
    """For a plan with a `picture_ingest`. `network_for` makes its network for a batch size."""

    def __init__(
        self,
        driver: Driver,
        stream: Stream,
        plan: Plan,
        network_for: Callable[[int], DeviceNetwork],
        largest_batch: int,
    ) -> None:
        self._driver, self._plan, self._network_for = driver, plan, network_for
        self._stream, self._copies = stream, driver.stream()
        # A selection is larger than the output, by a word for each anchor. Twice leaves room.
        self._can_batch = largest_batch >= 2 * BATCH
        self._slots: dict[tuple[type[_Slot], int, int], _Slot] = {}
        self._table = (b"", np.empty(0, np.uint8))

    def outputs(self, pictures: Sequence[Any], request: Pictures) -> list[np.ndarray]:
        parts = list(self._results(_OutputSlot, pictures, request, 0.0))
        return parts[0] if len(parts) == 1 else list(map(np.concatenate, zip(*parts, strict=True)))

    def anchors(self, pictures: Sequence[Any], request: Detect) -> list[np.ndarray]:
        parts = self._results(_AnchorSlot, pictures, request, request.confidence)
        selected = [rows for part in parts for rows in part]
        if request.objectness:
            return [keep_confident(rows, request.confidence, True) for rows in selected]
        return selected

    def _table_for(self, pixel_values: np.ndarray) -> np.ndarray:
        if (key := pixel_values.tobytes()) != self._table[0]:
            assert self._plan.picture_ingest
            stored = stored_input(self._plan.picture_ingest, pixel_values)
            words = stored.copy() if stored.dtype == FLOAT32 else stored.astype(np.uint32)
            self._table = (key, words.ravel().view(np.uint8))
        return self._table[1]

    def _parts(self, pictures: Sequence[Any]) -> Iterator[tuple[int, Sequence[Any]]]:
        """A batch size, and pictures for it."""
        if not self._can_batch or len(pictures) < BATCH:
            yield from ((1, [picture]) for picture in pictures)
            return
        for first in range(0, len(pictures), BATCH):
            some = pictures[first : first + BATCH]
            is_small = sum(prod(picture.shape) for picture in some) <= _MOST_UPLOAD_BYTES
            if is_small and len(some) >= _FEWEST_IN_A_BATCH:
                yield BATCH, some
            else:
                yield from ((1, [picture]) for picture in some)

    def _slot(self, kind: type[_Slot], batch: int, turn: int) -> _Slot:
        if (key := (kind, batch, turn)) not in self._slots:
            self._slots[key] = kind(self._driver, self._network_for(batch), self._plan, batch)
        return self._slots[key]

    def _results(
        self, kind: type[_Slot], pictures: Sequence[Any], request: Pictures, confidence: float
    ) -> Iterator[list[np.ndarray]]:
        table = self._table_for(request.pixel_values)
        parts = list(self._parts(pictures))
        # A lone batch has nothing to overlap with, and saves the wait between streams.
        copies = self._copies if len(parts) > 1 else self._stream
        under_way: list[tuple[_Slot, Event]] = []
        for index, (batch, some) in enumerate(parts):
            slot = self._slot(kind, batch, index % 2)
            slot.upload(some, table, confidence, copies)
            if copies is not self._stream:
                self._stream.wait_event(copies.record())
            under_way.append((slot, slot.compute(self._stream)))
            if len(under_way) == 2:
                slot, computed = under_way.pop(0)
                yield slot.collect(computed, copies)
        for slot, computed in under_way:
            yield slot.collect(computed, copies)
