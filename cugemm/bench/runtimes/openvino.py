"""OpenVINO on the CPU. It runs float layers in bfloat16 where the CPU has that."""

from collections.abc import Sequence
from pathlib import Path

import openvino

from cugemm.bench.runtimes import Call, Runner, Setup, Tensors, read_tensors


def load(setup: Setup) -> Runner:
    """With the latency hint, or for many samples the throughput hint and a request for each."""
    settings = {
        "PERFORMANCE_HINT": "LATENCY" if setup.parts == 1 else "THROUGHPUT",
        "INFERENCE_NUM_THREADS": setup.threads,
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than the others
    }
    model = openvino.Core().compile_model(setup.path, "CPU", settings)
    requests = [model.create_infer_request() for _ in range(setup.parts)]
    outputs = [[tensor.data for tensor in request.output_tensors] for request in requests]

    def bind(parts: Sequence[Tensors]) -> Call:
        """Inputs and outputs are shared, so a call copies nothing."""
        tensors = [[openvino.Tensor(x, shared_memory=True) for x in inputs] for inputs in parts]

        def call() -> Sequence[Tensors]:
            if len(requests) == 1:
                return [requests[0].infer(tensors[0], share_outputs=True).to_tuple()]
            for request, inputs in zip(requests, tensors, strict=True):
                request.start_async(inputs)
            for request in requests:
                request.wait()
            return outputs

        return call

    return Runner(openvino.__version__.split("-")[0], bind)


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
