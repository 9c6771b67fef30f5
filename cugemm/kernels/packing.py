"""Laying out int8 weights the way a kernel reads them."""

import numpy as np


def pack(weights: np.ndarray, tile_channels: int, run: int) -> np.ndarray:
    """[n, k] to [n / tile_channels, k / run, tile_channels, run], with zeros to fill both axes."""
    shortfalls = [(0, -weights.shape[0] % tile_channels), (0, -weights.shape[1] % run)]
    if any(after for _, after in shortfalls):
        weights = np.pad(weights, shortfalls)
    # Moving whole runs as single items is several times faster than moving their bytes.
    runs = np.ascontiguousarray(weights).view(f"V{run * weights.itemsize}")
    tiles = runs.reshape(-1, tile_channels, runs.shape[1]).transpose(0, 2, 1)
    return np.ascontiguousarray(tiles[..., None]).view(weights.dtype)
