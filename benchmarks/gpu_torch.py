"""The same network in PyTorch: FP16, cuDNN, channels-last, BatchNorm folded, as a CUDA graph."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu_timing import event_times_ms
from cugemm.graph import layers
from cugemm.graph.model import Model
from cugemm.graph.numpy_functions import cell_centres
from cugemm.graph.walker import walk
from cugemm.plan import Activation, Pair

_WARM_UP_RUNS = 3


def _padding(x: Tensor, window: layers.Window, fill: float) -> tuple[Tensor, Pair]:
    """Even padding is left to the operator, where it is free."""
    size, (top, left) = window.fit(x.shape[2:])
    bottom, right = (
        (size[axis] - 1) * window.stride[axis] + window.reach(axis) - x.shape[2 + axis] - near
        for axis, near in enumerate((top, left))
    )
    if 0 <= top - bottom < window.stride[0] and 0 <= left - right < window.stride[1]:
        return x, (top, left)
    return functional.pad(x, (left, right, top, bottom), value=fill), (0, 0)


def _finish(layer: layers.Arithmetic, x: Tensor, residual: Tensor | None) -> Tensor:
    if layer.activation == Activation.SILU:
        x = functional.silu(x, inplace=True)
    elif layer.activation == Activation.RELU:
        x = x.relu_()
    return x if residual is None else x.add_(residual)


def _max_pool(layer: layers.MaxPool, x: Tensor) -> Tensor:
    x, padding = _padding(x, layer.window, -math.inf)
    return functional.max_pool2d(x, layer.window.kernel, layer.window.stride, padding)


class Detector:
    """Pictures [batch, 3, height, width] to the file's output, with no copy from the host."""

    def __init__(self, model: Model, device: str, dtype: torch.dtype) -> None:
        self.tensor = partial(torch.tensor, device=device, dtype=dtype)
        self._network, self._input = model.network, model.inputs[0]
        assert self._network.head
        self._head = self._network.head
        self._factors: dict[layers.Layer, Tensor] = {}
        self._biases: dict[layers.Layer, Tensor] = {}
        for layer in self._network.layers:
            if isinstance(layer, layers.Conv):
                self._factors[layer] = self.channels_last(layer.float_weights())
                self._biases[layer] = self.tensor(layer.bias)
            elif isinstance(layer, layers.Rescale):
                self._factors[layer] = self.tensor(layer.scale[:, None, None])
                self._biases[layer] = self.tensor(layer.bias[:, None, None])

        shapes = model.shapes([self._input.shape])
        centres = [cell_centres(*shapes[level.scores][1:]) for level in self._head.levels]
        strides = [level.stride for level in self._head.levels]
        self._anchors = self.tensor(np.concatenate(centres, axis=1))
        self._strides = self.tensor(np.repeat(strides, [each.shape[1] for each in centres]))
        self._bins = self.tensor(np.arange(self._head.bins).reshape(1, -1, 1, 1))

    def channels_last(self, array: np.ndarray) -> Tensor:
        return self.tensor(array).contiguous(memory_format=torch.channels_last)

    def __call__(self, pictures: Tensor) -> Tensor:
        functions: dict[type[layers.Layer], Callable[..., Tensor]] = {
            layers.Input: lambda layer, x: x,
            layers.Conv: self._conv,
            layers.Rescale: self._rescale,
            layers.MaxPool: _max_pool,
            layers.Upsample: lambda layer, x: functional.interpolate(x, scale_factor=layer.factor),
            layers.Concat: lambda layer, *parts: torch.cat(parts, 1),
            layers.Slice: lambda layer, x: x[:, layer.start : layer.stop],
        }
        results = walk(self._network, {self._input.name: pictures}, functions)
        logits = {layer.output: x for layer, x in results if layer.output in self._head.inputs}
        boxes = torch.cat([logits[level.boxes].flatten(2) for level in self._head.levels], 2)
        scores = torch.cat([logits[level.scores].flatten(2) for level in self._head.levels], 2)
        shares = boxes.unflatten(1, (4, -1)).transpose(1, 2).softmax(1)
        before, after = functional.conv2d(shares, self._bins)[:, 0].chunk(2, 1)
        near, far = self._anchors - before, self._anchors + after
        cells = torch.cat([(near + far) / 2, far - near], 1)
        return torch.cat([cells * self._strides, scores.sigmoid()], 1)

    def _conv(self, layer: layers.Conv, x: Tensor, residual: Tensor | None = None) -> Tensor:
        window, weights, bias = layer.window, self._factors[layer], self._biases[layer]
        x, padding = _padding(x, window, 0)
        x = functional.conv2d(x, weights, bias, window.stride, padding, window.dilation)
        return _finish(layer, x, residual)

    def _rescale(self, layer: layers.Rescale, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return _finish(layer, torch.addcmul(self._biases[layer], x, self._factors[layer]), residual)


class Replay:
    """The network, captured for one batch that stays on the GPU."""

    name = f"PyTorch {torch.__version__} FP16"

    def __init__(self, model: Model, batch: np.ndarray) -> None:
        torch.backends.cudnn.benchmark = True
        # The graph holds only addresses, so the weights and the input are kept here.
        self._detector = Detector(model, "cuda", torch.float16)
        self._input = self._detector.channels_last(batch)
        # cuDNN must have chosen its algorithms before the capture.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_RUNS):
                self._detector(self._input)
        torch.cuda.synchronize()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._output = self._detector(self._input)

    def times_ms(self, repeats: int) -> list[float]:
        # Both libraries are on CUDA's default stream.
        return event_times_ms(self._graph.replay, repeats)

    def output(self) -> np.ndarray:
        return self._output.float().cpu().numpy()
