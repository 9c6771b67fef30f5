"""OpenVINO on the CPU. It runs float layers in bfloat16 where the CPU has that."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import openvino

from cugemm.bench.runtimes import Runner, Setup, Tensors, read_tensors


class _Requests:
    """One for each part. Tensors are set once, since passing them takes tens of microseconds."""

    def __init__(self, model: openvino.CompiledModel, parts: Sequence[Tensors]) -> None:
        self._parts = parts  # Requests share their memory, but do not keep it alive.
        self._requests = [model.create_infer_request() for _ in parts]
        for request, inputs in zip(self._requests, parts, strict=True):
            for index, x in enumerate(inputs):
                request.set_input_tensor(index, openvino.Tensor(x, shared_memory=True))
        self._outputs = [[x.data for x in request.output_tensors] for request in self._requests]

    def __call__(self) -> Sequence[Tensors]:
        if len(self._requests) == 1:
            self._requests[0].infer(share_outputs=True)
        else:
            for request in self._requests:
                request.start_async()
            for request in self._requests:
                request.wait()
        return self._outputs


def load(setup: Setup) -> Runner:
    """With the latency hint, or for many samples the throughput hint and a request for each."""
    settings = {
        "PERFORMANCE_HINT": "LATENCY" if setup.parts == 1 else "THROUGHPUT",
        "INFERENCE_NUM_THREADS": setup.threads,
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than the others
    }
    model = openvino.Core().compile_model(setup.path, "CPU", settings)
    return Runner(openvino.__version__.split("-")[0], partial(_Requests, model))


def convert(source: Path, target: Path, calibration: Sequence[Path]) -> None:
    """To its own format, which it reads faster than ONNX."""
    openvino.save_model(openvino.Core().read_model(source), target, compress_to_fp16=False)


def quantize(source: Path, target: Path, calibration: Sequence[Path]) -> None:
    """With NNCF's mixed preset, which its manual advises for activations other than ReLU."""
    import nncf
    import onnx

    from cugemm.bench.graphs import head_nodes

    quantized = nncf.quantize(
        openvino.Core().read_model(source),
        nncf.Dataset(calibration, lambda path: list(read_tensors(path).values())),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(calibration),
        ignored_scope=nncf.IgnoredScope(names=head_nodes(onnx.load(source)), validate=False),
    )
    openvino.save_model(quantized, target, compress_to_fp16=False)
