"""The sources of `run`, and where the results of each go."""

import time
from collections.abc import Sequence
from pathlib import Path

import click

from cugemm.cli.outputs import (
    Found,
    Inputs,
    Targets,
    label_outputs,
    labelled_outputs,
    names_a_file,
)
from cugemm.cli.terminal import notice
from cugemm.errors import InputError
from cugemm.graph.model import Model
from cugemm.tasks.addresses import is_address, is_camera
from cugemm.tasks.finding import find_pictures
from cugemm.tasks.samples import ARRAY_SUFFIXES


def holds_arrays(found: Found) -> bool:
    return found.path.suffix.lower() in ARRAY_SUFFIXES


def live_source(sources: Sequence[str]) -> str | None:
    if not any(is_address(each) or is_camera(each) for each in sources):
        return None
    if len(sources) > 1:
        raise click.UsageError(
            "A stream or camera must be the only SOURCE. Run a command for each."
        )
    return sources[0]


def find_files(sources: Sequence[str]) -> tuple[list[Found], int]:
    """The files, and how many sources had none."""
    files: dict[Path, Found] = {}
    failures = 0
    for source in map(Path, sources):
        if source.suffix.lower() == ".onnx":  # or the default model would answer in its place
            raise click.UsageError(f"{source} is a model, not a SOURCE. Give it as -m {source}.")
        try:
            for path in find_pictures(source):
                files.setdefault(path, Found(path, path.relative_to(source).parent))
        except InputError as error:
            notice(f"Error: {error}")
            failures += 1
    return list(files.values()), failures


def targets_for(
    model: Model,
    files: Sequence[Found],
    output: str | None,
    yolo: Path | None,
    inputs: Inputs,
    by_default: bool,
) -> list[Targets]:
    """Where each file's labelled copy or tensors, and its YOLO text, go."""
    drawn = [each for each in files if model.predicts_on_pictures and not holds_arrays(each)]
    if yolo and len(drawn) < len(files):
        raise InputError("--yolo labels pictures and videos, not arrays. Use --json or --csv.")
    if output and len(drawn) < len(files):
        if any(each.is_video for each in files) and model.task == "raw":
            raise InputError(f"-o {output}: this model has nothing to draw on a video. Use --json.")
        if len(files) > 1 or Path(output).suffix.lower() != ".npz":
            raise InputError(
                f"-o {output}: there is no picture to label, only output tensors. "
                "Give one source, and a name that ends in .npz."
            )
        inputs.check_output(Path(output), [".npz"])
        return [Targets(Path(output))]
    copies, labels = {}, {}
    if output or by_default:
        copies = dict(zip(drawn, labelled_outputs(drawn, output, inputs), strict=True))
    if yolo:
        labels = dict(zip(drawn, label_outputs(drawn, yolo, inputs), strict=True))
    return [Targets(copies.get(each), labels.get(each)) for each in files]


def recording_target(model: Model, output: str | None, inputs: Inputs) -> Path | None:
    """A stream cannot be run again, so no earlier recording is replaced."""
    if output is None:
        return None
    named = Found(Path(time.strftime("stream_%Y%m%d_%H%M%S.mp4")), Path())
    ((path, _),) = targets_for(model, [named], output, None, inputs, by_default=False)
    if path and path.exists():
        way_out = "Give a new name, or a folder." if names_a_file(output) else "Try again."
        raise InputError(f"{path} exists, and a recording is never overwritten. {way_out}")
    return path
