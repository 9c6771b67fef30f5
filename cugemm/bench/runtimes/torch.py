"""PyTorch, running a frozen TorchScript file. On a GPU it is replayed as a CUDA graph."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from cugemm.bench.runtimes import Runner, Setup, Tensors, in_turn, read_tensors

_WARM_UP_RUNS = 3


class Replay:
    """A network captured on the GPU, with inputs and outputs at fixed addresses."""

    def __init__(self, path: Path, inputs: Tensors) -> None:
        torch.backends.cudnn.benchmark = True
        self._network = torch.jit.load(path)
        self._inputs = [torch.tensor(x, dtype=torch.float16, device="cuda") for x in inputs]
        # cuDNN must have chosen its algorithms before the capture.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_RUNS):
                self._network(self._inputs)
        torch.cuda.synchronize()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._outputs = self._network(self._inputs)

    def launch(self) -> None:
        """On CUDA's default stream, with no copy."""
        self._graph.replay()

    def run(self, inputs: Tensors) -> Tensors:
        for target, x in zip(self._inputs, inputs, strict=True):
            target.copy_(torch.from_numpy(x))
        self.launch()
        return [x.numpy(force=True) for x in self._outputs]


def _on_cpu(path: Path) -> Callable[[Tensors], Callable[[], Tensors]]:
    network = torch.jit.load(path)

    def run(tensors: list[torch.Tensor]) -> Tensors:
        # On a CPU, profiling a frozen graph only slows its first runs.
        with torch.jit.optimized_execution(False):
            return [x.numpy() for x in network(tensors)]

    return lambda inputs: partial(run, [torch.from_numpy(x).float() for x in inputs])


def _on_gpu(path: Path) -> Callable[[Tensors], Callable[[], Tensors]]:
    replay: Replay | None = None

    def bind(inputs: Tensors) -> Callable[[], Tensors]:
        nonlocal replay
        replay = replay or Replay(path, inputs)
        return partial(replay.run, [x.astype("float16") for x in inputs])

    return bind


def load(setup: Setup) -> Runner:
    torch.set_num_threads(setup.threads)
    torch.set_grad_enabled(False)
    bind = _on_gpu(setup.path) if setup.device == "cuda" else _on_cpu(setup.path)
    return Runner(str(torch.__version__), in_turn(bind))


def convert(source: Path, target: Path, calibration: Sequence[Path]) -> None:
    from cugemm.bench.torch_network import TorchNetwork, frozen

    network = TorchNetwork(source)
    frozen(network, network.example).save(target)


def convert_for_cuda(source: Path, target: Path, calibration: Sequence[Path]) -> None:
    from cugemm.bench.torch_network import TorchNetwork, frozen

    if not torch.cuda.is_available():
        raise RuntimeError(f"PyTorch {torch.__version__} cannot use this GPU.")
    network = TorchNetwork(source, "cuda", torch.float16)
    frozen(network, network.example).save(target)


def quantize(source: Path, target: Path, calibration: Sequence[Path]) -> None:
    """In FX graph mode, with the default settings of this CPU's engine."""
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    from cugemm.bench.torch_network import Opaque, TorchNetwork, frozen

    network = TorchNetwork(source)
    observed = quantize_fx.prepare_fx(
        network,
        get_default_qconfig_mapping(torch.backends.quantized.engine),
        (network.example,),
        {"non_traceable_module_class": [Opaque]},
    )
    with torch.no_grad():
        for path in calibration:
            observed([torch.from_numpy(x).float() for x in read_tensors(path).values()])
    frozen(quantize_fx.convert_fx(observed), network.example).save(target)
