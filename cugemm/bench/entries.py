"""Who takes part in a comparison, and by what rules."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec

from cugemm.errors import InputError
from cugemm.runtime.backends import FLOAT_KERNELS, is_cuda

OURS = "cugemm"
PEERS = {
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "torch": "PyTorch",
    "tensorrt": "TensorRT",
}
"""By the name of their package, which is also that of their module in `runtimes`."""


@dataclass(frozen=True)
class Rules:
    kernels: Sequence[str] = ("auto",)
    peers: Collection[str] | None = None  # by default, all that are installed
    threads: int | None = None  # by default, every usable core
    batch: int = 1
    seconds: float = 2  # of timing, for each entry
    timeout_s: float = 300  # for any one step of an entry
    left_out: Collection[str] = ()  # names of rows


@dataclass(frozen=True)
class Entry:
    """A runtime at one precision on one device."""

    runtime: str
    precision: str  # float, FP16 or INT8
    device: str = "cpu"
    converter: str = ""  # its function that makes a file of the ONNX graph, if it needs one
    suffix: str = ".onnx"  # of that file
    kernel: str = ""  # cugemm's
    is_same_file: bool = False  # A peer runs the quantized file that cugemm does.
    is_split: bool = False  # It takes a batch's samples one by one.

    @property
    def name(self) -> str:
        if self.runtime == OURS:
            return f"{OURS} {self.kernel}"
        device = " CUDA" * (self.device == "cuda")
        remarks = ", same file" * self.is_same_file + ", unbatched" * self.is_split
        return f"{PEERS[self.runtime]}{device} {self.precision}{remarks}"


_PEER_ENTRIES = (
    Entry("onnxruntime", "float"),
    Entry("onnxruntime", "INT8", converter="quantize"),
    Entry("onnxruntime", "INT8", is_same_file=True),
    Entry("openvino", "float", converter="convert", suffix=".xml"),
    Entry("openvino", "INT8", converter="quantize", suffix=".xml"),
    Entry("openvino", "INT8", is_same_file=True),
    Entry("torch", "float", converter="convert", suffix=".pt"),
    Entry("torch", "INT8", converter="quantize", suffix=".pt"),
    Entry("onnxruntime", "float", "cuda"),
    Entry("onnxruntime", "FP16", "cuda"),
    Entry("torch", "FP16", "cuda", "convert_for_cuda", ".pt"),
    Entry("tensorrt", "FP16", "cuda", "convert", ".engine"),
    Entry("tensorrt", "INT8", "cuda", "quantize", ".engine"),
)


def own_entry(kernel: str) -> Entry:
    precision = "float" if kernel in FLOAT_KERNELS else "INT8"
    return Entry(OURS, precision, "cuda" if is_cuda(kernel) else "cpu", kernel=kernel)


def chosen_peers(names: Collection[str] | None) -> list[str]:
    """The named peers, which must be installed, or by default all that are."""
    for name in names or ():
        if name not in PEERS:
            raise InputError(f"There is no peer {name!r}. Choose from: {', '.join(PEERS)}.")
        if not find_spec(name):
            raise InputError(f"{PEERS[name]} is not installed. Run `pip install {name}`.")
    return [name for name in PEERS if (find_spec(name) if names is None else name in names)]


def peer_entries(
    peers: Collection[str], devices: Collection[str], batch: int, has_int8: bool
) -> Iterator[Entry]:
    """On a CPU a large batch can overflow the caches, so peers also try its samples one by one."""
    for entry in _PEER_ENTRIES:
        if (
            entry.runtime in peers
            and entry.device in devices
            and (has_int8 or not entry.is_same_file)
        ):
            yield entry
            if batch > 1:
                yield replace(entry, is_split=True)
