"""What a network costs, and what it would cost with narrower groups of channels."""

import math

import numpy as np

from cugemm.compress.channels import Coupling
from cugemm.graph import layers
from cugemm.graph.model import Model
from cugemm.plan import CHANNEL_ALIGNMENT

# What one output's epilogue and store take, in multiply-adds: from YOLOv8n's profile on Zen 5.
_OUTPUT_WORK = 100


def _convs(model: Model) -> list[layers.Conv]:
    return [layer for layer in model.network.layers if isinstance(layer, layers.Conv)]


class Costs:
    """Each method takes how many units each of the coupling's groups loses: [..., groups]."""

    def __init__(self, model: Model, coupling: Coupling) -> None:
        convs, shapes = _convs(model), model.tensor_shapes
        firsts = [units[0] for units in coupling.groups.values()]

        def occurrences(tensors: list[str]) -> np.ndarray:
            counts = [(coupling.units[name][:, None] == firsts).sum(axis=0) for name in tensors]
            return np.reshape(counts, (len(tensors), len(firsts))).T

        self._dense = np.array([conv.groups == 1 for conv in convs])
        self._written = occurrences([conv.output for conv in convs])
        self._read = occurrences([conv.inputs[0] for conv in convs]) * self._dense
        self._filters = np.array([conv.weights.shape[0] for conv in convs])
        self._depths = np.array([conv.weights.shape[1] for conv in convs])
        self._taps = np.array([math.prod(conv.weights.shape[2:]) for conv in convs])
        self._pixels = np.array([math.prod(shapes[conv.output][1:]) for conv in convs])

    def _sides(self, lost: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._filters - lost @ self._written, self._depths - lost @ self._read

    def parameters(self, lost: np.ndarray) -> np.ndarray:
        filters, depths = self._sides(lost)
        return (filters * (depths * self._taps + 1)).sum(axis=-1)

    def work(self, lost: np.ndarray) -> np.ndarray:
        """An estimate of the INT8 kernels' time, in multiply-adds. They pad their channels."""
        filters, depths = (
            -(-side // CHANNEL_ALIGNMENT) * CHANNEL_ALIGNMENT for side in self._sides(lost)
        )
        depths = np.where(self._dense, depths, self._depths)
        return (self._pixels * filters * (depths * self._taps + _OUTPUT_WORK)).sum(axis=-1)


def count_parameters(model: Model) -> int:
    """The weights and biases of all convolutions and matrix products, with BatchNorm folded."""
    return sum(conv.weights.size + conv.bias.size for conv in _convs(model))
