"""Streaming samples through the float network, keeping only each tensor's range."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
from threadpoolctl import ThreadpoolController

from cugemm.errors import InputError, ModelError
from cugemm.graph import layers
from cugemm.graph.layers import Network
from cugemm.graph.numpy_functions import FUNCTIONS
from cugemm.graph.walker import walk
from cugemm.quantize.samples import Sample, Samples, UnreadablePictureError

Ranges = dict[str, tuple[float, float]]
"""The lowest and highest value of each input and computed tensor."""

_MAX_WORKERS = 8  # each holds one sample's live tensors


@dataclass
class Calibration:
    ranges: Ranges = field(default_factory=dict)
    used: int = 0
    skipped: list[str] = field(default_factory=list)  # why, for each unreadable picture

    def add(self, ranges: Ranges) -> None:
        self.used += 1
        for name, (low, high) in ranges.items():
            lowest, highest = self.ranges.get(name, (low, high))
            self.ranges[name] = (min(low, lowest), max(high, highest))


def _ranges(network: Network, sample: Sample) -> Ranges:
    ranges = {}
    with np.errstate(all="ignore"):
        for layer, values in walk(network, sample, FUNCTIONS):
            if isinstance(layer, layers.Input | layers.Arithmetic):
                ranges[layer.output] = (float(values.min()), float(values.max()))
                if not np.isfinite(ranges[layer.output]).all():
                    raise ModelError(
                        f"The layer {layer.name!r} overflows float32 on the calibration data. "
                        "Check the model's weights and the data's units."
                    )
    return ranges


def _started(
    work: Callable[[int], Ranges], indices: Sequence[int]
) -> Generator[Future[Ranges], None, None]:
    """Runs one sample on each of the cores that BLAS would use, and only a few ahead.

    Unlike BLAS's own threads this also spreads the work between matrix products, and the sums
    do not depend on the number of cores.
    """
    blas = ThreadpoolController().select(user_api="blas")
    workers = min(_MAX_WORKERS, max((pool["num_threads"] for pool in blas.info()), default=1))
    with blas.limit(limits=1), ThreadPoolExecutor(workers) as executor:
        pending: deque[Future[Ranges]] = deque()
        for index in indices:
            pending.append(executor.submit(work, index))
            if len(pending) > workers:
                yield pending.popleft()
        yield from pending


def calibrate(
    network: Network, samples: Samples, indices: Sequence[int], advance: Callable[[], None]
) -> Calibration:
    calibration = Calibration()
    with closing(_started(lambda i: _ranges(network, samples.read(i)), indices)) as results:
        for result in results:
            try:
                calibration.add(result.result())
            except UnreadablePictureError as error:
                calibration.skipped.append(str(error))
            advance()
    if not calibration.used:
        raise InputError(f"No calibration picture can be read. {calibration.skipped[0]}")
    return calibration
