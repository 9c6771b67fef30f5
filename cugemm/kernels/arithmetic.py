"""The float32 functions of docs/arithmetic.md in NumPy. Every kernel has a twin of each."""

import numpy as np
from numpy.typing import ArrayLike

from cugemm.kernels import constants
from cugemm.plan import Activation

_ONE = np.float32(1)


def fma(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> np.ndarray:
    """a * b + c for float32 operands, rounded once."""
    product = np.multiply(a, b, dtype=np.float64)  # exact: 48 bits
    total = np.atleast_1d(np.add(product, c, dtype=np.float64))
    # Rounding twice goes wrong only if the first lands exactly between two float32 values.
    halfway = (total.view(np.int64) & (2**29 - 1)) == 2**28
    if halfway.any():
        left = np.broadcast_to(product, total.shape)[halfway]
        right = np.broadcast_to(c, total.shape)[halfway].astype(np.float64)
        rounded = total[halfway]
        right_part = rounded - left
        lost = (left - (rounded - right_part)) + (right - right_part)
        nudged = np.nextafter(rounded, np.copysign(np.inf, lost))
        total[halfway] = np.where(lost == 0, rounded, nudged)
    return total.astype(np.float32)


def polynomial(coefficients: np.ndarray, x: np.ndarray) -> np.ndarray:
    value = coefficients[0]
    for coefficient in coefficients[1:]:
        value = fma(value, x, coefficient)
    return value


def relu(x: np.ndarray) -> np.ndarray:
    return np.where(x > 0, x, np.float32(0))


def silu(x: np.ndarray) -> np.ndarray:
    """x * sigmoid(x), written as relu(x) - |x| * sigmoid(-|x|)."""
    size = np.minimum(np.abs(x), constants.SILU_LIMIT)
    root = polynomial(constants.SILU_POLYNOMIAL, size)
    square = root * root
    return fma(-size, square * square, relu(x))


def activate(x: np.ndarray, activation: Activation) -> np.ndarray:
    if activation == Activation.SILU:
        return silu(x)
    return relu(x) if activation == Activation.RELU else x


def quantize(x: np.ndarray, inverse_step: ArrayLike, zero_point: ArrayLike) -> np.ndarray:
    """float32 to uint8. Ties go to even before the zero point is added; NaN gives 0."""
    with np.errstate(over="ignore"):
        steps = np.rint(x * np.asarray(inverse_step, np.float32))
    return np.fmin(np.fmax(steps + np.asarray(zero_point, np.float32), 0), 255).astype(np.uint8)


def exp_negative(x: np.ndarray) -> np.ndarray:
    """exp(x) for x <= 0."""
    x = np.maximum(x, constants.EXP_FLOOR)
    halvings = np.rint(x * constants.LOG2_E)
    mantissa = polynomial(constants.EXP_POLYNOMIAL, fma(halvings, -constants.LN_2, x))
    return (mantissa.view(np.int32) + (halvings.astype(np.int32) << 23)).view(np.float32)


def sigmoid(x: np.ndarray) -> np.ndarray:
    tail = exp_negative(-np.abs(x))
    return np.where(x > 0, _ONE, tail) / (_ONE + tail)


def expected_bin(logits: np.ndarray) -> np.ndarray:
    """The mean bin number under a softmax over the last axis, summed from bin 0 upwards."""
    weights = exp_negative(logits - logits.max(axis=-1, keepdims=True))
    total = moment = np.zeros(logits.shape[:-1], np.float32)
    for index in range(logits.shape[-1]):
        total = total + weights[..., index]
        moment = fma(weights[..., index], np.float32(index), moment)
    return moment / total
