"""Byte-for-byte twins of kernels/arithmetic.py, on vectors."""

from typing import Any

import numpy as np
from numba import float32, int32

from cugemm.kernels.constants import (
    EXP_FLOOR,
    EXP_POLYNOMIAL,
    LN_2,
    LOG2_E,
    SILU_LIMIT,
    SILU_POLYNOMIAL,
)
from cugemm.kernels.cpu.target import inlined
from cugemm.kernels.cpu.vector import (
    fma,
    if_greater,
    in_step,
    maximum,
    minimum,
    negate,
    reinterpret,
)

# Adding this rounds a float of size below 2^22 to an integer, ties to even, in its low bits.
_ROUNDER = np.float32(1.5 * 2**23)
_ROUNDER_BITS = int(_ROUNDER.view(np.int32))
_SILU_LIMIT_BITS = int(SILU_LIMIT.view(np.int32))
_SIGN_BIT = -(2**31)


@inlined
def polynomial(coefficients: np.ndarray, x: Any) -> Any:
    value = in_step(fma(x, coefficients[0], coefficients[1]))
    for index in range(2, len(coefficients)):
        value = in_step(fma(value, x, coefficients[index]))
    return value


@inlined
def relu(x: Any) -> Any:
    # Comparing floats by their bits leaves the multiply pipes to the polynomial.
    return reinterpret(maximum(reinterpret(x, int32), 0), float32)


@inlined
def silu(x: Any) -> Any:
    size = reinterpret(minimum(reinterpret(x, int32) & ~_SIGN_BIT, _SILU_LIMIT_BITS), float32)
    root = polynomial(SILU_POLYNOMIAL, size)
    square = in_step(root * root)
    return fma(negate(size), in_step(square * square), relu(x))


@inlined
def quantize(x: Any, inverse_step: Any, zero_point: Any) -> Any:
    """To int32 lanes of 0 to 255. `x` is not NaN."""
    # Beyond 2^22 the bits no longer count steps, but they stay on the right side of the clamp.
    bits = reinterpret(x * inverse_step + _ROUNDER, int32)
    lowest = _ROUNDER_BITS - zero_point
    return minimum(maximum(maximum(bits, lowest) - lowest, 0), 255)


@inlined
def exp_negative(x: Any) -> Any:
    x = maximum(x, EXP_FLOOR)
    rounded = x * LOG2_E + _ROUNDER
    mantissa = polynomial(EXP_POLYNOMIAL, fma(rounded - _ROUNDER, -LN_2, x))
    return reinterpret(reinterpret(mantissa, int32) + (reinterpret(rounded, int32) << 23), float32)


@inlined
def sigmoid(x: Any) -> Any:
    tail = exp_negative(reinterpret(reinterpret(x, int32) | _SIGN_BIT, float32))
    return if_greater(x, 0, 1, tail) / (tail + 1)
