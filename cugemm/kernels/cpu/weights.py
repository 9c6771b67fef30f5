"""What the CPU kernels need to know about a layer's weights, worked out once when planning."""

import numpy as np

from cugemm.kernels.packing import pack


def activation_limits(weights: np.ndarray) -> list[np.ndarray]:
    """For int8 [n, k], the largest activation at which vpmaddubsw is exact, per 16 channels.

    There is one array each for 1, 2 and 4 steps fused. A 16-bit lane adds two neighbouring products
    from each step, and stays in range if activation * (sum of like-signed weights) does.
    """
    limits = []
    by_sign = np.stack([np.maximum(weights, 0), -np.minimum(weights, 0)]).view(np.uint8)
    pairs = by_sign.view(np.uint16)
    # Each uint32 holds the two lanes of one step, and adding them cannot carry across.
    steps = ((pairs & 255) + (pairs >> 8)).view(np.uint32)
    for _ in (1, 2, 4):
        heaviest = steps.view(np.uint16).reshape(2, len(weights) // 16, -1).max(axis=(0, 2))
        limits.append(np.minimum(255, 32767 // np.maximum(heaviest, 1)))
        steps = steps[..., 0:-1:2] + steps[..., 1::2]
    return limits


def suits_winograd(weights: np.ndarray) -> bool:
    """Whether every sum of int8 [n, 3, 3, c] with bytes stays below 2^25 in size."""
    rows = weights.reshape(len(weights), -1)
    sizes = np.abs(rows).view(np.uint8).sum(axis=1, dtype=np.int64)
    heavier_side = (sizes + np.abs(rows.sum(axis=1, dtype=np.int64))) // 2
    return bool(255 * heavier_side.max() < 2**25)


def winograd_weights(weights: np.ndarray, target: np.ndarray) -> None:
    """Fill int16 [6, 6, c * n] with G w G^T, each position packed for a tile of all n channels."""
    taps = pack(weights.reshape(len(weights), -1).astype(np.int16), len(weights), 2)
    half = np.empty((3, 6, target.shape[-1]), np.int16)
    _spread(taps.reshape(3, 3, -1).transpose(1, 0, 2), half.transpose(1, 0, 2))
    _spread(half, target)


def _spread(taps: np.ndarray, result: np.ndarray) -> None:
    """24 G times three taps; the last row is scaled by 6 instead, to fit int16."""
    a, b, c = taps
    np.multiply(a, 6, out=result[0])
    even, odd = (a + c) * -4, b * 4
    np.subtract(even, odd, out=result[1])
    np.add(even, odd, out=result[2])
    even, odd = a + c * 4, b + b
    np.add(even, odd, out=result[3])
    np.subtract(even, odd, out=result[4])
    np.multiply(c, 6, out=result[5])
