"""The numbers that kernels are compiled with. A change here rebuilds them."""

from enum import IntEnum

CHANNEL_ALIGNMENT = 16
THIN_CHANNELS = 4
MAX_AXES = 6
MAX_OPERANDS = 4
MAX_VALUES = 48  # of one Elementwise: its operands, scalars and instructions together
SUM_LANES = 16  # partial sums of Reduce and Softmax


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    SILU = 2
    HARD_SWISH = 3
    CLIP = 4  # to the epilogue's `limits`
    LEAKY = 5  # with the epilogue's `slope`
    SIGMOID = 6
    EXACT_SILU = 7  # x * sigmoid(x). Lowering chooses it where SILU's error would show.


class Operation(IntEnum):
    """Those of one argument come last, from SQRT on."""

    ADD = 0
    SUBTRACT = 1
    MULTIPLY = 2
    DIVIDE = 3
    MINIMUM = 4  # a if a < b else b
    MAXIMUM = 5  # a if a > b else b
    FMA = 6
    SELECT = 7  # b if a > 0 else c
    SQRT = 8
    ROUND = 9  # ties to even
    EXP = 10
    LOG = 11
    SIGMOID = 12

    @property
    def arity(self) -> int:
        if self in (Operation.FMA, Operation.SELECT):
            return 3
        return 1 if self >= Operation.SQRT else 2
