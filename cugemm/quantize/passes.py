"""Going over samples on every core, with results that do not depend on how many there are."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from cugemm.graph.layers import Shape
from cugemm.graph.model import Model
from cugemm.plan import divide_up
from cugemm.quantize.progress import Progress
from cugemm.tasks.samples import Sample, Samples, UnreadablePictureError, evenly_spread

Result = TypeVar("Result")

_MAX_WORKERS = 8
_WORKER_VALUES = 2**26  # workers are added until together they keep this many activations
# What NumPy's handling of one value, and of one layer, costs in multiply-adds.
_VALUE_WORK, _LAYER_WORK = 100, 4_000_000


@contextmanager
def _one_sample_per_core(model: Model) -> Iterator[tuple[ThreadPoolExecutor, int]]:
    """Workers for the cores that BLAS would use, and their number.

    Unlike BLAS's own threads they also share the work between matrix products, leave the order of
    every sum alone, and do not spin while other programs want the cores.
    """
    blas = ThreadpoolController().select(user_api="blas")
    cores = max((pool["num_threads"] for pool in blas.info()), default=1)
    values = sum(map(math.prod, model.tensor_shapes.values()))
    workers = min(_MAX_WORKERS, cores, divide_up(_WORKER_VALUES, values))
    with blas.limit(limits=1), ThreadPoolExecutor(workers) as executor:
        yield executor, workers


@dataclass(frozen=True, eq=False)
class Passes:
    model: Model
    samples: Samples
    progress: Progress

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return self.model.tensor_shapes

    def affordable(
        self, indices: Sequence[int], work: float, fewest: int, most: float = math.inf
    ) -> list[int]:
        """An even share of `indices`: as many float passes as take `work` multiply-adds."""
        each = sum(_VALUE_WORK * math.prod(shape) + _LAYER_WORK for shape in self.shapes.values())
        count = max(fewest, int(min(work / (each + self.model.macs), most)))
        return [indices[at] for at in evenly_spread(len(indices), count)]

    def run(
        self, label: str, indices: Sequence[int], work: Callable[[int, Sample], Result]
    ) -> Generator[tuple[int, Result | UnreadablePictureError], None, None]:
        """Each index with `work(its position, its sample)`, in order."""

        def attempt(position: int) -> Result | UnreadablePictureError:
            try:
                sample = self.samples.read(indices[position])
            except UnreadablePictureError as error:
                return error
            with np.errstate(all="ignore"):
                return work(position, sample)

        advance = self.progress.stage(label, len(indices))
        with _one_sample_per_core(self.model) as (executor, workers):
            pending: deque[Future[Result | UnreadablePictureError]] = deque()
            for position, index in enumerate(indices):
                ahead = range(position + len(pending), min(position + workers + 1, len(indices)))
                pending.extend(executor.submit(attempt, each) for each in ahead)
                yield index, pending.popleft().result()
                advance()

    def results(
        self, label: str, indices: Sequence[int], work: Callable[[int, Sample], Result]
    ) -> Generator[Result, None, None]:
        """The same for samples that have been read before, so that none may fail."""
        for _, result in self.run(label, indices, work):
            if isinstance(result, UnreadablePictureError):
                raise result
            yield result
