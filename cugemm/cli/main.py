"""The entry points, and how every command ends."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

import click

from cugemm import __version__
from cugemm.cli.terminal import describe, notice
from cugemm.errors import CugemmError
from cugemm.heap import keep_freed_memory

# Each command's module and function. Only the one in use is imported.
_COMMANDS = {
    "run": "run",
    "quantize": "quantize",
    "eval": "evaluate",
    "prune": "prune",
    "finetune": "finetune",
    "distill": "distill",
    "qat": "qat",
    "compare": "compare",
    "selftest": "selftest",
    "sweep": "sweep",
    "bench": "bench",
    "doctor": "doctor",
}
_SETTINGS: dict[str, Any] = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
_INTERRUPTED = 130


def _command(name: str) -> click.Command:
    # Searching the modules for garbage, as they load and at exit, is a third of a short run.
    atexit.register(gc.freeze)
    gc.disable()
    try:
        return getattr(import_module(f"cugemm.cli.{_COMMANDS[name]}"), _COMMANDS[name])
    finally:
        gc.freeze()
        gc.enable()


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _command(cmd_name) if cmd_name in _COMMANDS else None


@click.group(cls=_Commands, invoke_without_command=True, subcommand_metavar="COMMAND [ARGS]...")
@click.version_option(__version__)
@click.pass_context
def cugemm(context: click.Context) -> None:
    """Quantize CNNs to INT8 and run them, with the same bytes on every CPU and GPU."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """The `cugemm` command."""
    sys.exit(_exit_status("cugemm", arguments))


def run_main(arguments: Sequence[str] | None = None) -> NoReturn:
    """The `cugemm-run` command."""
    sys.exit(_exit_status("cugemm-run", arguments))


def _exit_status(program: str, arguments: Sequence[str] | None) -> int:
    """Run the command. Whatever a user can cause ends in one line, with no traceback."""
    try:
        _prepare_process()
        command = _command("run") if program == "cugemm-run" else cugemm
        # Click itself ends quietly on a broken pipe.
        return command.main(arguments, program, standalone_mode=False, **_SETTINGS) or 0
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        hint = f" See `{context.command_path} --help`." if context else ""
        notice(f"Error: {error.format_message()}{hint}")
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        notice("Interrupted.")
        return _INTERRUPTED
    except (CugemmError, OSError, MemoryError) as error:
        notice(f"Error: {describe(error)}")
        _drop_unwritable_output()
        return 1


def _prepare_process() -> None:
    import warnings

    from PIL import Image

    keep_freed_memory()
    # The picture loader has its own limit, and errors for what matters in a picture.
    Image.MAX_IMAGE_PIXELS = None
    warnings.filterwarnings("ignore", module="PIL")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")


def _drop_unwritable_output() -> None:
    """Python flushes standard output again as it exits, and would report a full disk twice."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
