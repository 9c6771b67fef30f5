"""A model as a torch module, and back."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cugemm.compress import functions
from cugemm.compress.heads import initial_biases
from cugemm.errors import ModelError
from cugemm.graph import layers
from cugemm.graph.layers import Network
from cugemm.graph.model import Model
from cugemm.graph.walker import function_for, walk

# Steps are relative to a filter's size. Dividing by this keeps Adam's usual rates meaningful.
_USUAL_WEIGHT = 0.04
_LEAST_CAUTION = 0.01
_NORM_MOMENTUM = 0.03
_NORM_EPSILON = 1e-3


def relative_steps(weights: Tensor) -> Tensor:
    """The size to expect of each weight [n, c, ...], from its filter and its input channel."""

    def size(values: Tensor, axis: int) -> Tensor:
        others = [each for each in range(values.ndim) if each != axis]
        found = values.square().mean(others, keepdim=True).sqrt()
        # A filter that is all but dead still has to be able to move.
        return found.clamp(min=max(1e-2 * float(found.median()), 1e-8))

    filters = size(weights.detach(), 0)
    return filters * size(weights.detach() / filters, 1).clamp(min=1e-3) / _USUAL_WEIGHT


class Filters(nn.Module):
    """One convolution's parameters. Under a BatchNorm, `bias` comes after the norm."""

    gain: Tensor | None
    mean: Tensor
    variance: Tensor
    centre: Tensor | None
    first_shift: Tensor

    def __init__(self, layer: layers.Conv) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.tensor(layer.float_weights().copy()))
        self.bias = nn.Parameter(torch.tensor(layer.bias.copy()))
        self.register_parameter("gain", None)
        self.register_buffer("centre", None, persistent=False)
        self.groups = layer.groups
        self.steps: dict[str, Tensor | float] = {"weights": relative_steps(self.weights)}

    def _by_filter(self, values: Tensor) -> Tensor:
        """A value for each input channel, as [filters, channels of one filter, 1, 1]."""
        repeats = len(self.weights) // self.groups
        return values.view(self.groups, -1, 1, 1).repeat_interleave(repeats, dim=0)

    def _shift(self) -> Tensor:
        assert self.centre is not None
        return (self.weights * self.centre).sum((1, 2, 3))

    def steady(self, x: Tensor, y: Tensor) -> None:
        """Stand in for the BatchNorm that was folded away, given typical inputs and outputs.

        The bias makes up for what changes in the weights do to the mean input, and steps shrink
        for a filter whose output varies less than its weights suggest.
        """
        variance, mean = torch.var_mean(x, (0, 2, 3), correction=0)
        self.centre = self._by_filter(mean)
        self.register_buffer("first_shift", self._shift(), persistent=False)
        steps = relative_steps(self.weights)
        effects = (steps.square() * self._by_filter(variance)).expand_as(self.weights)
        suggested = _USUAL_WEIGHT * effects.sum((1, 2, 3)).sqrt() + 1e-12
        spread = torch.maximum(y.std((0, 2, 3), correction=0), _LEAST_CAUTION * suggested)
        caution = (spread / suggested).clamp(max=1)
        self.steps = {"weights": steps * caution[:, None, None, None], "bias": spread.clamp(max=1)}

    def add_norm(self) -> None:
        self.gain = nn.Parameter(torch.ones_like(self.bias))
        self.register_buffer("mean", torch.zeros_like(self.bias))
        self.register_buffer("variance", torch.ones_like(self.bias))

    def folded(self) -> tuple[Tensor, Tensor]:
        if self.centre is not None:
            return self.weights, self.bias - (self._shift() - self.first_shift)
        if self.gain is None:
            return self.weights, self.bias
        factor = self.gain / (self.variance + _NORM_EPSILON).sqrt()
        return self.weights * factor[:, None, None, None], self.bias - self.mean * factor


def check_trainable(model: Model) -> None:
    if model.is_quantized or any(isinstance(x, layers.Round) for x in model.network.layers):
        raise ModelError("This model is already quantized. Give its float form.")
    if len(model.inputs) != 1:
        raise ModelError(f"Training takes a model with one input, not {len(model.inputs)}.")
    for layer in model.network.layers:
        if isinstance(layer, layers.Fallback):
            raise ModelError(
                f"{layer.name!r} is a {layer.op}, which cannot be trained through. "
                "Export the model without it."
            )
    logits = {x.output for x in model.network.layers if not getattr(x, "activation", None)}
    if model.head and not logits.issuperset(model.head.inputs):
        raise ModelError("This detector's head cannot be trained. Export it with one output.")
    if not any(isinstance(layer, layers.Conv) for layer in model.network.layers):
        raise ModelError("This model has no convolution or matrix product, so nothing to train.")


def _before_a_conv(network: Network) -> set[str]:
    found: set[str] = set()
    for layer in reversed(network.layers):
        if isinstance(layer, layers.Conv):
            found.add(layer.inputs[0])
        if layer.output in found:
            found.update(layer.inputs)
    return found


class GraphModule(nn.Module):
    """Trains the convolutions and matrix products. Stored normalizations stay as they are."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        check_trainable(model)
        self.model = model
        convs = [layer for layer in model.network.layers if isinstance(layer, layers.Conv)]
        self.filters = {layer: Filters(layer) for layer in convs}
        self.convs = nn.ModuleList(self.filters.values())
        self.is_restarted = self._is_measuring = False

    def weights(self, layer: layers.Conv, values: Tensor) -> Tensor:
        """What a convolution multiplies by; a subclass may round it."""
        return values

    def output(self, name: str, x: Tensor) -> Tensor:
        """What later layers read as the tensor `name`; a subclass may round it."""
        return x

    def _conv(self, layer: layers.Conv, x: Tensor, residual: Tensor | None = None) -> Tensor:
        own = self.filters[layer]
        if own.gain is not None and self.training:
            x = functions.convolve(layer, x, self.weights(layer, own.weights), None)
            x = functional.batch_norm(
                x, own.mean, own.variance, own.gain, own.bias, True, _NORM_MOMENTUM, _NORM_EPSILON
            )
        else:
            weights, bias = own.folded()
            source, x = x, functions.convolve(layer, x, self.weights(layer, weights), bias)
            if self._is_measuring and own.centre is None:
                own.steady(source, x)
        return functions.finish(layer, x, residual)

    def forward(self, x: Tensor, wanted: Collection[str] = ()) -> dict[str, Tensor]:
        """The network's results and the `wanted` tensors, for a batch in the file's layout."""
        network, head = self.model.network, self.model.head
        table: dict[type[layers.Layer], Callable[..., Tensor]] = {
            **functions.FUNCTIONS,
            layers.Conv: self._conv,
            layers.Constant: lambda layer: functions.constant(layer, x),
        }

        def run(layer: layers.Layer, *operands: Tensor) -> Tensor:
            result = function_for(layer, table)(layer, *operands)
            return self.output(layer.output, functions.gained(layer, result))

        kept = {*network.results, *wanted, *(head.inputs if head else ())}
        walked = walk(network, {self.model.inputs[0].name: x}, {layers.Layer: run})
        return {layer.output: result for layer, result in walked if layer.output in kept}

    def step_sizes(self) -> dict[str, Tensor | float]:
        """A factor on the learning rate, by parameter name. Those left out have 1."""
        return {
            f"convs.{index}.{name}": size
            for index, own in enumerate(self.filters.values())
            for name, size in own.steps.items()
        }

    @torch.no_grad()
    def steady(self, inputs: Tensor) -> None:
        """Fit the steps to a typical batch. What the module computes does not change."""
        self._is_measuring = True
        self.eval()(inputs)
        self._is_measuring = False

    @torch.no_grad()
    def restart(self, seed: int) -> None:
        """Draw new weights, and put BatchNorm on the hidden maps until `to_model` folds it."""
        generator = torch.Generator().manual_seed(seed)
        shapes = self.model.tensor_shapes
        hidden = _before_a_conv(self.model.network)
        biases = initial_biases(self.model, self.model.head)
        for layer, own in self.filters.items():
            gain = 2 if layer.output in hidden else 1 / 3
            spread = math.sqrt(gain / layer.weights[0].size)
            own.weights.copy_(torch.randn(own.weights.shape, generator=generator) * spread)
            own.bias.copy_(torch.as_tensor(biases.get(layer.output, 0.0)))
            if layer.output in hidden and math.prod(shapes[layer.output][1:]) > 1:
                own.weights.div_(math.sqrt(2))
                own.add_norm()
            own.steps = {"weights": relative_steps(own.weights)}
        self.is_restarted = True

    @torch.no_grad()
    def to_model(self) -> Model:
        """The float model with the present weights."""

        def trained(layer: layers.Layer) -> layers.Layer:
            if not isinstance(layer, layers.Conv):
                return layer
            weights, bias = (np.array(x.numpy(force=True)) for x in self.filters[layer].folded())
            return replace(layer, weights=weights, bias=bias)

        network = self.model.network
        network = replace(network, layers=tuple(map(trained, network.layers)))
        return replace(self.model, network=network)
