"""The steps of quantizing in turn, from a float model and samples to an integer model."""

import hashlib
from contextlib import ExitStack
from dataclasses import dataclass, replace

from cugemm import __version__
from cugemm.errors import InputError, ModelError
from cugemm.graph.layers import Network
from cugemm.graph.model import Model
from cugemm.quantize import report
from cugemm.quantize.analysis import Analysis, analyse
from cugemm.quantize.assembly import Assembly
from cugemm.quantize.budgets import Outcome, by_drift, by_metric
from cugemm.quantize.calibration import Calibration, calibrate
from cugemm.quantize.config import Config, Precision
from cugemm.quantize.groups import scale_groups
from cugemm.quantize.options import Options
from cugemm.quantize.passes import Passes
from cugemm.quantize.precision import Offer, choices, price_of
from cugemm.quantize.progress import progress_bar
from cugemm.quantize.report import Ranked
from cugemm.tasks.labelled import open_labelled
from cugemm.tasks.samples import Samples, evenly_spread

# By default, as many samples as take so many multiply-adds, between these numbers.
_CALIBRATION, _MOST_SAMPLES = (6e10, 128), 1024
_MOST_HELD_OUT = 256
_HELD_OUT_SHARE = 8  # of a small source, one sample in so many is kept for the verdict


@dataclass(frozen=True, eq=False)
class Quantization:
    model: Model  # integer
    network: Network  # the same layers and grids, with the weights from before their rounding
    groups: tuple[tuple[str, ...], ...]  # tensors that share a grid, or together have none
    ranking: tuple[Ranked, ...]
    used: tuple[int, ...]  # the samples that calibrated it
    held_out: tuple[int, ...]  # some that did not
    skipped: tuple[str, ...]  # why, for each picture that could not be read
    unseen: tuple[int, ...]  # the classes that appear in none of the samples used
    misses_max_drop: bool
    lines: tuple[str, ...]  # what was done, for the user


def split_samples(count: int, max_samples: int) -> tuple[list[int], list[int]]:
    """The indices to calibrate on, and others for the verdict. Both span the whole source."""
    spare = min(max(count - max_samples, count // _HELD_OUT_SHARE), _MOST_HELD_OUT)
    chosen = evenly_spread(count, max_samples + spare)
    held_out = {chosen[at] for at in evenly_spread(len(chosen), spare)}
    return [index for index in chosen if index not in held_out], sorted(held_out)


def _choices(
    passes: Passes, analysis: Analysis, assembly: Assembly, options: Options
) -> list[Offer]:
    free = [each for each in analysis.ranges if each.group not in assembly.pinned]
    if options.symmetric and Precision.INT8 not in assembly.pinned.values():
        free.remove(min(free, key=lambda each: each.drift))  # or nothing would be quantized
    prices = (price_of(each.group, passes.shapes, options.symmetric) for each in free)
    return choices(
        [Offer(price, x.drift, frozenset([x.group])) for x, price in zip(free, prices, strict=True)]
    )


def _with_provenance(model: Model, options: Options, samples: int) -> Model:
    """No path and no date, so that the same inputs give the same file."""
    provenance: dict[str, object] = {"cugemm": __version__}
    for source in model.files[:1]:
        with source.open("rb") as file:
            provenance["source_sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
    weights = "per-tensor" if options.per_tensor else "per-channel"
    provenance |= {"method": options.method, "weights": weights, "samples": samples}
    return replace(model, metadata=replace(model.metadata, provenance=provenance))


def _unseen(model: Model, found: Calibration) -> tuple[int, ...]:
    seen = frozenset[int]().union(*(focus.classes for focus in found.focuses.values()))
    return tuple(class_id for class_id in range(len(model.names)) if class_id not in seen)


def quantize_model(
    model: Model, samples: Samples, options: Options, *, progress: bool = False
) -> Quantization:
    """Calibrate a float model, choose its precisions and round it."""
    model = replace(model, network=model.network.with_float_weights())
    asked = Config(rules=options.rules).precisions(model)
    if not scale_groups(model.network):
        raise ModelError("The model has no Conv or Gemm to quantize. Run it as it is.")
    with ExitStack() as stack:
        labelled = None
        if options.data is not None:
            labelled = stack.enter_context(open_labelled(options.data, model, options.split))
        passes = Passes(model, samples, stack.enter_context(progress_bar(progress)))
        limit = options.max_samples or len(passes.affordable(range(_MOST_SAMPLES), *_CALIBRATION))
        indices, held_out = split_samples(samples.count, limit)
        found = calibrate(passes, indices)
        analysis = analyse(passes, found, options)
        assembly = Assembly(analysis, found.patches, asked, options)
        if all(assembly.pinned.get(each.group) == Precision.FLOAT for each in analysis.ranges):
            raise InputError("The config leaves every layer in float. Run the model as it is.")
        offers = _choices(passes, analysis, assembly, options)
        outcome: Outcome
        if labelled is None or options.max_drop is None:
            outcome = by_drift(passes, found.focuses, offers, assembly.network)
        else:
            outcome = by_metric(passes, labelled, options.max_drop, offers, assembly.network)
        network = assembly.network(outcome.promoted)
    ranking = report.ranking(analysis, assembly, outcome.promoted)
    lines = [
        *report.calibration_lines(model, samples, found, analysis, options),
        *report.precision_lines(network, ranking, asked),
        outcome.line,
    ]
    return Quantization(
        model=_with_provenance(replace(model, network=network), options, len(found.focuses)),
        network=assembly.unrounded(outcome.promoted),
        groups=tuple(each.group.tensors for each in analysis.ranges),
        ranking=ranking,
        used=tuple(found.focuses),
        held_out=tuple(held_out),
        skipped=tuple(found.skipped),
        unseen=_unseen(model, found),
        misses_max_drop=outcome.is_over,
        lines=tuple(lines),
    )
