"""From pictures to the anchors that pass the threshold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from cugemm.kernels.cuda import map_launches
from cugemm.kernels.cuda.launch import Launch
from cugemm.kernels.cuda.map_launches import SELECTION_HEADER_BYTES
from cugemm.kernels.letterbox import fit
from cugemm.kernels.reference import stored_input
from cugemm.plan import UINT8, Decode, Ingest, Pair, Plan
from cugemm.runtime.cuda.driver import Driver, Event, Memory, Stream
from cugemm.runtime.cuda.network import Call, Network
from cugemm.runtime.program import Detect

_TABLE_BYTES = 3 * 256 * 4
# This much comes back before the count is known, and holds the anchors of most pictures.
_FIRST_DOWNLOAD_BYTES = 64 * 1024


@dataclass(frozen=True, eq=False)
class _Sampling:
    """A letterbox. For a picture in host memory, it reads a copy of only the rows that count."""

    copied_rows: np.ndarray
    taps: np.ndarray  # as bytes: those of the rows, then those of the columns
    size: Pair
    corner: Pair


@lru_cache(maxsize=64)
def _sampling(picture_size: Pair, input_size: Pair, is_on_host: bool) -> _Sampling:
    box = fit(picture_size, input_size)
    rows, copied_rows = box.rows.copy(), np.empty(0, np.intp)
    if is_on_host:
        copied_rows = np.unique(rows[:, :2][rows[:, 2:] > 0])
        rows[:, :2] = np.searchsorted(copied_rows, rows[:, :2]) * (rows[:, 2:] > 0)
    taps = np.concatenate([rows, box.columns]).ravel().view(np.uint8)
    return _Sampling(copied_rows, taps, (box.height, box.width), (box.top, box.left))


class _Slot:
    """The buffers of one picture on its way. With two, one is copied while the other computes."""

    def __init__(self, driver: Driver, network: Network, plan: Plan, ingest: Ingest) -> None:
        self._driver, self._ingest = driver, ingest
        rows, self._anchors = plan.outputs[0].shape
        self._row_words = 1 + rows
        size_bytes = SELECTION_HEADER_BYTES + 4 * self._anchors * self._row_words
        self._selection = driver.allocate(size_bytes)
        self._selected = driver.pinned(size_bytes)
        self._staged = np.empty(0, np.uint8)
        self._borrowed: Memory | None = None  # a caller's picture on the GPU

        launch = map_launches.letterbox(ingest)
        (self._letterbox,) = driver.load([launch.kernel])
        self._grid, self._block = launch.grid, (launch.kernel.threads,)
        self._arguments = launch.arguments(network.locate)
        self._arguments[0]["selection"] = self._selection.ptr
        self._graph = network.capture(self._calls(network, plan))

    def _calls(self, network: Network, plan: Plan) -> list[Call]:
        """The network's, but with no ingest, and with decoders that fill this slot's selection."""

        def selecting(step: Decode) -> Launch:
            launch = map_launches.decode(step, 1, selects=True)
            return replace(launch, fields={**launch.fields, "selection": self._selection.ptr})

        decodes = (step for step in plan.steps if isinstance(step, Decode))
        selections = iter(network.bind([selecting(step) for step in decodes]))
        calls = list(network.calls)
        for index, launch in enumerate(network.launches):
            if "port" in launch.fields:
                calls[index] = (lambda _: None) if launch.writes else next(selections)
        return calls

    def upload(self, picture: Any, table: np.ndarray, confidence: float, stream: Stream) -> None:
        """One copy carries the pixel table, the filter taps and, from the host, the picture."""
        (height, width, _), is_on_host = picture.shape, isinstance(picture, np.ndarray)
        self._borrowed = None if is_on_host else self._driver.borrow(picture, UINT8, stream)
        sampling = _sampling((height, width), self._ingest.target.shape[:2], is_on_host)
        start = _TABLE_BYTES + len(sampling.taps)
        end = start + len(sampling.copied_rows) * width * 3
        if end > len(self._staged):
            # Pinning is slow, so leave room for the next pictures to be a little larger.
            room = end + end // 2
            self._picture, self._staged = self._driver.allocate(room), self._driver.pinned(room)
        self._staged[:_TABLE_BYTES] = table
        self._staged[_TABLE_BYTES:start] = sampling.taps
        if is_on_host:
            rows = self._staged[start:end].reshape(-1, width, 3)
            picture.take(sampling.copied_rows, 0, out=rows, mode="clip")  # "raise" would buffer
        address = self._picture.ptr
        self._driver.copy(address, self._staged.ctypes.data, end, stream)

        step = self._arguments[0]
        step["table"], step["weights"] = address, address + _TABLE_BYTES
        step["source"] = (self._borrowed.ptr if self._borrowed else address + start, 3 * width, 3)
        step["source_size"], step["padding"] = sampling.size, sampling.corner
        step["scale"] = confidence

    def compute(self, stream: Stream) -> Event:
        self._letterbox(self._grid, self._block, self._arguments, 0, stream)
        self._graph.launch(stream)
        self._download(min(_FIRST_DOWNLOAD_BYTES, len(self._selected)), stream)
        return stream.record()

    def _download(self, size_bytes: int, stream: Stream) -> None:
        self._driver.copy(self._selected.ctypes.data, self._selection.ptr, size_bytes, stream)

    def collect(self, computed: Event, stream: Stream) -> np.ndarray:
        computed.synchronize()
        self._borrowed = None
        count = int(self._selected[:4].view(np.uint32)[0])
        end = SELECTION_HEADER_BYTES + 4 * count * self._row_words
        if end > _FIRST_DOWNLOAD_BYTES:
            self._download(end, stream)
            stream.synchronize()
        rows = self._selected[SELECTION_HEADER_BYTES:end].view(np.uint32)
        rows = rows.reshape(count, self._row_words)
        return rows[np.argsort(rows[:, 0]), 1:].view(np.float32)


class Detector:
    def __init__(self, driver: Driver, stream: Stream, network: Network, plan: Plan) -> None:
        self._stream, self._copies = stream, driver.stream()
        (self._ingest,) = (step for step in plan.steps if isinstance(step, Ingest))
        self._slots = [_Slot(driver, network, plan, self._ingest) for _ in range(2)]
        self._table = (b"", np.empty(0, np.uint8))

    def _table_for(self, pixel_values: np.ndarray) -> np.ndarray:
        if (key := pixel_values.tobytes()) != self._table[0]:
            stored = stored_input(self._ingest, pixel_values)
            words = stored.astype(np.uint32) if stored.dtype == UINT8 else stored.copy()
            self._table = (key, words.ravel().view(np.uint8))
        return self._table[1]

    def detect(self, pictures: Sequence[Any], request: Detect) -> list[np.ndarray]:
        table = self._table_for(request.pixel_values)
        kept: list[np.ndarray] = []
        under_way: list[tuple[_Slot, Event]] = []
        # A lone picture has nothing to overlap with, and saves the wait between streams.
        copies = self._copies if len(pictures) > 1 else self._stream
        for index, picture in enumerate(pictures):
            slot = self._slots[index % 2]
            slot.upload(picture, table, request.confidence, copies)
            if copies is not self._stream:
                self._stream.wait_event(copies.record())
            under_way.append((slot, slot.compute(self._stream)))
            if len(under_way) == 2:
                slot, computed = under_way.pop(0)
                kept.append(slot.collect(computed, copies))
        return kept + [slot.collect(computed, copies) for slot, computed in under_way]
