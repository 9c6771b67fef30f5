// The epilogue on a feature map, on its product with another, or on a GEMM's sums. A thread does
// one quad of kPixels neighbouring pixels.
#include "epilogue.cuh"
#include "generated"

KERNEL {
  const Piece mine = my_piece(step);
  const unsigned first = mine.pixel * kPixels, column = 4 * kColumns * mine.piece;
  Quad quads[kColumns];
#pragma unroll
  for (int q = 0; q < kColumns; ++q) quads[q] = Rule::quad_at(step, column + 4 * q);

  Run<kSource, kColumns> sources[kPixels];
  Run<kFactor> factors[kPixels];
  Rule::Residual<> residuals[kPixels];
#pragma unroll
  for (int p = 0; p < kPixels; ++p) {
    const bool active = first + p < unsigned(step.pixels);
    sources[p].load(step.source, first + p, column, active);
    residuals[p] = Rule::residual(step, first + p, column, active);
    if (kFactor != kNothing) {
      const Pixel at = pixel_at(step, first + p);
      const Pair size = step.source_size;
      const Pixel repeated = {at.sample, min(at.y, size.y - 1), min(at.x, size.x - 1)};
      factors[p].load(step.extra, repeated.index_in(size), column, active);
    }
  }
#pragma unroll
  for (int p = 0; p < kPixels; ++p) {
    Sum sums[4 * kColumns];
#pragma unroll
    for (int i = 0; i < 4 * kColumns; ++i) sums[i] = sources[p][i];
    const auto stored =
        kFactor == kNothing
            ? Rule::finish(step, sums, quads, residuals[p])
            : Rule::finish_product(step, sources[p], factors[p], next, quads[0], residuals[p]);
    store_global(Rule::target(step.target, first + p, column), stored,
                 first + p < unsigned(step.pixels));
  }
}
