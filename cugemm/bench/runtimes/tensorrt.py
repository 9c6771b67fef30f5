"""TensorRT 10 or 11: a strongly typed engine, replayed as a CUDA graph."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import cupy
import numpy as np
import tensorrt

from cugemm.bench.runtimes import Runner, Setup, Tensors, in_turn, read_tensors

_LOGGER = tensorrt.Logger(tensorrt.Logger.WARNING)


class Replay:
    """An engine captured on the GPU, with inputs and outputs at fixed addresses."""

    def __init__(self, path: Path) -> None:
        self._runtime = tensorrt.Runtime(_LOGGER)
        self._engine = engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
        self._context = engine.create_execution_context()
        self.inputs: list[cupy.ndarray] = []
        self._outputs: list[cupy.ndarray] = []
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            dtype = tensorrt.nptype(engine.get_tensor_dtype(name))
            array = cupy.zeros(tuple(engine.get_tensor_shape(name)), dtype)
            self._context.set_tensor_address(name, array.data.ptr)
            is_input = engine.get_tensor_mode(name) == tensorrt.TensorIOMode.INPUT
            (self.inputs if is_input else self._outputs).append(array)
        stream = cupy.cuda.Stream()
        self._enqueue(stream)  # The first run does work that cannot be captured.
        stream.synchronize()
        stream.begin_capture()
        self._enqueue(stream)
        self._graph = stream.end_capture()

    def _enqueue(self, stream: cupy.cuda.Stream) -> None:
        if not self._context.execute_async_v3(stream.ptr):
            raise RuntimeError("TensorRT could not run its engine.")

    def launch(self) -> None:
        """On CuPy's current stream, with no copy."""
        self._graph.launch()

    def run(self, inputs: Tensors) -> Tensors:
        for target, x in zip(self.inputs, inputs, strict=True):
            target.set(x)
        self.launch()
        return [x.get() for x in self._outputs]


def load(setup: Setup) -> Runner:
    replay = Replay(setup.path)

    def bind(inputs: Tensors) -> Callable[[], Tensors]:
        pairs = zip(inputs, replay.inputs, strict=True)
        return partial(replay.run, [x.astype(port.dtype, copy=False) for x, port in pairs])

    return Runner(tensorrt.__version__, in_turn(bind))


def convert(source: Path, target: Path, calibration: Sequence[Path]) -> None:
    """Each layer has the precision that the file gives it."""
    builder = tensorrt.Builder(_LOGGER)
    flags = 1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = builder.create_network(flags)
    parser = tensorrt.OnnxParser(network, _LOGGER)
    if not parser.parse(source.read_bytes()):
        raise RuntimeError(f"TensorRT cannot read the network: {parser.get_error(0)}")
    engine = builder.build_serialized_network(network, builder.create_builder_config())
    if engine is None:
        raise RuntimeError("TensorRT could not build an engine.")
    target.write_bytes(engine)


def quantize(source: Path, target: Path, calibration: Sequence[Path]) -> None:
    """With NVIDIA's Model Optimizer, which leaves the other layers in FP16."""
    from modelopt.onnx import quantization

    batches = [read_tensors(path) for path in calibration]
    samples = {name: np.concatenate([each[name] for each in batches]) for name in batches[0]}
    with TemporaryDirectory(dir=source.parent) as folder:
        quantized = Path(folder, "int8.onnx")
        quantization.quantize(str(source), calibration_data=samples, output_path=str(quantized))
        convert(quantized, target, ())
