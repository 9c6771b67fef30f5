"""Accuracy budgets. Each judges a choice of precisions by running it on the integer kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from cugemm.errors import InputError
from cugemm.graph.layers import Network
from cugemm.graph.model import Model
from cugemm.quantize.focus import Focus
from cugemm.quantize.options import FLOAT_KERNEL, INT8_KERNEL
from cugemm.quantize.passes import Passes
from cugemm.quantize.precision import Offer, Promoted, cheapest
from cugemm.runtime.backends import Engine
from cugemm.session import Session
from cugemm.tasks.evaluation import evaluate
from cugemm.tasks.labelled import Labelled

_TRIALS = (1e11, 24)  # the multiply-adds of each measurement of drift, and its fewest samples
# For a margin, aim at this squared drift while that costs only this share of promoting everything.
_AIM, _CHEAP_SHARE = 0.5, 0.02
# A sensor's windows lie near a tie for minutes on end, so there the aim is lower. It is pursued
# for up to this many multiply-adds, which take under a microsecond.
_SERIES_AIM, _FREE_PRICE = 0.05, 2e5
# If it costs this share, the weights may have used up the budget. Activations then get this much
# of it on top, and this times the weights' drift.
_DEAR_SHARE, _LEFT_OVER, _OVERRUN = 0.25, 0.5, 1.1


class Outcome(NamedTuple):
    promoted: Promoted
    line: str  # how it stands against the budget
    is_over: bool = False  # whether it misses a budget that the user set


def by_drift(
    passes: Passes,
    focuses: Mapping[int, Focus],
    offers: Sequence[Offer],
    network_for: Callable[[Promoted], Network],
) -> Outcome:
    indices = passes.affordable(list(focuses), *_TRIALS)
    ports, results = passes.model.inputs, tuple(dict.fromkeys(passes.model.network.results))
    samples = list(passes.results("Reading", indices, lambda _, sample: sample))
    weight = sum(focuses[index].weight for index in indices)

    @cache
    def squared_drift(promoted: Promoted) -> float:
        advance = passes.progress.stage("Choosing precisions", len(indices))
        network = replace(network_for(promoted), head=None, outputs={x: x for x in results})
        engine = Engine(replace(passes.model, network=network), INT8_KERNEL, None)
        program, total = engine.program(tuple(port.shape for port in ports)), 0.0
        for index, sample in zip(indices, samples, strict=True):
            outputs = program.run([sample[port.name][None] for port in ports])
            total += focuses[index].squared_change(dict(zip(results, outputs, strict=True)))
            advance()
        return total / weight

    def within(limit: float, among: Sequence[Offer]) -> Offer:
        return cheapest(among, lambda offer: squared_drift(offer.groups) <= limit)

    chosen, whole_price = within(1, offers), offers[-1].price
    if chosen.price > _DEAR_SHARE * whole_price:
        limit = max(1, _LEFT_OVER + _OVERRUN * squared_drift(offers[-1].groups))
        chosen = within(limit, offers[: offers.index(chosen) + 1])
    aim, spare = _AIM, _CHEAP_SHARE * whole_price
    if passes.model.task == "series":
        aim, spare = _SERIES_AIM, max(spare, _FREE_PRICE)
    if cheap := [offer for offer in offers if chosen.price <= offer.price <= spare]:
        chosen = min(chosen, within(aim, cheap), key=lambda offer: squared_drift(offer.groups))
    promoted = chosen.groups
    line = f"The answers drift by {squared_drift(promoted) ** 0.5:.0%} of the budget"
    if promoted:
        line += f"; with no promotion, by {squared_drift(frozenset()) ** 0.5:.0%}"
    return Outcome(promoted, line + ".")


def float_score(model: Model, labelled: Labelled) -> tuple[str, float]:
    """The name of the task's metric, and the float model's value."""
    with Session(model, FLOAT_KERNEL) as session:
        scores = evaluate(session, labelled)
    if scores.main is None:
        raise InputError("The data has no objects, so no drop can be measured. Give other --data.")
    return scores.metric, scores.main


def by_metric(
    passes: Passes,
    labelled: Labelled,
    max_drop: float,
    offers: Sequence[Offer],
    network_for: Callable[[Promoted], Network],
) -> Outcome:
    passes.progress.stage("Scoring the float model", 1)
    metric, wanted = float_score(passes.model, labelled)
    scores: dict[Promoted, float] = {}

    def suffices(promoted: Promoted) -> bool:
        if promoted not in scores:
            passes.progress.stage("Choosing precisions", 1)
            with Session(
                replace(passes.model, network=network_for(promoted)), INT8_KERNEL
            ) as session:
                scores[promoted] = evaluate(session, labelled).main or 0.0
        return wanted - scores[promoted] <= max_drop + 1e-12

    promoted = cheapest(offers, lambda offer: suffices(offer.groups)).groups
    if is_over := not suffices(promoted):
        promoted = max(scores, key=scores.__getitem__)
    line = (
        f"{metric} on {labelled.samples.count} {labelled.samples.noun}: {wanted:.4f} in float and "
        f"{scores[promoted]:.4f} quantized, {'beyond' if is_over else 'within'} the drop of "
        f"{max_drop:g}."
    )
    return Outcome(promoted, line, is_over)
