"""What the commands that train share: options, progress, and how a run ends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import Progress, TaskID

from cugemm.cli.options import PATH, imgsz_option, threads_option
from cugemm.cli.outputs import Inputs, writing
from cugemm.cli.terminal import notice, say
from cugemm.compress import require_torch
from cugemm.compress.data import TrainingData, open_training_data
from cugemm.compress.settings import Check, Outcome, Settings, Watcher
from cugemm.errors import CugemmError, InputError
from cugemm.files import atomic_write
from cugemm.graph.export import to_onnx
from cugemm.graph.model import Model, load_model
from cugemm.tasks.overrides import override

DEFAULT_EPOCHS = 10
POSITIVE = click.FloatRange(min=0, min_open=True)

_OPTIONS = (
    click.option(
        "--epochs",
        type=click.FloatRange(min=0),
        metavar="N",
        help=f"Passes over the data; may be a fraction. The default is {DEFAULT_EPOCHS}, or as "
        "many as --minutes allows.",
    ),
    click.option(
        "--minutes",
        type=POSITIVE,
        metavar="M",
        help="Train for this long at most. The learning rate's schedule follows the clock.",
    ),
    click.option("--lr", type=POSITIVE, metavar="RATE", help="Adam's peak learning rate."),
    click.option(
        "--batch",
        type=click.IntRange(min=1),
        metavar="N",
        help="Samples per step. The default suits the input's size and the device.",
    ),
    click.option("--seed", type=click.IntRange(0, 2**32), default=0, metavar="N"),
    click.option(
        "--device", default="auto", metavar="NAME", help="cpu, cuda or cuda:N. A GPU by default."
    ),
    click.option(
        "--bf16/--no-bf16", default=None, help="bfloat16 arithmetic: on by default on GPUs with it."
    ),
    threads_option,
    imgsz_option,
    click.option("--resume", is_flag=True, help="Go on from an interrupted run's checkpoint."),
)


def training_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that are the fields of TrainingOptions."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@dataclass(frozen=True)
class TrainingOptions:
    epochs: float | None
    minutes: float | None
    lr: float | None
    batch: int | None
    seed: int
    device: str
    bf16: bool | None
    threads: int | None
    imgsz: tuple[int, int] | None
    resume: bool

    def sized(self, model: Model) -> Model:
        return model.at([port.shape for port in model.inputs_at(self.imgsz)])

    def start(self, output: Path, **more: Any) -> Settings:
        """Set torch up, and refuse what cannot work before any data is read."""
        settings = Settings(
            epochs=DEFAULT_EPOCHS if self.epochs is None and not self.minutes else self.epochs,
            seconds=self.minutes and 60 * self.minutes,
            rate=self.lr,
            batch=self.batch,
            seed=self.seed,
            device=self.device,
            half=self.bf16,
            checkpoint=output.with_name(f"{output.name}.checkpoint"),
            resume=self.resume,
            **more,
        )
        if not settings.resumes() and self.resume:
            notice(f"There is no {settings.checkpoint}, so the run starts from the beginning.")
        require_torch()
        import torch

        from cugemm.compress.feed import choose_device

        choose_device(self.device)
        if self.threads:
            torch.set_num_threads(self.threads)
        return settings


def output_option(mark: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    text = f"The file to write. The default is NAME.{mark}.onnx beside the model."
    return click.option("-o", "--output", type=PATH, help=text)


keep_trained_option = click.option(
    "--keep-trained",
    is_flag=True,
    help="Write the best trained weights even if the starting ones score better.",
)


def checked_output(output: Path | None, mark: str, *models: Model) -> Path:
    source = models[0].files[0]
    output = output or source.with_name(f"{source.stem}.{mark}.onnx")
    Inputs(file for model in models for file in model.files).check_output(output, [".onnx"])
    if output.suffix.lower() != ".onnx":
        raise InputError(f"-o {output} does not name a model file. Give a name that ends in .onnx.")
    return output


def read_teacher(path: Path, overrides: dict[str, Any]) -> Model:
    """A teacher whose file does not state its preprocessing takes the one given for the student."""
    teacher = load_model(path)
    if (how := teacher.metadata.preprocessing) is None or how.is_assumed:
        return override(teacher, **{**overrides, "names": None})
    return teacher


def read_data(source: Path, model: Model, *, use_labels: bool = True) -> TrainingData:
    with Console(stderr=True).status("Reading the data"):
        data = open_training_data(source, model, use_labels=use_labels)
    notice(
        f"Training on {len(data.training)} {data.samples.noun} "
        f"{'with' if data.labelled else 'without'} labels; {len(data.held_out)} more are held out."
    )
    return data


class Reporter(Watcher):
    """A bar on a terminal, and a line for each check anywhere."""

    def __init__(self, bar: Progress, task: TaskID) -> None:
        self.bar, self.task = bar, task

    def advanced(self, progress: float) -> None:
        self.bar.update(self.task, completed=progress)

    def checked(self, check: Check) -> None:
        self.bar.console.print(str(check), markup=False, highlight=False, soft_wrap=True)


@contextmanager
def reporting(settings: Settings | None, label: str = "Training") -> Iterator[Reporter]:
    console = Console(stderr=True)
    try:
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            yield Reporter(bar, bar.add_task(label, total=1))
    except KeyboardInterrupt:
        if settings and settings.checkpoint and settings.checkpoint.exists():
            notice("To go on from the last checkpoint, repeat the command with --resume.")
        raise


def save_model(model: Model, output: Path, *, signed: bool = False) -> None:
    content = to_onnx(model, signed=signed).SerializeToString()
    with writing(output), atomic_write(output) as file:
        file.write(content)
    say(f"Wrote {output}: {len(content) / 1e6:.2f} MB")


def conclude(outcome: Outcome, settings: Settings, output: Path) -> None:
    """Write the result, unless the run gained nothing and would replace a file."""
    assert settings.checkpoint
    before, best = outcome.before, outcome.best
    is_trained = outcome.improved or (best != before and not settings.must_improve)
    if not is_trained and (outcome.diverged or output.exists()):
        settings.checkpoint.unlink(missing_ok=True)
        cause = "diverged" if outcome.diverged else "did not beat the starting weights"
        raise CugemmError(f"The training {cause}, so {output} was not written. Try a lower --lr.")
    say(
        f"Held out, {best.metric}: {before.value:.4f} before, {best.value:.4f} after "
        f"(loss {before.loss:.4f}, {best.loss:.4f})."
    )
    if outcome.diverged:
        say("The training diverged. These are its best weights from before; try a lower --lr.")
    elif not is_trained:
        say(
            "No gain: the starting weights scored best, and are kept. "
            "Try a lower --lr, more --epochs, or --keep-trained."
        )
    save_model(outcome.model, output)
    settings.checkpoint.unlink(missing_ok=True)
