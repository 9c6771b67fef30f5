"""`cugemm selftest`."""

from collections.abc import Sequence
from contextlib import closing

import click

from cugemm.cli.options import threads_option
from cugemm.cli.terminal import notice, say, with_progress
from cugemm.errors import DeviceError, KernelBuildError, KernelUnavailableError
from cugemm.runtime.backends import CPU_INT8_KERNELS, CUDA_INT8_KERNELS, open_backend
from cugemm.runtime.cpu import CpuBackend
from cugemm.runtime.selftest import Case, every_case, mismatch

_KERNELS = (*CUDA_INT8_KERNELS, *CPU_INT8_KERNELS)
_MOST_FAULTS_SHOWN = 5


@click.command(short_help="Check the kernels against the reference, byte for byte.")
@click.option(
    "--kernel",
    "named",
    type=click.Choice(("cpu-int8", *_KERNELS)),
    multiple=True,
    metavar="NAME",
    help="Test only this INT8 kernel, and fail if it cannot run here. May be repeated.",
)
@threads_option
def selftest(named: tuple[str, ...], threads: int | None) -> None:
    """Check every INT8 kernel that runs here against the reference, byte for byte."""
    all_cases = list(every_case())
    failed = []
    for name in named or _KERNELS:
        try:
            faults = _faults(name, threads, all_cases)
        except KernelUnavailableError as error:
            if named:
                raise
            say(f"{name:16} unavailable: {error}")
            continue
        if not faults:
            say(f"{name:16} ok: {len(all_cases)} cases match the reference")
            continue
        failed.append(name)
        say(f"{name:16} FAILED")
        for fault in faults[:_MOST_FAULTS_SHOWN]:
            say(f"  {fault}")
        if len(faults) > _MOST_FAULTS_SHOWN:
            say(f"  and {len(faults) - _MOST_FAULTS_SHOWN} more cases")
    if failed:
        notice(
            f"Error: {', '.join(failed)} failed the self-test. "
            "Use another --kernel, and report this output."
        )
        raise click.exceptions.Exit(1)


def _faults(name: str, threads: int | None, all_cases: Sequence[Case]) -> list[str]:
    try:
        with closing(open_backend(name, threads)) as backend:
            if isinstance(backend, CpuBackend):
                backend.prebuild(case.plan for case in all_cases)
            shown = with_progress(all_cases, len(all_cases), name)
            return [fault for case in shown if (fault := mismatch(backend, case))]
    except (DeviceError, KernelBuildError) as error:  # A GPU's first-use guard raises the former.
        return [str(error)]
