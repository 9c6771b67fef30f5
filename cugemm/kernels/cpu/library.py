"""Getting compiled kernels into this process: from the cache, or by building them.

A kernel is named `module.function`. Each is built and cached on its own, when a plan first needs
it, and kernels call one another by address.
"""

import hashlib
import marshal
import os
import re
import subprocess
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from cugemm.errors import KernelBuildError
from cugemm.files import cache_folder, read_cached, write_cached
from cugemm.kernels.cpu.isa import InstructionSet, target_machine, target_of
from cugemm.locks import ProcessLock

_PACKAGE = Path(__file__).parents[2]
_IMPORT = re.compile(rb"^from cugemm\.([\w.]+) import (\([^)]*|.*)", re.MULTILINE)
_lock = ProcessLock()
_addresses: dict[tuple[InstructionSet, str], int] = {}


def symbol_of(name: str) -> str:
    return f"cugemm_{name.replace('.', '_')}"


def load(isa: InstructionSet, names: Iterable[str]) -> dict[str, int]:
    """The kernels' addresses, which stay valid for good. The CPU must have the instruction set."""
    names = sorted(set(names))
    if any((isa, name) not in _addresses for name in names):
        with _lock.here():
            missing = [name for name in names if (isa, name) not in _addresses]
            for name, code in object_codes(isa, missing).items():
                engine = _engine(isa)
                engine.add_object_file(llvm.ObjectFileRef.from_data(code))
                engine.finalize_object()
                _addresses[isa, name] = engine.get_function_address(symbol_of(name))
    return {name: _addresses[isa, name] for name in names}


@cache
def _engine(isa: InstructionSet) -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(*target_of(isa)))


def object_codes(isa: InstructionSet, names: Iterable[str]) -> dict[str, bytes]:
    folder, target = cache_folder(), repr((isa, target_of(isa), llvmlite.__version__))
    paths = {
        name: folder / f"cpu-{isa.name}-{name}-{_build_key(target, name)}.bin" for name in names
    }
    codes = {name: code for name, path in paths.items() if (code := read_cached(path))}
    if missing := [name for name in paths if name not in codes]:
        codes.update(zip(missing, _build(isa, missing), strict=True))
        _check_sources(missing)
    try:
        for name in missing:
            write_cached(paths[name], codes[name])
    except OSError as error:
        _say_once(
            f"cannot keep the compiled kernels in {folder} ({error.strerror}), so each start "
            "compiles them. Set CUGEMM_CACHE_DIR to a writable folder."
        )
    return codes


@cache
def _say_once(notice: str) -> None:
    print(f"cugemm: {notice}", file=sys.stderr)


@cache
def _read(path: Path) -> tuple[bytes, list[Path]]:
    """A source file's digest, and the modules of this package that it imports from."""
    text, imported = path.read_bytes(), []
    for module, names in _IMPORT.findall(text):
        place = _PACKAGE.joinpath(*module.decode().split("."))
        inside = [place / name for name in re.findall(r"\w+", names.decode())]
        imported += [stem.with_suffix(".py") for stem in (inside if place.is_dir() else [place])]
    return hashlib.sha256(text).digest(), imported


def _sources(name: str) -> list[Path]:
    sources = [_PACKAGE / f"kernels/cpu/{name.partition('.')[0]}.py"]
    for source in sources:
        sources += [path for path in dict.fromkeys(_read(source)[1]) if path not in sources]
    return [_PACKAGE / "kernels/cpu/build.py", *sources]


def _build_key(target: str, name: str) -> str:
    """A digest of everything that the kernel is built from and for."""
    digests = [_read(source)[0] for source in _sources(name)]
    return hashlib.sha256(b"".join([target.encode(), *digests])).hexdigest()[:32]


def _check_sources(names: list[str]) -> None:
    """After an upgrade, new kernels would misread the records that this process makes."""
    for source in {source for name in names for source in _sources(name)}:
        if hashlib.sha256(source.read_bytes()).digest() != _read(source)[0]:
            raise KernelBuildError("cugemm changed on disk while this program ran. Restart it.")


def _build(isa: InstructionSet, names: list[str]) -> list[bytes]:
    _say_once(f"compiling {isa.name} CPU kernels; this happens once for each kind of layer.")
    # The user's Numba settings are for their own code. Ours is optimized, and given its CPU,
    # after Numba is done.
    environment = {name: value for name, value in os.environ.items() if "NUMBA_" not in name}
    environment |= {
        "CUGEMM_BUILD_FOR": isa.name,
        "LLVMLITE_ENABLE_OPAQUE_POINTERS": "1",  # the only kind after llvmlite 0.44
        "NUMBA_OPT": "0",
        "NUMBA_CPU_NAME": "generic",
        "PYTHONPATH": os.pathsep.join([str(_PACKAGE.parent), *filter(None, sys.path)]),
    }
    # Under an emulator the child can see another CPU than we do, so it is told the target.
    command = [sys.executable, "-P", "-m", "cugemm.kernels.cpu.build", *target_of(isa), *names]
    build = subprocess.run(command, env=environment, capture_output=True, stdin=subprocess.DEVNULL)
    if build.returncode:
        reason = build.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise KernelBuildError(
            f"Compiling the {isa.name} CPU kernels failed ({reason}). "
            "Reinstall numba, or use --kernel reference."
        )
    return marshal.loads(build.stdout)
