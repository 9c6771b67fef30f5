"""`cugemm prune`."""

from collections.abc import Callable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

import click

from cugemm.cli import training
from cugemm.cli.options import PATH, preprocessing_options
from cugemm.cli.scores import score_rows
from cugemm.cli.terminal import notice, say, say_table
from cugemm.compress import comparison
from cugemm.compress.costs import count_parameters
from cugemm.compress.data import TrainingData
from cugemm.compress.pruning import PruningWatcher, check_prunable, remove_checkpoints
from cugemm.compress.pruning import prune as prune_model
from cugemm.errors import InputError
from cugemm.graph.model import Model, load_model
from cugemm.graph.preprocessing import describe_input
from cugemm.tasks.overrides import override

_LEAST_SPEED_UP = 1.05  # Less is within the timing's noise.
_LARGE_DROP = 0.05


class _Reporter(training.Reporter, PruningWatcher):
    def __init__(self, reporter: training.Reporter, model: Model) -> None:
        super().__init__(reporter.bar, reporter.task)
        self._parameters = count_parameters(model)

    def stage(self, label: str, total: int) -> Callable[[], None]:
        self.bar.reset(self.task, total=total, description=label)
        return lambda: self.bar.advance(self.task)

    def has_cut(self, step: int, steps: int, model: Model) -> None:
        share = 1 - count_parameters(model) / self._parameters
        self.bar.console.print(
            f"Step {step} of {steps}: {share:.0%} of the parameters are removed.", highlight=False
        )
        self.stage("Recovering", 1)


def _check_data(
    model: Model, source: Path | None, options: training.TrainingOptions, distill: bool
) -> bool:
    """Whether the run trains."""
    if source is None and (options.epochs or options.minutes or not distill):
        raise InputError("Recovery needs data. Add --data, or give --epochs 0 to only cut.")
    if source is not None and len(model.inputs) != 1:
        raise InputError("--data is for models with one input. Leave it out to only cut.")
    return source is not None and options.epochs != 0


def _cost_rows(models: list[Model], seconds: dict[str, list[float]]) -> Iterator[list[str]]:
    for label, count in (("Parameters", count_parameters), ("MACs", attrgetter("macs"))):
        before, after = map(count, models)
        yield [label, f"{before:,}", f"{after:,}", f"{after / before - 1:+.1%}"]
    for kernel, (slow, fast) in seconds.items():
        times = [
            f"{1000 * each:.3g}" if each < 0.1 else f"{1000 * each:.0f}" for each in (slow, fast)
        ]
        yield [f"Latency, {kernel} (ms)", *times, f"{slow / fast:.2f}x"]


def _report(models: list[Model], source: Path | None, data: TrainingData | None) -> None:
    seconds = comparison.latencies(models, data)
    accuracy = comparison.accuracy(models, source, data) if source and data else None
    scores = score_rows(accuracy) if accuracy else []
    say_table(["", "Before", "After", "Change"], [*_cost_rows(models, seconds), *scores])
    say("Latency is for one sample on one CPU thread; for INT8, after a quick quantization.")
    if accuracy is None:
        say("Accuracy is not measured, and a cut without --data usually loses much of it.")
    else:
        say(f"Accuracy is on {accuracy.where}.")
        before, after = accuracy.rows[0].values
        if before is not None and after is not None and after < before - _LARGE_DROP:
            say("Much accuracy is lost. Train for more --epochs, or give a lower --ratio.")
    slow, fast = list(seconds.values())[-1]
    if slow / fast < _LEAST_SPEED_UP:
        say("No gain in speed: the pruned model is smaller, but not measurably faster in INT8.")


@click.command(short_help="Remove a share of a float model's filters, and recover its accuracy.")
@click.argument("model_path", type=PATH, metavar="MODEL")
@click.option(
    "--ratio",
    type=float,
    required=True,
    metavar="R",
    help="The share of the parameters to remove, such as 0.4.",
)
@click.option(
    "--data",
    "source",
    type=PATH,
    metavar="DATA",
    help="Training data, with or without labels. Without it, or with --epochs 0, the model is "
    "only cut.",
)
@training.output_option("pruned")
@click.option(
    "--distill/--no-distill",
    default=True,
    help="Whether the unpruned model teaches, as it does by default, or the labels alone.",
)
@training.training_options
@preprocessing_options
def prune(
    model_path: Path,
    ratio: float,
    source: Path | None,
    output: Path | None,
    distill: bool,
    overrides: dict[str, Any],
    **others: Any,
) -> None:
    """Remove whole filters from a float model in steps, with training between them."""
    options = training.TrainingOptions(**others)
    model = options.sized(override(load_model(model_path), **overrides))
    output = training.checked_output(output, "pruned", model)
    check_prunable(model, ratio)
    settings = data = None
    if _check_data(model, source, options, distill):
        settings = options.start(output)
        from cugemm.compress.module import check_trainable

        check_trainable(model)
    if source is not None:
        notice(describe_input(model))
        data = training.read_data(source, model)
    with training.reporting(settings, "Pruning") as reporter:
        watcher = _Reporter(reporter, model)
        pruned = prune_model(model, ratio, data, settings, distil=distill, watcher=watcher)
    training.save_model(pruned.model, output)
    if settings and settings.checkpoint:
        remove_checkpoints(settings.checkpoint)
    _report([model, load_model(output)], source, data)
