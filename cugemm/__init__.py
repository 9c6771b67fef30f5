"""An INT8 runtime for CNNs that gives the same bytes on every CPU and GPU.

Start with `quantize_onnx` and `load`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cugemm.errors import (
    CugemmError,
    DeviceError,
    InputError,
    KernelUnavailableError,
    ModelError,
)

if TYPE_CHECKING:
    from cugemm.quantize.api import quantize_onnx
    from cugemm.session import Session, load
    from cugemm.tasks.classify import Classification, Guess
    from cugemm.tasks.detect import Detection, Detections
    from cugemm.tasks.pictures import as_rgb

__version__ = "0.1.0.dev0"
__all__ = [
    "Classification",
    "CugemmError",
    "Detection",
    "Detections",
    "DeviceError",
    "Guess",
    "InputError",
    "KernelUnavailableError",
    "ModelError",
    "Session",
    "as_rgb",
    "load",
    "quantize_onnx",
]

# Imported on first use, so that inference never pays for the quantizer.
_HOMES = {
    "Classification": "cugemm.tasks.classify",
    "Detection": "cugemm.tasks.detect",
    "Detections": "cugemm.tasks.detect",
    "Guess": "cugemm.tasks.classify",
    "Session": "cugemm.session",
    "as_rgb": "cugemm.tasks.pictures",
    "load": "cugemm.session",
    "quantize_onnx": "cugemm.quantize.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cugemm' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
