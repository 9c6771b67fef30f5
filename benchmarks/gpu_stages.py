"""The stages of `make gpu-check`. Each yields records, which are printed as they come.

A record with `fault` fails its stage, and one with `skipped` skips it.
"""

import io
import json
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from PIL import Image

import cugemm
from benchmarks.gpu_timing import event_times_ms, repeats_for, timing
from cugemm.bench.graphs import float_graph, half_graph
from cugemm.cli.doctor import machine_findings
from cugemm.cli.main import cugemm as command_line
from cugemm.errors import CugemmError, KernelUnavailableError, ModelError
from cugemm.graph.model import Model, load_model
from cugemm.graph.random_yolov8 import yolov8
from cugemm.kernels.cuda.gpu import T4
from cugemm.runtime import selftest
from cugemm.runtime.backends import cuda_kernel_for
from cugemm.runtime.cuda import CudaBackend, probe
from cugemm.runtime.cuda import backend as cuda
from cugemm.runtime.cuda.cublas import compare
from cugemm.runtime.cuda.program import CudaProgram
from cugemm.runtime.lowering import lower
from cugemm.runtime.program import Detect, keep_confident
from cugemm.timing import seconds_of

Records = Iterator[dict[str, Any]]

RECORD_MARK = "@record "
_T4_SUFFIX = "-t4"
INT8_VARIANTS = ("cuda-int8-mma", f"cuda-int8-mma{_T4_SUFFIX}", "cuda-int8-fused", "cuda-int8")
VARIANTS = (*INT8_VARIANTS, "cuda-fp32")
SLOWER_KERNELS = ("cuda-int8-fused", "cuda-fp32")
BATCHES = (1, 32)
SWEEP_TILES = 6
REPEATS = 20

_PICTURE_SIZES = ((1080, 1920), (500, 333), (640, 640))
# Relative errors that rounding, and in cuda-fp32 SiLU's approximation, stay far below.
_MOST_ERROR = {"GEMM": 1e-4, "FP32": 0.01, "FP16": 0.05}


def blotches(seed: int, size: tuple[int, int]) -> np.ndarray:
    """Smooth random blotches."""
    coarse = np.random.default_rng(seed).integers(0, 256, (24, 24, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize(size[::-1]))


def _pictures() -> list[np.ndarray]:
    return [blotches(seed, size) for seed, size in enumerate(_PICTURE_SIZES)]


def _json_from(*arguments: object) -> Any:
    """What a `cugemm` command prints for --json."""
    with redirect_stdout(io.StringIO()) as output:
        command_line.main([*map(str, arguments), "--json"], standalone_mode=False)
    return json.loads(output.getvalue())


def _expected(folder: Path, name: str) -> np.ndarray:
    return np.load(folder / f"{name}.npy")


def _batch(folder: Path, size: int) -> np.ndarray:
    inputs = _expected(folder, "inputs")
    return inputs[np.arange(size) % len(inputs)]


def backend_for(variant: str) -> CudaBackend:
    return CudaBackend(variant.removesuffix(_T4_SUFFIX), t4_kernels=variant.endswith(_T4_SUFFIX))


@contextmanager
def _opened(folder: Path, variant: str) -> Iterator[tuple[Model, CudaProgram]]:
    is_float = variant == "cuda-fp32"
    model = load_model(folder / ("float.onnx" if is_float else "int8.onnx"))
    plan = lower(model, [port.shape for port in model.inputs], float32=is_float)
    with closing(backend_for(variant)) as backend:
        yield model, backend.compile(plan)


def unsuited(variant: str) -> str:
    """Why the variant is not for this GPU. Any other reason for it not to open is a failure."""
    gpu = cuda.open_driver().gpu
    if variant.endswith(_T4_SUFFIX) and gpu.capability == T4.capability:
        return "this GPU runs the T4's kernels anyway"
    try:
        probe.check_capability(variant.removesuffix(_T4_SUFFIX), gpu)
    except KernelUnavailableError as error:
        return str(error)
    return ""


def byte_check(check: str, actual: np.ndarray, expected: np.ndarray) -> dict[str, Any]:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return {"check": check, "fault": f"{check}: shape {actual.shape}, not {expected.shape}"}
    bits = f"u{expected.itemsize}"
    if wrong := np.count_nonzero(actual.view(bits) != expected.view(bits)):
        return {"check": check, "fault": f"{check}: {wrong} of {expected.size} values differ"}
    return {"check": check, "values": expected.size}


def closeness(actual: np.ndarray, expected: np.ndarray, precision: str) -> dict[str, Any]:
    """How far a float runtime's boxes and scores are from those of `cpu-fp32`."""
    errors = [
        float(np.linalg.norm((actual - expected)[:, part]) / np.linalg.norm(expected[:, part]))
        for part in (slice(4), slice(4, None))
    ]
    if all(error <= _MOST_ERROR[precision] for error in errors):
        return {"relative_error": max(errors)}
    return {"fault": "boxes and scores are off by {:.2%} and {:.2%}".format(*errors)}


def doctor(folder: Path) -> Records:
    findings = [asdict(finding) for finding in machine_findings()]
    try:
        gpu = cuda.open_driver().gpu.name
    except KernelUnavailableError as error:
        yield {"gpu": None, "findings": findings, "fault": str(error)}
    else:
        yield {"gpu": gpu, "findings": findings}


def model(folder: Path, source: str | None = None) -> Records:
    """Quantize, and save what the reference and `cpu-fp32` give."""
    if source:
        shutil.copyfile(source, folder / "float.onnx")
    else:
        onnx.save(yolov8(classes=80), folder / "float.onnx")
    with cugemm.load(folder / "float.onnx", "cpu-fp32") as session:
        if session.task != "detect":
            raise ModelError(f"{source} is not a YOLOv8-style detector. Give one that is.")
        inputs = np.concatenate([session.preprocess(picture) for picture in _pictures()])
        np.save(folder / "inputs.npy", inputs)
        np.save(folder / "float.npy", session.run(inputs)[0])
    cugemm.quantize_onnx(folder / "float.onnx", inputs, progress=False).save(folder / "int8.onnx")
    with cugemm.load(folder / "int8.onnx", "reference") as session:
        np.save(folder / "int8.npy", session.run(inputs)[0])
        np.savez(folder / "layers.npz", *session.trace(inputs[:1]).values())
    yield {"built_in": source is None, "model": source, "input": inputs.shape[1:]}


def same_bytes(folder: Path, variant: str) -> Records:
    """Every layer, batches, repeated runs, pictures to anchors, and input on the GPU."""
    if reason := unsuited(variant):
        yield {"skipped": reason}
        return
    inputs = _expected(folder, "inputs")
    with _opened(folder, variant) as (model, program):
        if variant not in INT8_VARIANTS:
            yield closeness(program.run([inputs])[0], _expected(folder, "float"), "FP32")
            return
        with np.load(folder / "layers.npz") as stored:
            traced = zip(program.trace([inputs[:1]]).items(), stored.values(), strict=True)
            checks = [byte_check(name, values, layer) for (name, values), layer in traced]
        yield next((each for each in checks if "fault" in each), {"layers": len(checks)})

        outputs = _expected(folder, "int8")
        for size in (len(inputs), *BATCHES):
            expected = outputs[np.arange(size) % len(inputs)]
            yield byte_check(f"batch {size}", program.run([_batch(folder, size)])[0], expected)
        # A race between streams need not show the first time.
        turns = np.arange(REPEATS) % len(inputs)
        again = [program.run([inputs[turn, None]])[0][0] for turn in turns]
        yield byte_check("repeated runs", np.stack(again), outputs[turns])

        confidence = float(np.quantile(outputs[:, 4:].max(axis=1), 0.9))
        request = Detect(inputs.shape[2:], model.pixel_values, confidence)
        kept = program.detect(_pictures(), request)
        for sides, anchors, output in zip(_PICTURE_SIZES, kept, outputs, strict=True):
            yield byte_check(f"picture {sides}", anchors, keep_confident(output, confidence))

        import cupy

        yield byte_check("input on the GPU", program.run([cupy.asarray(inputs)])[0], outputs)
        (anchors,) = program.detect([cupy.asarray(_pictures()[1])], request)
        yield byte_check("picture on the GPU", anchors, keep_confident(outputs[1], confidence))


def self_test(folder: Path, variant: str) -> Records:
    if reason := unsuited(variant):
        yield {"skipped": reason}
        return
    with closing(backend_for(variant)) as backend:
        for case in selftest.every_case():
            fault = selftest.mismatch(backend, case)
            yield {"fault": fault} if fault else {"check": case.name}


def sanitizer(folder: Path) -> Records:
    """Work for compute-sanitizer to watch: the whole model, from a tensor and from a picture."""
    inputs, expected = _expected(folder, "inputs")[:1], _expected(folder, "int8")[:1]
    for variant in INT8_VARIANTS:
        if not unsuited(variant):
            with _opened(folder, variant) as (model, program):
                program.detect(_pictures()[:1], Detect(inputs.shape[2:], model.pixel_values, 0.01))
                yield byte_check(variant, program.run([inputs])[0], expected)


def _network_times(folder: Path, variant: str, batches: tuple[int, ...], label: str) -> Records:
    with _opened(folder, variant) as (_, program):
        for size in batches:
            one_round = partial(program.replay_ms, [_batch(folder, size)], repeats_for(size))
            yield timing(label, "network", size, one_round) | {"launches": program.launches}


def _best_kernel(folder: Path) -> str:
    return cuda_kernel_for(load_model(folder / "int8.onnx"), "auto")


def _best_times(folder: Path, batches: tuple[int, ...], remark: str = "") -> Records:
    kernel = _best_kernel(folder)
    yield from _network_times(folder, kernel, batches, kernel + remark)
    with cugemm.load(folder / "int8.onnx", kernel) as session:
        picture = blotches(0, session.picture_size())
        # Random weights find nothing, or far too much, at the usual threshold.
        best = session.run(session.preprocess(picture))[0][0, 4:].max(axis=0)
        conf = float(np.sort(best)[-min(31, len(best))])

        def one_round() -> list[float]:
            return [1000 * seconds_of(partial(session.predict, picture, conf))]

        found = {"candidates": int((best > conf).sum())}
        yield timing(kernel + remark, "picture to boxes", 1, one_round) | found


def speed(folder: Path) -> Records:
    yield from _best_times(folder, BATCHES)
    best = _best_kernel(folder)
    for kernel in SLOWER_KERNELS:
        if kernel != best:
            yield from _network_times(folder, kernel, (1,), kernel)
    with cugemm.load(folder / "int8.onnx", best) as session:
        yield {"profile": asdict(session.profile(_batch(folder, 1), REPEATS))}


def sweep(folder: Path) -> Records:
    """Sweep, then check and time the winners."""
    kernel = _best_kernel(folder)
    options = ("--kernel", kernel, "--tiles", SWEEP_TILES, "--repeats", REPEATS)
    yield {"sweep": _json_from("sweep", folder / "int8.onnx", *options)}
    with _opened(folder, kernel) as (_, program):
        (output,) = program.run([_batch(folder, 1)])
    yield byte_check("swept tiles", output, _expected(folder, "int8")[:1])
    yield from _best_times(folder, (1,), " swept")


def cublas(folder: Path) -> Records:
    with closing(CudaBackend("cuda-fp32")) as backend:
        try:
            comparisons = compare(backend)
        except KernelUnavailableError as error:
            yield {"skipped": str(error)}
            return
    for each in comparisons:
        agrees = each.largest_difference <= _MOST_ERROR["GEMM"]
        yield asdict(each) | ({} if agrees else {"fault": "the product differs from cuBLAS's"})


def _peer_times(
    folder: Path,
    name: str,
    graph: Callable[[Model, int], Any],
    convert: Callable[..., None],
    capture: Callable[..., Any],
    batches: tuple[int, ...],
) -> Records:
    """The networks of `cugemm bench`, but with no copy to or from the host."""
    float_model, expected = load_model(folder / "float.onnx"), _expected(folder, "float")
    source, converted = folder / "peer.onnx", folder / "peer.converted"
    for size in batches:
        onnx.save(graph(float_model, size), source)
        convert(source, converted, ())
        inputs = [_batch(folder, size).astype(np.float16)]
        replay = capture(converted, inputs)
        output = replay.run(inputs)[0][: len(expected)].astype(np.float32)
        one_round = partial(event_times_ms, replay.launch, repeats_for(size))
        yield timing(name, "network", size, one_round) | closeness(output, expected[:size], "FP16")


def pytorch(folder: Path) -> Records:
    import torch

    from cugemm.bench.runtimes.torch import Replay, convert_for_cuda

    if torch.cuda.is_available():
        name = f"PyTorch {torch.__version__} FP16"
        yield from _peer_times(folder, name, float_graph, convert_for_cuda, Replay, BATCHES)
    else:
        yield {"skipped": f"PyTorch {torch.__version__} cannot use this GPU"}


def tensorrt(folder: Path) -> Records:
    from tensorrt import __version__ as version

    from cugemm.bench.runtimes.tensorrt import Replay, convert

    # Each batch size would need its own slow build.
    name = f"TensorRT {version} FP16"
    yield from _peer_times(folder, name, half_graph, convert, lambda path, _: Replay(path), (1,))


STAGES: dict[str, Callable[..., Records]] = {
    "bytes": same_bytes,
    "selftest": self_test,
    **{
        stage.__name__: stage
        for stage in (doctor, model, sanitizer, speed, sweep, cublas, pytorch, tensorrt)
    },
}


def main(folder: str, stage: str, *arguments: str) -> None:
    try:
        for record in STAGES[stage](Path(folder), *arguments):
            print(RECORD_MARK + json.dumps(record), flush=True)
    except CugemmError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
