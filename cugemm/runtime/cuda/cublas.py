"""cuda-fp32's GEMM beside cuBLAS's, on the same matrices. Inference never uses cuBLAS."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cugemm.errors import KernelUnavailableError
from cugemm.runtime.cuda import probe, sweep
from cugemm.runtime.cuda.backend import CudaBackend
from cugemm.runtime.cuda.network import Call, DeviceNetwork

# Two squares, and two 3x3 layers of a small detector at batch 8.
DEFAULT_SHAPES = ((1024, 1024, 1024), (4096, 4096, 4096), (51200, 64, 576), (3200, 128, 1152))


@dataclass(frozen=True)
class Comparison:
    m: int
    n: int
    k: int
    ours_ms: float
    cublas_ms: float
    largest_difference: float  # between the two results, as a share of the largest value


def _cublas_product(a: np.ndarray, b: np.ndarray, on: Any) -> tuple[Call, Callable[[], np.ndarray]]:
    """A call that queues a @ b.T as often as `sweep.repeated` would, and one that fetches it."""
    import cupy

    try:
        from cupy.cublas import gemm
    except (ImportError, RuntimeError) as error:
        raise KernelUnavailableError(
            f"CuPy finds no cuBLAS ({probe.first_line(error)}). Install CuPy with its [ctk] extra."
        ) from None
    with on:
        left, right = cupy.asarray(a), cupy.asarray(b)
        product = cupy.empty((len(a), len(b)), np.float32)

    def multiply(stream: Any) -> None:
        with stream:  # CuPy refuses to capture cuBLAS calls in a graph
            for _ in range(sweep.LAUNCHES_PER_TIME):
                gemm("N", "T", left, right, out=product)

    return multiply, lambda: product.get(stream=on)


def compare(
    backend: CudaBackend, shapes: Sequence[tuple[int, int, int]] = DEFAULT_SHAPES, repeats: int = 5
) -> list[Comparison]:
    """For each (m, n, k), on the tile that inference would use."""
    with backend.driver.active():
        return [_compare(backend, mnk, repeats) for mnk in shapes]


def _compare(backend: CudaBackend, mnk: tuple[int, int, int], repeats: int) -> Comparison:
    conv, stream = sweep.gemm(*mnk, is_float=True), backend.driver.stream()
    step, shape = conv.step, conv.shape(backend.planner.engine, 1)
    network = DeviceNetwork(backend.driver, stream, [conv.launch(backend.planner.layout(shape))], 1)
    pixels = sweep.random_map(step.source, 1)
    network.write(network.locate(step.source), pixels)
    theirs, fetch = _cublas_product(pixels[0, 0], step.weights[:, 0, 0], stream)
    ours = sweep.repeated(network.calls[0], stream)
    ours_ms, cublas_ms = sweep.median_times_ms(backend, stream, [ours.launch, theirs], repeats)
    expected = fetch()
    difference = np.abs(network.read(step.target)[0, 0] - expected).max() / np.abs(expected).max()
    return Comparison(*shape.mnk, ours_ms, cublas_ms, float(difference))
