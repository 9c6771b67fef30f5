"""`cugemm doctor`."""

import platform
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict
from functools import partial
from importlib import import_module

import click

from cugemm.cli.options import json_option
from cugemm.cli.outputs import check_folder
from cugemm.cli.terminal import notice, say, say_json
from cugemm.errors import CugemmError, InputError
from cugemm.files import cache_folder
from cugemm.kernels.cpu import isa
from cugemm.runtime import nvml
from cugemm.runtime.backends import AUTO_INT8, CUDA_INT8_KERNELS, is_cuda, open_backend
from cugemm.runtime.cpu.threads import usable_cores
from cugemm.runtime.cuda import probe
from cugemm.runtime.cuda.probe import Finding
from cugemm.runtime.selftest import cases, mismatch


@click.command(short_help="Say which kernels run here, and how to get the others.")
@json_option
def doctor(as_json: bool) -> None:
    """Report on the GPU, CuPy, NVRTC and the CPU, and on which kernels run here.

    The exit status is 1 only if no fast kernel does.
    """
    findings = {finding.subject: finding for finding in _findings()}
    chosen = next((name for name in AUTO_INT8 if findings[name].ok), None)
    if as_json:
        say_json({"findings": [asdict(each) for each in findings.values()], "auto": chosen})
    else:
        first_with: dict[str, str] = {}
        for subject, finding in findings.items():
            cause = subject if finding.ok else first_with.setdefault(finding.text, subject)
            text = finding.text if cause == subject else f"See {cause}."
            say(f"{subject:16} {'ok' if finding.ok else 'no':3} {text}")
        if chosen:
            say()
            say(f"For an INT8 model, auto runs {chosen}.")
    if not chosen:
        notice("Error: no fast kernel runs here. Fix the cpu-int8 line, or use --kernel reference.")
        raise click.exceptions.Exit(1)


def machine_findings() -> Iterator[Finding]:
    """Those that compile nothing."""
    yield _checked("software", _software)
    yield _checked("cache", _cache)
    yield _checked("CPU", _cpu)
    yield from probe.findings()
    yield _checked("NVML", nvml.describe)


def _findings() -> Iterator[Finding]:
    yield from machine_findings()
    for name in (*CUDA_INT8_KERNELS, "cuda-fp32", "cpu-int8"):
        yield _checked(name, partial(_kernel, name))


def _checked(subject: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, check(), ok=True)
    except CugemmError as error:
        return Finding(subject, str(error), ok=False)


def _software() -> str:
    names = ("cugemm", "numpy", "llvmlite", "onnx")
    versions = ", ".join(f"{name} {import_module(name).__version__}" for name in names)
    return f"{versions}; Python {platform.python_version()} on {platform.system()}"


def _cache() -> str:
    try:
        check_folder(cache_folder())
    except InputError:
        raise InputError(
            f"{cache_folder()} cannot be written to, so each start compiles the CPU kernels. "
            "Set CUGEMM_CACHE_DIR to a writable folder."
        ) from None
    return str(cache_folder())


def _cpu() -> str:
    usable = (each for each in isa.INSTRUCTION_SETS.values() if not each.missing_features())
    kernels = ", ".join(f"{each.name}-int8" for each in usable)
    cores = usable_cores()
    return f"{isa.host_architecture()}, {cores} usable core{'s' * (cores > 1)}; suits {kernels}"


def _kernel(name: str) -> str:
    with closing(open_backend(name)) as backend:
        if is_cuda(name):  # Opening it has run its first-use guard.
            return "runs"
        for case in cases(quick=True):
            if fault := mismatch(backend, case):
                raise CugemmError(f"{backend.name} is wrong: {fault}. Run `cugemm selftest`.")
        return f"runs, as {backend.name}"
