"""Self-test cases for the steps of a YOLOv8: uint8 convolutions on many shapes, and its head."""

from collections.abc import Iterator
from itertools import product

from cugemm.plan import UINT8, Activation
from cugemm.runtime.selftest.builder import FILLS, Case, CaseBuilder, ConvShape, Ending, Fill

# A 1x1 convolution is a plain GEMM: m pixels, n outputs, k channels.
_GEMMS = (
    ConvShape((1, 1), 16, 16),
    ConvShape((1, 63), 32, 48),
    ConvShape((8, 8), 64, 64),
    ConvShape((5, 13), 48, 80),
    ConvShape((3, 43), 272, 144),
    ConvShape((1, 7), 2064, 32),
)
_CONVOLUTIONS = (
    ConvShape((1, 1), 16, 16, (3, 3)),
    ConvShape((9, 17), 16, 16, (3, 3)),
    ConvShape((16, 8), 32, 32, (3, 3)),
    ConvShape((7, 11), 80, 80, (3, 3)),
    ConvShape((5, 6), 256, 144, (3, 3)),
    ConvShape((13, 14), 96, 64, (3, 3)),
    ConvShape((6, 19), 48, 32, (3, 3), padding=(0, 0)),
    ConvShape((18, 34), 4, 16, (3, 3), (2, 2)),
    ConvShape((13, 15), 4, 48, (6, 6), (2, 2), padding=(2, 2)),
    ConvShape((6, 7), 4, 32, (3, 3)),
    ConvShape((15, 21), 16, 32, (3, 3), (2, 2)),
    ConvShape((10, 8), 64, 128, (3, 3), (2, 2)),
    ConvShape((9, 9), 32, 64, (1, 1), (2, 2)),
    ConvShape((1, 37), 16, 32, (1, 5)),
    ConvShape((11, 12), 32, 16, (3, 2), (1, 3), (2, 3)),
)


def conv_case(shape: ConvShape, fill: Fill, seed: int = 0, batch: int = 1) -> Case:
    """One shape twice: with an epilogue that the seed picks, and wide, which shows every sum."""
    builder = CaseBuilder(seed, fill, batch)
    source = builder.source(shape.size, shape.channels)
    activation = (Activation.SILU, Activation.RELU, Activation.NONE)[seed // 2 % 3]
    builder.conv(shape, activation, source=source, residual=seed % 2 == 1)
    builder.conv(shape, Activation.NONE, source=source, wide=True)
    kernel = "x".join(map(str, shape.kernel))
    return builder.finish(
        f"{kernel} conv, stride {shape.stride}, {shape.channels} to {shape.outputs} channels "
        f"on {shape.size}, {fill}"
    )


def _network_case() -> Case:
    """A little of everything that a detector has, for a batch of two."""
    builder = CaseBuilder(batch=2)
    stem = ConvShape((20, 28), 4, 16, (3, 3), (2, 2))
    fine = builder.conv(stem, source=builder.rough_source(stem.size, 3))
    coarse = builder.conv(ConvShape((10, 14), 16, 32, (3, 3), (2, 2)), source=fine)
    coarse = builder.conv(ConvShape((5, 7), 32, 32, (3, 3)), source=coarse, residual=True)
    pooled = builder.max_pool(coarse, (3, 3), (1, 1), (1, 1))
    builder.head([builder.upsample(pooled, (2, 2)), coarse], classes=3, bins=16)
    return builder.finish("small detector")


def _other_cases() -> Iterator[Case]:
    builder = CaseBuilder()
    pooled = source = builder.source((7, 9), 48)
    for _ in range(3):
        pooled = builder.max_pool(pooled, (5, 5), (1, 1), (2, 2))
    builder.max_pool(source, (3, 2), (2, 1), (1, 0))
    builder.upsample(source, (2, 3))
    yield builder.finish("pools and upsampling")

    builder = CaseBuilder(batch=3)
    source = builder.rough_source((3, 11), 21)
    activations = (Activation.NONE, Activation.RELU, Activation.SILU)
    for activation, residual in product(activations, (None, UINT8)):
        builder.rescale(source, Ending(activation, residual=residual))
    yield builder.finish("adds and activations")

    builder = CaseBuilder()
    builder.head([builder.source((3, 5), 16), builder.source((1, 1), 32)], classes=19, bins=7)
    yield builder.finish("head with odd sizes")


def cases(quick: bool = False) -> Iterator[Case]:
    """A YOLOv8's steps on many shapes. With `quick`, the few that guard a device's first use."""
    yield _network_case()
    if quick:
        yield conv_case(ConvShape((5, 9), 48, 80, (3, 3)), "extremes")
        return
    for seed, (shape, fill) in enumerate(product(_GEMMS + _CONVOLUTIONS, FILLS)):
        yield conv_case(shape, fill, seed + seed // 6)
    yield from _other_cases()
