"""ONNX Runtime, with all of its graph optimizations, which is its default."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from cugemm.bench.runtimes import Runner, Setup, Tensors, in_turn, read_tensors

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


def load(setup: Setup) -> Runner:
    provider = _PROVIDERS[setup.device]
    if provider not in onnxruntime.get_available_providers():
        raise RuntimeError("This build has no CUDA provider. Install onnxruntime-gpu.")
    if setup.device == "cuda":
        onnxruntime.preload_dlls()  # finds the CUDA and cuDNN that pip installed
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = setup.threads
    session = onnxruntime.InferenceSession(setup.path, options, providers=[provider])
    if session.get_providers()[0] != provider:
        raise RuntimeError("Its CUDA provider does not start. Check its CUDA and cuDNN versions.")
    output_names = [port.name for port in session.get_outputs()]

    def bind(inputs: Tensors) -> Callable[[], Tensors]:
        feed = {
            port.name: x.astype(np.float16) if port.type == "tensor(float16)" else x
            for port, x in zip(session.get_inputs(), inputs, strict=True)
        }
        return partial(session.run, output_names, feed)

    return Runner(onnxruntime.__version__, in_turn(bind))


def quantize(source: Path, target: Path, calibration: Sequence[Path]) -> None:
    """Static QDQ, per channel, after the pre-processing that its manual asks for."""
    import onnx
    from onnxruntime import quantization

    from cugemm.bench.graphs import head_nodes
    from cugemm.kernels.cpu.isa import host_features

    quantization.quant_pre_process(source, target, skip_symbolic_shape=True)
    model, feeds = onnx.load(target), map(read_tensors, calibration)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    quantization.quantize_static(
        model,
        target,
        Reader(),
        per_channel=True,
        # Without VNNI its full-range kernels saturate.
        reduce_range=host_features().isdisjoint({"avx512vnni", "avxvnni", "dotprod"}),
        activation_type=quantization.QuantType.QUInt8,
        nodes_to_exclude=head_nodes(model),
    )
