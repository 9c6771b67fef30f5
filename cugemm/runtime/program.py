"""What a back end offers: `compile(plan)`, and a program to run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from cugemm.kernels.letterbox import letterbox
from cugemm.plan import Plan


@dataclass(frozen=True)
class Timing:
    """One measured line of a profile."""

    name: str
    kernel: str
    time_ms: float
    macs: int = 0
    parts_ms: tuple[tuple[str, float], ...] = ()  # launches that add up to `time_ms`


@dataclass(frozen=True)
class Profile:
    timings: tuple[Timing, ...]
    peak_gmacs: float | None = None  # the device's ceiling, where it is known
    facts: tuple[tuple[str, str], ...] = ()  # labelled lines to print below the table


@dataclass(frozen=True, eq=False)
class Detect:
    """How to turn pictures into a detector's input, and which anchors to keep."""

    input_size: tuple[int, int]  # height, width
    pixel_values: np.ndarray  # float32 [3, 256]: the input value for each channel and pixel byte
    confidence: float  # an anchor is kept if its best score is above this, as float32


class Program(ABC):
    """A model made ready for one input size. Safe to call from many threads.

    Callers validate: inputs are C-contiguous float32 [batch >= 1, *port.shape]. Results are
    never reused buffers.
    """

    @abstractmethod
    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The ONNX file's outputs."""

    @abstractmethod
    def trace(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Each layer's stored values [height, width, channels] for a batch of one, in order."""

    @abstractmethod
    def profile(self, inputs: Sequence[np.ndarray], repeats: int) -> Profile:
        """The median time of each step."""

    def detect(self, pictures: Sequence[np.ndarray], request: Detect) -> list[np.ndarray]:
        """For each C-contiguous uint8 RGB picture, its kept anchors [kept, 4 + classes] in order.

        This is the definition. Back ends override it with faster ways to the same bytes.
        """
        kept = []
        for picture in pictures:
            (output,) = self.run(
                [picture_tensor(picture, request.input_size, request.pixel_values)]
            )
            kept.append(keep_confident(output[0], request.confidence))
        return kept


def keep_confident(output: np.ndarray, confidence: float) -> np.ndarray:
    """[4 + classes, anchors] to the [kept, 4 + classes] whose best score is above `confidence`."""
    return output.T[output[4:].max(axis=0) > np.float32(confidence)]


def picture_tensor(
    picture: np.ndarray, input_size: tuple[int, int], pixel_values: np.ndarray
) -> np.ndarray:
    """The float32 [1, 3, height, width] input that stands for a uint8 RGB picture."""
    canvas = letterbox(picture, input_size)
    return np.stack([values[canvas[..., index]] for index, values in enumerate(pixel_values)])[None]


class Backend(Protocol):
    """An opened kernel family. Opening one that cannot run raises KernelUnavailableError."""

    @property
    def name(self) -> str:
        """Its `--kernel` name."""

    def compile(self, plan: Plan) -> Program: ...

    def close(self) -> None:
        """Release threads and device memory. Its programs are not used afterwards."""
