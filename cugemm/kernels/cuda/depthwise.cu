// A depthwise convolution. A thread makes one quad of kPixels neighbouring pixels, which share
// most of their window.
//
// The window is cut into bands of up to four rows. A column of a band is transposed, so that each
// word holds one channel's rows and one dp4a takes them all. uint16 goes through as two planes of
// bytes. Floats go row by row, in the reference's order.
#include "epilogue.cuh"
#include "generated"

constexpr int kBandRows = kSource == kFloats ? 1 : 4, kPlanes = kSource == kShorts ? 2 : 1;
// Columns whose weights are held at once, and the source's columns that they meet.
constexpr int kColumns = kKernelX <= kMostColumns ? kKernelX : 1;
constexpr int kSpan = (kPixels - 1) * kStrideX + kColumns;

// Word i gets byte i of each row. What stands in for a missing row meets a weight of zero.
template <int kRows>
__device__ __forceinline__ Unit transposed(const Run<kSource> (&rows)[kRows], int plane) {
  const auto row = [&](int index) { return rows[index < kRows ? index : kRows - 1].plane(plane); };
  if (kRows == 1) return filled<4>(row(0));  // packing.py moves the weights to their bytes
  Unit words;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const unsigned pairs = half ? 0x7362 : 0x5140;
    const unsigned upper = __byte_perm(row(0), row(1), pairs);
    const unsigned lower = kRows == 4 ? __byte_perm(row(2), row(3), pairs) : row(2);
    words.word[2 * half] = __byte_perm(upper, lower, kRows == 4 ? 0x5410 : 0x4410 + 0x200 * half);
    words.word[2 * half + 1] =
        __byte_perm(upper, lower, kRows == 4 ? 0x7632 : 0x4532 + 0x200 * half);
  }
  return words;
}

struct Window {
  Pixel corner;  // the source pixel under the first tap
  unsigned channel;
  bool exists;
  Sum sums[kPlanes][kPixels][4] = {};

  template <int kRows>
  __device__ __forceinline__ void add_band(const Step& step, int band) {
    // Signed, since a window may start in the padding. Along a row, offsets are constants.
    const Byte* starts[kRows];
    bool has_row[kRows];
#pragma unroll
    for (int y = 0; y < kRows; ++y) {
      const Pixel at = {corner.sample, corner.y + (band * kBandRows + y) * kDilationY, corner.x};
      starts[y] = step.source.data + channel * value_bytes(kSource) +
                  1ll * int(at.index_in(step.source_size)) * kPixelBytes;
      has_row[y] = exists && unsigned(at.y) < unsigned(step.source_size.y);
    }
    const Byte* band_weights = step.weights + 4 * (band * kKernelX * kChannels + channel);
#pragma unroll 2
    for (int left = 0; left < kKernelX; left += kColumns) {
      Unit weights[kColumns];
#pragma unroll
      for (int x = 0; x < kColumns; ++x) {
        weights[x] = loaded<4>(band_weights + 4 * (left + x) * kChannels);
      }
#pragma unroll
      for (int x = 0; x < kSpan; ++x) {
        const int across = (left + x) * kDilationX;
        const bool has_column = unsigned(corner.x + across) < unsigned(step.source_size.x);
        Run<kSource> rows[kRows];
#pragma unroll
        for (int y = 0; y < kRows; ++y) {
          rows[y].load(starts[y] + 1ll * across * kPixelBytes, has_row[y] && has_column,
                       step.pad_word);
        }
        add_column(rows, weights, x);
      }
    }
  }

  template <int kRows>
  __device__ __forceinline__ void add_column(const Run<kSource> (&rows)[kRows],
                                             const Unit (&weights)[kColumns], int x) {
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      const Unit column = transposed(rows, plane);
#pragma unroll
      for (int p = 0; p < kPixels; ++p) {
        const int tap = x - p * kStrideX;
        if (tap < 0 || tap >= kColumns) continue;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          Sum& sum = sums[plane][p][i];
          const unsigned weight = weights[tap].word[i];
          if (kSource == kFloats) sum = __fmaf_rn(rows[0][i], __uint_as_float(weight), sum);
          else sum = dp4a(column.word[i], weight, sum);
        }
      }
    }
  }
};

KERNEL {
  const Piece mine = my_piece(step);
  Pixel at = pixel_at(step, mine.pixel);
  at.x *= kPixels;
  Window window = {under_tap(step, at, {0, 0}), 4 * mine.piece, mine.exists};
  const Quad quads[] = {Rule::quad_at(step, window.channel)};
  const unsigned first = at.index_in(step.size);
  const auto is_active = [&](int p) { return mine.exists && at.x + p < step.size.x; };

  Rule::Residual<> residuals[kPixels];
#pragma unroll
  for (int p = 0; p < kPixels; ++p) {
    residuals[p] = Rule::residual(step, first + p, window.channel, is_active(p));
  }
#pragma unroll 1
  for (int band = 0; band < kKernelY / kBandRows; ++band) window.add_band<kBandRows>(step, band);
  constexpr int kRowsLeft = kKernelY % kBandRows;
  if (kRowsLeft) window.add_band<kRowsLeft ? kRowsLeft : 1>(step, kKernelY / kBandRows);

#pragma unroll
  for (int p = 0; p < kPixels; ++p) {
    Sum(&sums)[4] = window.sums[0][p];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (kPlanes == 2) sums[i] += 256 * window.sums[kPlanes - 1][p][i];
    }
    store_global(Rule::target(step.target, first + p, window.channel),
                 Rule::finish(step, sums, quads, residuals[p]), is_active(p));
  }
}
