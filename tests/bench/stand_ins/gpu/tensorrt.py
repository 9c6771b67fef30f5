"""As much of TensorRT as its runner uses. An engine is the ONNX file, run by ONNX Runtime."""

from types import SimpleNamespace

import cupy
import onnxruntime

__version__ = "0"
NetworkDefinitionCreationFlag = SimpleNamespace(STRONGLY_TYPED=1)
TensorIOMode = SimpleNamespace(INPUT=True)
nptype = {"tensor(float)": "float32", "tensor(float16)": "float16"}.__getitem__


class Logger(int):
    WARNING = 2


def Builder(logger):
    return SimpleNamespace(
        create_network=lambda flags: bytearray(),
        create_builder_config=dict,
        build_serialized_network=lambda network, config: bytes(network),
    )


def OnnxParser(network, logger):
    return SimpleNamespace(parse=lambda content: not network.extend(content))


def Runtime(logger):
    return SimpleNamespace(deserialize_cuda_engine=Engine)


class Engine:
    """It is also its own execution context."""

    def __init__(self, content):
        self._session = session = onnxruntime.InferenceSession(content)
        self._inputs = [port.name for port in session.get_inputs()]
        self._outputs = [port.name for port in session.get_outputs()]
        ports = {port.name: port for port in session.get_inputs() + session.get_outputs()}
        self._addresses = {}
        self.num_io_tensors, self.get_tensor_name = len(ports), list(ports).__getitem__
        self.get_tensor_dtype = lambda name: ports[name].type
        self.get_tensor_shape = lambda name: ports[name].shape
        self.get_tensor_mode = self._inputs.__contains__
        self.create_execution_context = lambda: self
        self.set_tensor_address = self._addresses.__setitem__

    def _run(self):
        arrays = {name: cupy.MEMORY[address] for name, address in self._addresses.items()}
        results = self._session.run(None, {name: arrays[name] for name in self._inputs})
        for name, values in zip(self._outputs, results, strict=True):
            arrays[name][...] = values

    def execute_async_v3(self, stream):
        cupy.STREAMS[stream].enqueue(self._run)
        return True
