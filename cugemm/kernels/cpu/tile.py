"""The inner loop: a tile of pixels by output channels, summed in registers.

A step is four bytes of one pixel's depth. Weights are [step, channel, 4 bytes]. Sums go to
int32 [channel // 16, pixel, 16].
"""

from functools import cache
from itertools import product
from typing import Any

from llvmlite import ir
from numba import int8, int32, types, uint8
from numba.extending import intrinsic

from cugemm.kernels.cpu.dot import DOTS
from cugemm.kernels.cpu.parameters import SUMS_PLANE_BYTES, SUMS_ROW_BYTES
from cugemm.kernels.cpu.target import ISA, inlined
from cugemm.kernels.cpu.vector import INT32, Vector, broadcast, load, pointer, primitive, store

ROWS = ISA.tile_rows
_REGISTER = ir.VectorType(INT32, ISA.lanes)


def multiplier(dot: str, channels: int, *, unroll: int = 1, fused: int = 1) -> Any:
    """Make `multiply(source, row_bytes, advance_bytes, weights, turns, start, sums)`.

    Each turn takes `unroll` steps, then moves the source on by `advance_bytes`. One dot product
    takes `fused` steps. Totals begin at the int32 [channels] at `start`.
    """
    if dot == "loops":
        return _multiply_with_loops
    columns = range(0, channels, ISA.lanes)
    places = [(row, column) for row in range(ROWS) for column in columns]
    tile = types.UniTuple(Vector(int32, ISA.lanes), len(places))
    weight_bytes = 4 * channels * unroll

    @intrinsic
    def begin(_: Any, start: Any) -> Any:
        def emit(context: Any, builder: Any, at: Any) -> Any:
            firsts = [
                builder.load(pointer(builder, at, _REGISTER, 4 * c), align=4) for c in columns
            ]
            return context.make_tuple(builder, tile, firsts * ROWS)

        return primitive(tile, (types.intp,), emit)

    @intrinsic
    def turn(_: Any, totals: Any, source: Any, row_bytes: Any, weights: Any) -> Any:
        def emit(context: Any, builder: Any, totals: Any, at: Any, stride: Any, table: Any) -> Any:
            def activations(row: int, step: int) -> Any:
                row_start = builder.add(at, builder.mul(stride, stride.type(row)))
                word = builder.load(pointer(builder, row_start, INT32, 4 * step), align=1)
                return broadcast(builder, word, ISA.lanes)

            def load_weights(column: int, step: int) -> Any:
                offset = 4 * (step * channels + column)
                return builder.load(pointer(builder, table, _REGISTER, offset), align=4)

            # Several steps of weights do not fit in registers, so each row reads them afresh.
            weights = cache(load_weights) if fused == 1 else load_weights
            for first, row in product(range(0, unroll, fused), range(ROWS)):
                indices = range(row * len(columns), (row + 1) * len(columns))
                partials = [builder.extract_value(totals, index) for index in indices]
                steps = (
                    (activations(row, step), [weights(column, step) for column in columns])
                    for step in range(first, first + fused)
                )
                for index, total in zip(indices, DOTS[dot](builder, partials, steps), strict=True):
                    totals = builder.insert_value(totals, total, index)
            return totals

        return primitive(tile, (tile, types.intp, types.intp, types.intp), emit)

    @intrinsic
    def end(_: Any, totals: Any, sums: Any) -> Any:
        def emit(_: Any, builder: Any, totals: Any, at: Any) -> None:
            for index, (row, column) in enumerate(places):
                offset = column // 16 * SUMS_PLANE_BYTES + row * SUMS_ROW_BYTES + column % 16 * 4
                place = pointer(builder, at, _REGISTER, offset)
                builder.store(builder.extract_value(totals, index), place, align=4)

        return primitive(types.void, (tile, types.intp), emit)

    @inlined
    def multiply(
        source: int,
        row_bytes: int,
        advance_bytes: int,
        weights: int,
        turns: int,
        start: int,
        sums: int,
    ) -> None:
        totals = begin(start)
        last = weights + turns * weight_bytes
        while True:
            totals = turn(totals, source, row_bytes, weights)
            source += advance_bytes
            weights += weight_bytes
            if weights == last:
                break
        end(totals, sums)

    return multiply


@inlined
def _multiply_with_loops(
    source: int, row_bytes: int, advance_bytes: int, weights: int, turns: int, start: int, sums: int
) -> None:
    """Its weights are [channel, depth], so that LLVM can vectorize the sum if it knows how."""
    depth = turns * advance_bytes
    for row in range(ROWS):
        for channel in range(16):
            total = load(int32, start + 4 * channel)
            for k in range(depth):
                activation = load(uint8, source + row * row_bytes + k)
                total = int32(total + activation * load(int8, weights + channel * depth + k))
            store(sums + row * SUMS_ROW_BYTES + 4 * channel, total)
