// Bilinear interpolation, one quad a thread. `weights` has a unit for each target row, then for
// each column: two source indices and the second's share.
#include "epilogue.cuh"
#include "generated"

__device__ __forceinline__ float between(float first, float second, const Unit& taps) {
  return __fmaf_rn(__fsub_rn(second, first), __uint_as_float(taps.word[2]), first);
}

KERNEL {
  const Piece mine = my_piece(step);
  const Pixel at = pixel_at(step, mine.pixel);
  const unsigned channel = 4 * mine.piece;
  const Unit rows = loaded<4>(step.weights + kUnitBytes * at.y);
  const Unit columns = loaded<4>(step.weights + kUnitBytes * (step.size.y + at.x));
  const Quad quad = Rule::quad_at(step, channel);

  const auto residual = Rule::residual(step, mine.pixel, channel, mine.exists);
  Run<kSource> corners[4];
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const Pixel corner = {at.sample, int(rows.word[k / 2]), int(columns.word[k % 2])};
    corners[k].load(step.source, corner.index_in(step.source_size), channel, mine.exists);
  }
  float values[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto corner = [&](int k) { return quad.centred(i, corners[k][i]); };
    values[i] = between(between(corner(0), corner(1), columns),
                        between(corner(2), corner(3), columns), rows);
  }
  store_global(Rule::target(step.target, mine.pixel, channel),
               Rule::finish_centred(step, values, quad, residual), mine.exists);
}
