"""Operators that combine tensors element by element."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from cugemm.graph import layers
from cugemm.graph.nodes import MixesSamplesError
from cugemm.graph.reading import spellings
from cugemm.graph.reading.assembly import Assembly, leading_ones
from cugemm.graph.reading.recovery import origin, to_map
from cugemm.graph.reading.values import CHANNELS, Array, Operand, Value, full_shape, require
from cugemm.plan import Activation
from cugemm.plan.epilogue import LARGEST_SCALE


def with_rank(net: Assembly, x: Operand, rank: int) -> Operand:
    shape = (1,) * (rank - x.ndim) + full_shape(x)
    return net.reshaped(x, shape) if isinstance(x, Value) else x.reshape(shape)


def for_one_sample(operands: Sequence[Operand]) -> list[Operand]:
    """Operands of one rank, with each constant cut down to what it holds for one sample."""
    like, *others = (x for x in operands if isinstance(x, Value))
    if like.batch == 1:
        return list(operands)
    if any(x.batch_axis != like.batch_axis for x in others):
        raise MixesSamplesError

    def share(constant: Array) -> Array:
        if constant.shape[like.batch_axis] == 1:
            return constant
        first, *rest = np.split(constant, like.batch, like.batch_axis)
        if not all(np.array_equal(first, part) for part in rest):
            raise MixesSamplesError
        return first

    return [x if isinstance(x, Value) else share(x) for x in operands]


def _aligned(net: Assembly, operands: Sequence[Operand]) -> list[Operand]:
    shape = np.broadcast_shapes(*map(full_shape, operands))
    return for_one_sample([with_rank(net, x, len(shape)) for x in operands])


def on_tensors(net: Assembly, op: str, *operands: Operand) -> Value:
    aligned = _aligned(net, operands)
    return net.apply(layers.Elementwise, aligned, leading_ones(aligned), op)


@dataclass(frozen=True)
class Term:
    """A float tensor with Python's operators, in which formulas can be written down."""

    net: Assembly
    value: Value

    def apply(self, op: str, *others: "Term | Array | float") -> "Term":
        operands = (x.value if isinstance(x, Term) else np.asarray(x, np.float32) for x in others)
        return Term(self.net, on_tensors(self.net, op, self.value, *operands))

    def __add__(self, other: "Term | Array | float") -> "Term":
        return self.apply("Add", other)

    def __sub__(self, other: "Term | Array | float") -> "Term":
        return self.apply("Sub", other)

    def __mul__(self, other: "Term | Array | float") -> "Term":
        return self.apply("Mul", other)

    def __truediv__(self, other: "Term | Array | float") -> "Term":
        return self.apply("Div", other)

    def clip(self, low: Array | float, high: Array | float) -> "Term":
        return self.apply("Max", low).apply("Min", high)

    def placed_like(self, x: Value) -> Value:
        """A feature map if `x` is one, so that what follows can be fused and rounded."""
        return self.value if x.roles is None else to_map(self.net, self.value, x.roles)


def per_channel(x: Value, constant: Array) -> Array | None:
    """A constant as one value or one for each channel, if `x` is a map on which it is that."""
    if x.roles is None or constant.ndim > x.ndim:
        return None
    shape = (1,) * (x.ndim - constant.ndim) + constant.shape
    sides = zip(shape, x.shape, x.roles, strict=True)
    fits = all(side == 1 or (side, role) == (own, CHANNELS) for side, own, role in sides)
    return constant.reshape(-1) if fits else None


def _with_constant(net: Assembly, op: str, a: Operand, b: Operand) -> Value | None:
    x, constant = (a, b) if isinstance(a, Value) else (b, a)
    assert isinstance(x, Value) and not isinstance(constant, Value)
    if (values := per_channel(x, constant)) is None:
        return None
    match op, x is a:
        case "Add", _:
            return net.view(x, net.rescale(x.name, bias=values))
        case "Mul", _:
            return net.view(x, net.rescale(x.name, scale=values))
        case "Sub", True:
            return net.view(x, net.rescale(x.name, bias=-values))
        case "Sub", False:
            return net.view(x, net.rescale(x.name, scale=-1, bias=values))
        case "Div", True:
            return net.view(x, net.rescale(x.name, scale=1 / values))
        case "Max" | "Min", _ if values.size == 1:
            limits = (values.item(), np.inf) if op == "Max" else (-np.inf, values.item())
            return clipped(net, x, *limits)
    return None


def clipped(net: Assembly, x: Value, low: float, high: float) -> Value:
    """An infinite limit becomes the largest number that an epilogue takes."""
    if x.roles is None:
        return Term(net, x).clip(max(low, -LARGEST_SCALE), min(high, LARGEST_SCALE)).value
    if low == 0 and high >= LARGEST_SCALE:
        return net.view(x, net.rescale(x.name, activation=Activation.RELU))
    limits = (max(min(low, high), -LARGEST_SCALE), min(high, LARGEST_SCALE))
    return net.view(x, net.rescale(x.name, activation=Activation.CLIP, limits=limits))


def _of_maps(net: Assembly, op: str, a: Value, b: Value) -> Value | None:
    """The operation as a layer on feature maps, if there is one for it."""
    if a.roles is None or b.roles is None or op not in ("Add", "Mul", "Sub"):
        return None
    shape = np.broadcast_shapes(a.shape, b.shape)
    whole = a if a.shape == shape else b
    if whole.shape != shape or not (a.fits(whole.roles or ()) and b.fits(whole.roles or ())):
        return None
    names = [a.name, net.rescale(b.name, scale=-1) if op == "Sub" else b.name]
    first, second = names if whole is a else names[::-1]
    if op != "Mul" and a.shape == b.shape:
        name = spellings.leaky(net, *names) or net.rescale(*names)
    elif op != "Mul":
        name = net.add(layers.BroadcastAdd, [first, second])
    elif a.shape == b.shape and any(isinstance(net.producers[x], layers.ToMap) for x in names):
        return (Term(net, a) * Term(net, b)).placed_like(whole)  # as in Mish: one rounding less
    else:
        gated = spellings.self_gated(net, first, second) or spellings.self_gated(net, second, first)
        name = gated or net.add(layers.Multiply, [first, second])
    return net.view(whole, name)


def _as_factor(net: Assembly, op: str, x: Value, other: Value) -> Value:
    """`x` in the form that costs least to combine with `other`."""
    if x in net.expanded and x.shape == other.shape and other not in net.expanded:
        x = net.expanded[x]
    if op != "Mul" or other.roles is None or x.shape == other.shape:
        return x
    source = origin(net, x.name)
    is_gate = source.makes_map or (
        isinstance(source, layers.Elementwise) and source.op == "Sigmoid"
    )
    is_smaller = np.broadcast_shapes(x.shape, other.shape) == other.shape
    return to_map(net, x, other.roles) if is_gate and is_smaller else x


def binary(net: Assembly, op: str, a: Operand, b: Operand) -> Value:
    """On feature maps where a layer can do it, and else on float tensors."""
    x, y = _aligned(net, [a, b])
    if isinstance(x, Value) and isinstance(y, Value):
        x, y = _as_factor(net, op, x, y), _as_factor(net, op, y, x)
        on_maps = _of_maps(net, op, x, y)
    else:
        on_maps = _with_constant(net, op, x, y)
    return on_maps or net.apply(layers.Elementwise, [x, y], leading_ones([x, y]), op)


def combine(net: Assembly, *operands: Operand) -> Value:
    """Add, Sub, Mul, Div, and those that take any number of inputs: Sum, Mean, Max and Min."""
    op = "Add" if net.node.op in ("Sum", "Mean") else net.node.op
    if len(operands) != 2:
        operands = tuple(sorted(operands, key=lambda x: not isinstance(x, Value)))
    result = reduce(lambda a, b: binary(net, op, a, b), operands)
    if net.node.op == "Mean":
        result = binary(net, "Div", result, np.array(len(operands), np.float32))
    assert isinstance(result, Value)
    return result


def negate(net: Assembly, x: Value) -> Value:
    return binary(net, "Mul", x, np.array(-1, np.float32))


def reciprocal(net: Assembly, x: Value) -> Value:
    return on_tensors(net, "Div", np.array(1, np.float32), x)


def power(net: Assembly, x: Value, exponent: Array) -> Value:
    require(exponent.size == 1 and exponent.ndim <= x.ndim, "with several exponents")
    times, base = abs(exponent.item()), Term(net, x)
    require(times in (0.5, 1, 2, 3, 4), f"with the exponent {exponent.item():g}")
    result = base.apply("Sqrt") if times == 0.5 else reduce(Term.__mul__, [base] * int(times))
    return result.value if exponent.item() > 0 else reciprocal(net, result.value)


def unary(net: Assembly, x: Value) -> Value:
    return on_tensors(net, net.node.op, x)
