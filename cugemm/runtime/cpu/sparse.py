"""The records of a convolution that skips zeros, and the count that chooses it at run time."""

import numpy as np

from cugemm.kernels.cpu.isa import InstructionSet
from cugemm.kernels.cpu.parameters import LINE_CHANNELS, MAX_SPARSE_PIXELS, SAMPLED_PIXELS
from cugemm.plan import UINT8, Buffer, Conv, divide_up, round_up
from cugemm.runtime.cpu.encoded import Encoded
from cugemm.runtime.cpu.epilogues import encode_epilogue, encode_window

# Measured on Zen 5.
_RUN_CYCLES = 30  # to start one row of a window, mostly a mispredicted branch
_TOTAL_CYCLES = 40  # to begin a pixel's line of sums, and copy it for the epilogue
_VALUE_CYCLES, _ENTRY_CYCLES = 0.4, 2.5  # to list each of the source's values, and each not zero
_LEAST_MACS = 4_000_000
# Few inputs are sparser than this, and a second copy of the weights costs memory and loading time.
_LEAST_DENSITY, _LEAST_POINTWISE_DENSITY = 0.15, 0.4


def _band_rows(step: Conv) -> int:
    return min(MAX_SPARSE_PIXELS // step.target.width, step.target.height)


def _run_taps(step: Conv) -> int:
    return step.kernel[1] if step.dilation[1] == 1 else 1


def _listed_pixels(step: Conv, target_rows: int) -> int:
    reach = (step.kernel[0] - 1) * step.dilation[0] + 1
    return min((target_rows - 1) * step.stride[0] + reach, step.source.height) * step.source.width


def highest_density(step: Conv, isa: InstructionSet, lanes: int, dense_cycles: float) -> float:
    """Up to what share of nonzero inputs this beats the dense kernel, or 0 if hardly ever."""
    source = step.source
    if (
        not isa.sparse_cycles
        or (source.dtype, step.pad_value) != (UINT8, 0)
        or source.is_thin
        or step.target.width > MAX_SPARSE_PIXELS
        or step.macs < _LEAST_MACS
    ):
        return 0
    rows = _band_rows(step)
    bands, lines = divide_up(step.target.height, rows), divide_up(len(step.weights), LINE_CHANNELS)
    # These count one thread: it takes whole lines, and makes the list of each band that it enters.
    totals = divide_up(bands * lines, lanes) * step.target.pixels / bands
    taps = totals * step.kernel[0] * step.kernel[1]
    runs, group_cycles = taps / _run_taps(step), taps * isa.sparse_cycles
    values = divide_up(bands, lanes) * _listed_pixels(step, rows) * source.channels
    overhead = totals * _TOTAL_CYCLES + runs * _RUN_CYCLES + values * _VALUE_CYCLES
    when_empty = overhead + group_cycles / 2
    more_when_full = values * _ENTRY_CYCLES + group_cycles * source.channels / 4
    density = (dense_cycles / lanes - when_empty) / more_when_full
    least = _LEAST_POINTWISE_DENSITY if step.kernel == (1, 1) else _LEAST_DENSITY
    return density if density >= least else 0


def encode_sparse(step: Conv, isa: InstructionSet, dense: Encoded, density: float) -> list[Encoded]:
    """The count, and both kernels, of which it lets one run."""
    source, gate = step.source, Buffer(1, 1, 16).view()
    count = Encoded("count", dense.lanes, views={"source": source, "other": gate})
    count.cut("sparse.choose", 1, 1)
    count.set(byte_limit=int(density * SAMPLED_PIXELS * source.channels))

    sparse = Encoded(f"{dense.label} or sparse", dense.lanes)
    encode_epilogue(sparse, step, float_sums=False)
    encode_window(sparse, step)
    _, rows = sparse.cut("sparse.convolve", step.target.height, _band_rows(step))
    parts = sparse.cut_channels(step.target.channels, LINE_CHANNELS, LINE_CHANNELS)
    lines = _weight_lines(step.weights, isa)
    parts["weights"] = sparse.keep(lines) + np.arange(len(parts)) * lines[0].nbytes
    set_bits = np.argsort(~np.arange(256)[:, None] >> np.arange(8) & 1, axis=1, kind="stable")
    listed = _listed_pixels(step, rows)
    entries = (1 + isa.may_saturate) * listed * source.channels + 8
    offsets_offset = round_up(4 * (listed + 1), 64)
    sparse.set(
        block_width=_run_taps(step),
        depth=_run_taps(step) * source.channels * LINE_CHANNELS,
        table=sparse.keep(np.pad(step.epilogue.sum_offset, (0, LINE_CHANNELS))),
        columns=sparse.keep(64 * set_bits.astype(np.int32)),
        offsets_offset=offsets_offset,
        values_offset=offsets_offset + 4 * entries,
    )
    totals_bytes = 4 * LINE_CHANNELS * rows * step.target.width
    sparse.staging_bytes = totals_bytes + offsets_offset + 5 * entries
    for value, each in enumerate((dense, sparse)):
        each.views["gate"] = gate
        each.set(gate_value=value)
    return [count, dense, sparse]


def _weight_lines(weights: np.ndarray, isa: InstructionSet) -> np.ndarray:
    """[part, taps and channels, a cache line], ordered so that interleaving sorts the channels."""
    rows = weights.reshape(len(weights), -1)
    if filler := -len(rows) % LINE_CHANNELS:
        rows = np.pad(rows, [(0, filler), (0, 0)])
    # The channels of a line are [register, result, 128-bit lane, 4].
    shaped = rows.reshape(-1, 16 // isa.lanes, 4, isa.lanes // 4, 4, rows.shape[1])
    return shaped.transpose(0, 5, 1, 3, 2, 4)
