"""What the quantizer tells the user about its choices."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from cugemm.graph import layers
from cugemm.graph.layers import Network
from cugemm.graph.model import Model
from cugemm.graph.preprocessing import describe_input
from cugemm.quantize.analysis import Analysis
from cugemm.quantize.assembly import Assembly
from cugemm.quantize.calibration import Calibration
from cugemm.quantize.config import Precision
from cugemm.quantize.options import Options
from cugemm.quantize.precision import Promoted
from cugemm.runtime.lowering import step_name
from cugemm.tasks.samples import Samples

_MOST_RANKED = 10
_ON_TENSORS = (layers.Elementwise, layers.Reduce, layers.Softmax, layers.MatMul)


class Ranked(NamedTuple):
    """Layers whose inputs share a grid, and so a precision."""

    layers: tuple[str, ...]
    share: float  # of the squared drift that all activations cause at 8 bits
    precision: str  # int8, int16 or float


def ranking(analysis: Analysis, assembly: Assembly, promoted: Promoted) -> tuple[Ranked, ...]:
    total = sum(each.drift for each in analysis.ranges) or 1.0
    rows = []
    for each in sorted(analysis.ranges, key=lambda each: -each.drift):
        group = each.group
        multiplying = [layer for layer in group.readers if layer.inputs[0] in group.tensors]
        names = tuple(map(step_name, multiplying or group.readers or group.writers))
        rows.append(
            Ranked(names, each.drift / total, assembly.precision(group, promoted).name.lower())
        )
    return tuple(rows)


def calibration_lines(
    model: Model, samples: Samples, found: Calibration, analysis: Analysis, options: Options
) -> Iterator[str]:
    yield from (f"Skipped {reason}" for reason in found.skipped)
    if samples.noun == "pictures" or model.task == "series":
        yield describe_input(model)
    evened = sum(getattr(layer, "gain", None) is not None for layer in analysis.network.layers)
    clipped = sum(each.is_clipped for each in analysis.ranges)
    yield (
        f"Calibrated on {len(found.focuses)} of {samples.count} {samples.noun} with "
        f"{options.method}: {clipped} of {len(analysis.ranges)} ranges clipped, "
        f"{evened} layers equalized."
    )
    if analysis.is_narrow:
        yield (
            f"These {samples.noun} show few of the model's classes, so every range has room "
            "beyond what they reached."
        )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def _float_lines(network: Network) -> Iterator[str]:
    parts, operators, rare = [], Counter[str](), []
    for layer in network.layers:
        if isinstance(layer, layers.Fallback):
            rare.append(f"{step_name(layer)} ({layer.op})")
        elif isinstance(layer, layers.Attention):
            parts.append(f"{step_name(layer)} (attention)")
        elif isinstance(layer, layers.Conv):
            parts += [step_name(layer)] * (layer.weight_scale is None)
        elif isinstance(layer, _ON_TENSORS):
            operators[getattr(layer, "op", type(layer).__name__)] += 1
        elif isinstance(layer, layers.Computed | layers.Bilinear):
            parts += [step_name(layer)] * network.grids.keys().isdisjoint(layer.inputs)
    parts += [f"{count} {op}" for op, count in operators.items()]
    parts += ["the decoding of boxes and scores"] * bool(network.head)
    yield f"In float: {_listed(parts) or 'only the outputs'}."
    if rare:
        yield f"On the host, through onnx.reference, which is slow: {_listed(rare)}."


def precision_lines(
    network: Network, ranked: Sequence[Ranked], asked: Mapping[str, Precision]
) -> Iterator[str]:
    yield "Sensitivity: the share of the error at 8 bits that comes from each layer's input."
    for row in ranked[:_MOST_RANKED]:
        yield f"  {row.share:6.1%}  {row.precision:5}  {_listed(row.layers)}"
    if wide := [x for row in ranked[_MOST_RANKED:] if row.precision == "int16" for x in row.layers]:
        yield f"Also int16: {_listed(wide)}."
    overruled = [
        step_name(layer)
        for layer in network.layers
        if asked.get(layer.output) == Precision.INT8
        and any(step_name(layer) in row.layers for row in ranked if row.precision != "int8")
    ]
    if overruled:
        yield f"Not int8 as asked, for sharing an input with a wider layer: {_listed(overruled)}."
    yield from _float_lines(network)
