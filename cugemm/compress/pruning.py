"""Structured pruning: cutting in steps, with training between them. Only that needs torch."""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cugemm.compress.channels import Coupling, couple
from cugemm.compress.comparison import training_samples
from cugemm.compress.costs import Costs
from cugemm.compress.cutting import bypass, cut
from cugemm.compress.data import TrainingData
from cugemm.compress.ranking import rank
from cugemm.compress.sensitivity import assumed_sensitivity, measure_moments, measure_sensitivity
from cugemm.compress.settings import Outcome, Settings, Watcher
from cugemm.compress.widths import Widths, choose_widths
from cugemm.errors import CugemmError, InputError, ModelError
from cugemm.files import atomic_write
from cugemm.graph import layers
from cugemm.graph.model import Model
from cugemm.quantize.passes import Passes

_LAST_STEP_SHARE = 0.6  # of the training; the earlier steps' results are cut again
_LEAST_SECONDS = 0.1


class PruningWatcher(Watcher):
    def stage(self, label: str, total: int) -> Callable[[], None]:
        """A pass over samples begins. Gives what to call after each."""
        return lambda: None

    def has_cut(self, step: int, steps: int, model: Model) -> None:
        """The step's training comes next. Steps count from 1."""


_SILENT = PruningWatcher()


@dataclass(frozen=True, eq=False)
class Pruned:
    model: Model
    recoveries: tuple[Outcome, ...]  # of each step; none without training


def check_prunable(model: Model, ratio: float) -> None:
    if not 0 < ratio < 1:
        raise InputError(
            f"The ratio is the share of parameters to remove, above 0 and below 1, not {ratio:g}. "
            "Give 0.4 for 40%."
        )
    if model.is_quantized:
        raise ModelError("This model is already quantized. Prune its float form, then quantize.")
    if not any(isinstance(layer, layers.Conv) for layer in model.network.layers):
        raise ModelError("This model has no convolution or matrix product, so nothing to prune.")


def _coupling(model: Model) -> Coupling:
    return couple(model.network, model.tensor_shapes)


def plan_steps(
    model: Model,
    ratio: float,
    data: TrainingData | None = None,
    watcher: PruningWatcher = _SILENT,
) -> list[Widths]:
    """The width of every group of channels after each step."""
    check_prunable(model, ratio)
    model = replace(model, network=model.network.with_float_weights())
    coupling = _coupling(model)
    rankings, costs = rank(model.network, coupling), Costs(model, coupling)
    # Also with data: a ratio that is out of reach is refused before anything is measured.
    steps = choose_widths(rankings, assumed_sensitivity(rankings), costs, ratio)
    if data is None:
        return steps
    passes = Passes(model, training_samples(data), watcher)
    sensitivity = measure_sensitivity(passes, coupling, rankings)
    return choose_widths(rankings, sensitivity, costs, ratio)


def narrow(
    model: Model,
    widths: Widths,
    data: TrainingData | None = None,
    watcher: PruningWatcher = _SILENT,
) -> Model:
    """Remove each group's weakest channels. With data, those that stay stand in for them."""
    model = replace(model, network=model.network.with_float_weights())
    network, coupling = model.network, _coupling(model)
    rankings = rank(network, coupling)
    kept = coupling.kept(np.concatenate([rankings[x].units[: -widths[x]] for x in widths]))
    if data is not None:
        moments = measure_moments(Passes(model, training_samples(data), watcher))
        network = bypass(network, kept, moments)
    return replace(model, network=cut(network, kept))


def _run_key(model: Model, ratio: float, data: TrainingData) -> str:
    digest = hashlib.sha256(repr((ratio, data.stored.shape)).encode())
    for layer in model.network.layers:
        if isinstance(layer, layers.Conv):
            digest.update(layer.weights.tobytes())
    return digest.hexdigest()


def _read_steps(path: Path, key: str) -> list[Widths]:
    try:
        stored = json.loads(path.read_bytes())
        is_ours, steps = stored["key"] == key, stored["steps"]
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{path}: not a readable checkpoint. Delete it to start again.") from None
    if not is_ours:
        raise InputError(
            f"{path} is from a run with another model, other data or another ratio. "
            "Repeat that run's command, or delete the file to start again."
        )
    return steps


def _step_checkpoint(path: Path, step: int) -> Path:
    return path.with_name(f"{path.name}.step{step + 1}")


def remove_checkpoints(path: Path) -> None:
    """Call this once the result is saved."""
    step = 0
    while (each := _step_checkpoint(path, step)).exists():
        each.unlink()
        step += 1
    path.unlink(missing_ok=True)


def _resumable_steps(
    model: Model, ratio: float, data: TrainingData, settings: Settings, watcher: PruningWatcher
) -> list[Widths]:
    path, key = settings.checkpoint, _run_key(model, ratio, data)
    if path and settings.resumes():
        return _read_steps(path, key)
    steps = plan_steps(model, ratio, data, watcher)
    if path:
        remove_checkpoints(path)
        with atomic_write(path) as file:
            file.write(json.dumps({"key": key, "steps": steps}).encode())
    return steps


def cut_and_recover(
    model: Model,
    steps: Sequence[Widths],
    data: TrainingData,
    settings: Settings,
    *,
    distil: bool = True,
    watcher: PruningWatcher = _SILENT,
) -> Pruned:
    """The steps share the settings' epochs and seconds. The teacher is `model` itself."""
    from cugemm.compress.training import finetune

    teacher = model if distil else None
    earlier = len(steps) - 1
    shares = [(1 - _LAST_STEP_SHARE) / max(earlier, 1)] * earlier
    shares.append(1 - sum(shares))
    started, outcomes = time.monotonic(), []
    for step, (widths, share) in enumerate(zip(steps, shares, strict=True)):
        model = narrow(model, widths, data, watcher)
        watcher.has_cut(step + 1, len(steps), model)
        left = settings.seconds and settings.seconds - (time.monotonic() - started)
        own = replace(
            settings,
            epochs=settings.epochs and settings.epochs * share,
            seconds=left and max(left * share / sum(shares[step:]), _LEAST_SECONDS),
            seed=settings.seed * len(steps) + step,
            checks=settings.checks if step == earlier else 1,
            checkpoint=settings.checkpoint and _step_checkpoint(settings.checkpoint, step),
        )
        outcomes.append(finetune(model, data, own, teacher, watcher=watcher))
        model = outcomes[-1].model
        if outcomes[-1].diverged:
            if settings.checkpoint:
                remove_checkpoints(settings.checkpoint)
            raise CugemmError(
                f"The training diverged in step {step + 1}, so there is no pruned model. "
                "Try a lower --lr."
            )
    return Pruned(model, tuple(outcomes))


def prune(
    model: Model,
    ratio: float,
    data: TrainingData | None = None,
    settings: Settings | None = None,
    *,
    distil: bool = True,
    watcher: PruningWatcher = _SILENT,
) -> Pruned:
    """Remove at least `ratio` of the parameters. With no `settings`, nothing is trained."""
    check_prunable(model, ratio)
    if settings is None:
        widths = plan_steps(model, ratio, data, watcher)[-1]
        return Pruned(narrow(model, widths, data, watcher), ())
    if data is None or not (distil or data.labelled):
        raise InputError("Recovery needs data, and labels too unless the unpruned model teaches.")
    steps = _resumable_steps(model, ratio, data, settings, watcher)
    return cut_and_recover(model, steps, data, settings, distil=distil, watcher=watcher)
