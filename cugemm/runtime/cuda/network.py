"""Launches given memory on the device, and captured as a graph."""

from collections.abc import Callable, Sequence

import numpy as np

from cugemm.kernels.cuda.launch import Launch
from cugemm.plan import Port, View, round_up
from cugemm.runtime.arena import ALIGNMENT_BYTES, lay_out
from cugemm.runtime.cuda.driver import Driver, Event, Graph, Stream
from cugemm.runtime.cuda.schedule import Schedule

Call = Callable[[Stream], None]
"""Queues something on a stream."""


class DeviceNetwork:
    """Owns all that its graphs point to, so it must outlive them."""

    def __init__(
        self,
        driver: Driver,
        stream: Stream,
        launches: Sequence[Launch],
        batch: int,
        *,
        keeps_layers: bool = False,
    ) -> None:
        self.launches, self.schedule = launches, Schedule(launches)
        self._driver, self._stream, self._batch = driver, stream, batch
        self.arena = lay_out(
            [(*launch.reads, *launch.writes) for launch in launches],
            batch=batch,
            precedes=(lambda *_: False) if keeps_layers else self.schedule.precedes,
        )
        self._maps = driver.allocate(self.arena.size_bytes)
        ports = {port for launch in launches for port in launch.ports}
        self.ports = {port: driver.allocate(batch * port.size_bytes) for port in ports}
        self._upload_constants([array for launch in launches for array in launch.arrays])
        self.calls = self.bind(launches)

    def _upload_constants(self, arrays: Sequence[np.ndarray]) -> None:
        self._offsets_bytes, size = {}, 0
        for array in arrays:
            self._offsets_bytes[id(array)] = size
            size += round_up(array.nbytes, ALIGNMENT_BYTES)
        joined = np.zeros(max(size, 1), np.uint8)
        for array in arrays:
            joined[self._offsets_bytes[id(array)] :][: array.nbytes] = array.ravel().view(np.uint8)
        self._constants = self._driver.allocate(len(joined))
        self.write(self._constants.ptr, joined)

    def locate(self, thing: View | Port | np.ndarray) -> int:
        if isinstance(thing, View):
            return self._maps.ptr + self.arena.offset_bytes(thing)
        if isinstance(thing, Port):
            return self.ports[thing].ptr
        return self._constants.ptr + self._offsets_bytes[id(thing)]

    def bind(self, launches: Sequence[Launch]) -> list[Call]:
        """For the network's own launches, or others on the same maps."""

        def call(launch: Launch, function: Callable[..., None]) -> Call:
            block, arguments = (launch.kernel.threads,), launch.arguments(self.locate)
            return lambda on: function(launch.grid, block, arguments, launch.shared_bytes, on)

        return list(map(call, launches, self._driver.load([each.kernel for each in launches])))

    def capture(self, calls: Sequence[Call]) -> Graph:
        """One graph of `calls`, each in the place that the schedule gives its launch."""
        schedule = self.schedule
        sides = [self._driver.stream() for _ in range(schedule.stream_count - 1)]
        awaited = set().union(*schedule.waits)

        def queue(main: Stream) -> None:
            start = main.record()
            for side in sides:
                side.wait_event(start)
            ends: dict[int, Event] = {}
            for index, call in enumerate(calls):
                stream = (main, *sides)[schedule.streams[index]]
                for other in schedule.waits[index]:
                    stream.wait_event(ends[other])
                call(stream)
                if index in awaited:
                    ends[index] = stream.record()
            for side in sides:
                main.wait_event(side.record())

        return captured(queue, self._stream)

    def write(self, address: int, values: np.ndarray) -> None:
        self._driver.copy(address, values.ctypes.data, values.nbytes, self._stream)
        self._stream.synchronize()

    def read(self, view: View) -> np.ndarray:
        """[batch, height, width, channels], as the work queued so far leaves it."""
        whole = view.buffer.view()
        values = np.empty((self._batch, *whole.shape), view.dtype)
        self._driver.copy(values.ctypes.data, self.locate(whole), values.nbytes, self._stream)
        self._stream.synchronize()
        return values[..., view.channel_offset :][..., : view.channels]


def captured(call: Call, stream: Stream) -> Graph:
    """What `call` queues, recorded and not run."""
    stream.begin_capture()
    try:
        call(stream)
    finally:
        graph = stream.end_capture()
    return graph


def times_ms(driver: Driver, stream: Stream, calls: Sequence[Call]) -> list[float]:
    """Queues the calls with an event between each two, and waits for them all."""
    events = [stream.record()]
    for call in calls:
        call(stream)
        events.append(stream.record())
    stream.synchronize()
    return list(map(driver.elapsed_ms, events[:-1], events[1:]))
