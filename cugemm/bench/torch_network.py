"""An ONNX file as a torch module of ordinary layers, which PyTorch can fuse and quantize."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from cugemm.compress import functions
from cugemm.errors import ModelError
from cugemm.graph import layers
from cugemm.graph.layers import AnchorHead, Head, Layer, Shape
from cugemm.graph.model import load_model
from cugemm.graph.numpy_functions import cell_centres
from cugemm.graph.walker import function_for, walk
from cugemm.plan import Activation

Step = Callable[..., Any]


class Opaque(nn.Module):
    """A function that reads shapes. PyTorch's quantizer cannot trace it, and leaves it in float."""

    def __init__(self, function: Step, dtype: torch.dtype) -> None:
        super().__init__()
        self._function, self._dtype = function, dtype

    def forward(self, *operands: Tensor) -> Tensor:
        return self._function(*operands).to(self._dtype)


def _decoder(head: Head | AnchorHead, shapes: Mapping[str, Shape], tensor: Step) -> Step:
    """From the head's logits to the file's output."""
    if isinstance(head, AnchorHead):
        corners = [tensor(cell_centres(*shapes[name][1:]).T - 1) for name in head.inputs]
        anchors = [tensor(np.array(level.anchors)[:, None]) for level in head.levels]

        def rows(at: int, logits: Tensor) -> Tensor:
            shares = logits.flatten(2).unflatten(1, (len(head.levels[at].anchors), -1)).mT.sigmoid()
            centres = (2 * shares[..., :2] + corners[at]) * head.levels[at].stride
            sizes = (2 * shares[..., 2:4]).square() * anchors[at]
            return torch.cat([centres, sizes, shares[..., 4:]], 3).flatten(1, 2)

        return lambda *logits: torch.cat([rows(*each) for each in enumerate(logits)], 1)

    cells = [cell_centres(*shapes[level.scores][1:]) for level in head.levels]
    centres = tensor(np.concatenate(cells, axis=1))
    strides = tensor(np.repeat([x.stride for x in head.levels], [x.shape[1] for x in cells]))
    bins = tensor(np.arange(head.bins).reshape(1, -1, 1, 1))

    def decode(*logits: Tensor) -> Tensor:
        boxes, scores = (torch.cat([x.flatten(2) for x in logits[at::2]], 2) for at in (0, 1))
        shares = boxes.unflatten(1, (4, -1)).transpose(1, 2).softmax(1)
        before, after = functional.conv2d(shares, bins)[:, 0].chunk(2, 1)
        near, far = centres - before, centres + after
        return torch.cat([(near + far) / 2 * strides, (far - near) * strides, scores.sigmoid()], 1)

    return decode


class TorchNetwork(nn.Module):
    """From a list of the file's inputs to its outputs. Maps are channels-last in memory."""

    def __init__(self, path: Path, device: str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self._model = model = load_model(path)
        self._dtype, self._tensor = dtype, partial(torch.tensor, device=device, dtype=dtype)
        self._shapes = model.tensor_shapes
        batch = onnx.load(path).graph.input[0].type.tensor_type.shape.dim[0].dim_value or 1
        self.example = [self._tensor(np.zeros((batch, *port.shape))) for port in model.inputs]
        self._steps = {layer: self._step(layer) for layer in model.network.layers}
        if head := model.network.head:
            self._decode = self._opaque(_decoder(head, self._shapes, self._tensor))
        self.eval()

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        network = self._model.network
        given = {port.name: inputs[at] for at, port in enumerate(self._model.inputs)}
        walked = walk(network, given, {Layer: lambda layer, *x: self._steps[layer](*x)})
        found = {layer.output: x for layer, x in walked if layer.output in network.results}
        results = tuple(found[name] for name in network.results)
        return (self._decode(*results),) if network.head else results

    def _added(self, module: nn.Module) -> Step:
        self.add_module(f"step{len(self._modules)}", module)
        return lambda *operands: module(*operands)

    def _opaque(self, function: Step) -> Step:
        return self._added(Opaque(function, self._dtype))

    def _step(self, layer: Layer) -> Step:
        step = self._before_gain(layer)
        if getattr(layer, "gain", None) is None:
            return step
        gained = self._opaque(partial(functions.gained, layer))
        return lambda *operands: gained(step(*operands))

    def _before_gain(self, layer: Layer) -> Step:
        match layer:
            case layers.Conv():
                convolve = self._convolve(layer)
                finish: Step = partial(functions.finish, layer)
                finish = self._opaque(finish) if layer.activation == Activation.LEAKY else finish
                return lambda x, residual=None: finish(convolve(x), residual)
            case layers.Rescale() if not layer.is_affine and layer.activation != Activation.LEAKY:
                return partial(functions.rescale, layer)
            case layers.MaxPool(window=window):
                pad, pads = self._padding(layer, -np.inf, min(window.kernel) // 2)
                return lambda x: functional.max_pool2d(pad(x), window.kernel, window.stride, pads)
            case layers.AveragePool(window=None):
                return lambda x: functional.adaptive_avg_pool2d(x, 1)
            case layers.Upsample():
                return lambda x: functional.interpolate(x, scale_factor=layer.factor)
            case layers.Slice():
                return lambda x: x[:, layer.start : layer.stop]
            case layers.Concat() | layers.Multiply() | layers.BroadcastAdd():
                return partial(functions.FUNCTIONS[type(layer)], layer)
            case layers.Constant():
                value = functions.constant(layer, self.example[0])
                return self._opaque(lambda: value)
            case layers.Fallback():
                raise ModelError(f"cugemm cannot translate the operator {layer.op} to PyTorch.")
        return self._opaque(partial(function_for(layer, functions.FUNCTIONS), layer))

    def _padding(
        self, layer: layers.Conv | layers.MaxPool, fill: float, most: int
    ) -> tuple[Step, tuple[int, int]]:
        """A step for padding that torch's layers cannot do themselves, and what is left to do."""
        padded = partial(functions.padded, window=layer.window, fill=fill, most=most)
        probe = torch.empty(1, *self._shapes[layer.inputs[0]], device="meta")
        result, pads = padded(probe)
        return (lambda x: x) if result is probe else self._opaque(lambda x: padded(x)[0]), pads

    def _convolve(self, layer: layers.Conv) -> Step:
        window, weights = layer.window, self._tensor(layer.float_weights())
        pad, pads = self._padding(layer, 0, max(self._shapes[layer.inputs[0]]))
        channels = (weights.shape[1] * layer.groups, len(weights))
        conv = nn.Conv2d(
            *channels, window.kernel, window.stride, pads, window.dilation, layer.groups
        )
        conv.weight = nn.Parameter(weights.contiguous(memory_format=torch.channels_last))
        conv.bias = nn.Parameter(self._tensor(layer.bias))
        convolve = self._added(conv)
        return lambda x: convolve(pad(x))


@torch.no_grad()
def frozen(network: nn.Module, example: Sequence[Tensor]) -> Any:
    """As TorchScript, which runs with no Python between layers and loads without cugemm."""
    return torch.jit.freeze(torch.jit.trace(network.eval(), (example,), check_trace=False))
