"""Buffers and steps: all that a back end sees.

A plan describes one sample of one size; a back end repeats it over the batch. Kernels check no
bounds, so each step checks its own shapes when it is made, and relies on these rules:

- Feature maps are NHWC. Every view starts and ends on a multiple of CHANNEL_ALIGNMENT channels,
  and lowering gives the filler channels zero weights. The one exception is a buffer of exactly
  THIN_CHANNELS channels, which only `Ingest` writes and only `Conv` reads.
- Buffers are uint8, uint16 or float32, mixed freely.
- A step never writes values that it reads, and each value of a buffer is written once.

docs/arithmetic.md defines what the steps compute.
"""

from cugemm.plan.codes import (
    CHANNEL_ALIGNMENT,
    MAX_AXES,
    MAX_OPERANDS,
    MAX_VALUES,
    SUM_LANES,
    THIN_CHANNELS,
    Activation,
    Operation,
)
from cugemm.plan.epilogue import Dequantized, Epilogue, Residual
from cugemm.plan.memory import (
    FLOAT32,
    UINT8,
    UINT16,
    Buffer,
    Pair,
    Port,
    View,
    divide_up,
    largest_value,
    padded,
    round_up,
)
from cugemm.plan.moves import Lookup, MaxPool, MoveChannels, MovePixels, Upsample
from cugemm.plan.ports import Decode, DecodeAnchors, Emit, Ingest
from cugemm.plan.steps import (
    BufferStep,
    EpilogueStep,
    MoveStep,
    Plan,
    PortStep,
    Step,
    TensorStep,
    Traced,
    macs,
    ports_of,
    writes,
)
from cugemm.plan.sums import AveragePool, Conv, Depthwise, Multiply, Rescale, Resize, Taps
from cugemm.plan.tensors import Elementwise, Instruction, MatMul, Reduce, Softmax, Strided

__all__ = [
    "CHANNEL_ALIGNMENT",
    "FLOAT32",
    "MAX_AXES",
    "MAX_OPERANDS",
    "MAX_VALUES",
    "SUM_LANES",
    "THIN_CHANNELS",
    "UINT8",
    "UINT16",
    "Activation",
    "AveragePool",
    "Buffer",
    "BufferStep",
    "Conv",
    "Decode",
    "DecodeAnchors",
    "Depthwise",
    "Dequantized",
    "Elementwise",
    "Emit",
    "Epilogue",
    "EpilogueStep",
    "Ingest",
    "Instruction",
    "Lookup",
    "MatMul",
    "MaxPool",
    "MoveChannels",
    "MovePixels",
    "MoveStep",
    "Multiply",
    "Operation",
    "Pair",
    "Plan",
    "Port",
    "PortStep",
    "Reduce",
    "Rescale",
    "Residual",
    "Resize",
    "Softmax",
    "Step",
    "Strided",
    "Taps",
    "TensorStep",
    "Traced",
    "Upsample",
    "View",
    "divide_up",
    "largest_value",
    "macs",
    "padded",
    "ports_of",
    "round_up",
    "writes",
]
