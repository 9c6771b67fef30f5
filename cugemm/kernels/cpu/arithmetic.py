"""Byte-for-byte twins of kernels/arithmetic.py, on vectors."""

from typing import Any

import numpy as np
from numba import float32, int32, uint8

from cugemm.kernels.constants import (
    EXP_FLOOR,
    EXP_POLYNOMIAL,
    LN_2,
    LOG2_E,
    SILU_LIMIT,
    SILU_POLYNOMIAL,
)
from cugemm.kernels.cpu.shortcuts import (
    IS_X86,
    in_step,
    limited_size,
    positive_part,
    round_by_packing,
)
from cugemm.kernels.cpu.target import inlined
from cugemm.kernels.cpu.vector import (
    convert,
    fma,
    if_greater,
    maximum,
    minimum,
    negate,
    reinterpret,
)

# Adding this rounds a float of size below 2^22 to an integer, ties to even, in its low bits.
_ROUNDER = np.float32(1.5 * 2**23)
_ROUNDER_BITS = int(_ROUNDER.view(np.int32))
_SIGN_BIT = -(2**31)


def _polynomial(coefficients: np.ndarray) -> Any:
    """Horner's rule, unrolled."""
    highest, last = coefficients[0], coefficients[-1]
    if len(coefficients) == 2:
        return inlined(lambda x: in_step(fma(x, highest, last)))
    rest = _polynomial(coefficients[:-1])
    return inlined(lambda x: in_step(fma(rest(x), x, last)))


_silu_root, _exp_mantissa = _polynomial(SILU_POLYNOMIAL), _polynomial(EXP_POLYNOMIAL)


@inlined
def silu(x: Any) -> Any:
    size = in_step(limited_size(x, SILU_LIMIT))
    root = _silu_root(size)
    square = in_step(root * root)
    return in_step(fma(negate(size), in_step(square * square), positive_part(x)))


@inlined
def round_steps(steps: Any, zero_point: Any) -> Any:
    """The end of `quantize`, to int32 lanes of 0 to 255. `steps` is not NaN."""
    # Beyond 2^22 the bits no longer count steps, but they stay on the right side of the clamp.
    bits, lowest = reinterpret(steps + _ROUNDER, int32), _ROUNDER_BITS - zero_point
    return minimum(maximum(bits, lowest) - lowest, 255)


@inlined
def round_to_bytes(steps: Any, zero_point: Any) -> Any:
    """The same as uint8, for steps below 2^31."""
    if IS_X86:
        return round_by_packing(steps, zero_point)
    return convert(round_steps(steps, zero_point), uint8)


@inlined
def exp_negative(x: Any) -> Any:
    x = maximum(x, EXP_FLOOR)
    rounded = x * LOG2_E + _ROUNDER
    mantissa = _exp_mantissa(fma(rounded - _ROUNDER, -LN_2, x))
    return reinterpret(reinterpret(mantissa, int32) + (reinterpret(rounded, int32) << 23), float32)


@inlined
def sigmoid(x: Any) -> Any:
    tail = exp_negative(reinterpret(reinterpret(x, int32) | _SIGN_BIT, float32))
    return if_greater(x, 0, 1, tail) / (tail + 1)
