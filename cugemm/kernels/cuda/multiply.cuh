// The inner products of one slice, on tensor cores, dp4a or float units.
//
// All three leave the sums where mma does, so they share one epilogue: in sums[i][j], lane 4g + t
// has pixel 8i + g and weight row 8 * (j / 2) + 2t + j % 2 of its warp's part of the tile.
//
// A `Gemm` says where the operands lie: its depth is kRows by kColumns taps of kRun units, its
// kChannels weight rows are stored as [unit][row], and a tap's units of pixel m lie kUnitPitch
// apart from pixel_offset(m) + tap_offset(row, column) on.

constexpr int kWarpPixels = kTileRows * kTileColumns / kWarpsM;
constexpr int kUnrolledProducts = 640;  // 10 KiB of code

__device__ __forceinline__ int lane() { return threadIdx.x % 32; }

__device__ __forceinline__ int first_warp_pixel() {
  return threadIdx.x / 32 % kWarpsM * kWarpPixels;
}

// An even number of 8-row matrices, `pitch` bytes apart.
template <int kCount>
__device__ __forceinline__ void load_column(unsigned (&to)[kCount], int first, int pitch) {
  first += lane() % 8 * kUnitBytes;
#pragma unroll
  for (int i = 0; i + 4 <= kCount; i += 4) {
    const Words<4> four = load_matrices<4>(first + lane() / 8 * pitch + i * pitch);
#pragma unroll
    for (int j = 0; j < 4; ++j) to[i + j] = four.word[j];
  }
  if constexpr (kCount % 4 != 0) {
    const Words<2> two = load_matrices<2>(first + lane() / 8 % 2 * pitch + (kCount - 2) * pitch);
    to[kCount - 2] = two.word[0];
    to[kCount - 1] = two.word[1];
  }
}

template <class Gemm>
struct Sums {
  static constexpr int kWarpChannels = Gemm::kChannels / kWarpsN;
  static constexpr int kPixels = kWarpPixels / 8, kChannels = kWarpChannels / 4;  // of a lane
  static constexpr int kUnits = Gemm::kRows * Gemm::kColumns * Gemm::kRun;
  Sum at[kPixels][kChannels] = {};

  static __device__ __forceinline__ int first_warp_channel() {
    return kWarpsN == 1 ? 0 : threadIdx.x / 32 / kWarpsM * kWarpChannels;
  }
  static __device__ __forceinline__ int unit_offset(int unit) {
    const int tap = unit / Gemm::kRun;
    return Gemm::tap_offset(tap / Gemm::kColumns, tap % Gemm::kColumns) +
           unit % Gemm::kRun * Gemm::kUnitPitch;
  }
  static __device__ __forceinline__ int weight_offset(int unit, int row) {
    return (unit * Gemm::kChannels + row) * kUnitBytes;
  }

  __device__ __forceinline__ void add_products(int pixels, int weights) {
    weights += first_warp_channel() * kUnitBytes;
    if constexpr (Gemm::kSharesPixels) {
#pragma unroll
      for (int unit = 0; unit < kWindowColumns * kPlanes; ++unit) add_column(pixels, weights, unit);
    } else if constexpr (kEngine == kM8n8k16 || kEngine == kM16n8k32) {
#pragma unroll
      for (int unit = 0; unit + 1 < kUnits; unit += 2) add_mma<2>(pixels, weights, unit);
      if (kUnits % 2) add_mma<1>(pixels, weights, kUnits - 1);
    } else {
      add_by_lanes(pixels, weights);
    }
  }

  // Unrolled whole, this would outgrow the instruction cache. Loops that follow the window's own
  // axes need no division to find a unit.
  __device__ __forceinline__ void add_by_lanes(int pixels, int weights) {
    constexpr int kMostUnits = kUnrolledProducts / (4 * kPixels * kChannels);
    constexpr int kRowUnits = Gemm::kColumns * Gemm::kRun;
    constexpr int kColumnsAtOnce = kRowUnits <= kMostUnits ? Gemm::kColumns : 1;
    constexpr int kUnitsAtOnce = Gemm::kRun <= kMostUnits ? Gemm::kRun : 2;
#pragma unroll 1
    for (int row = 0; row < Gemm::kRows; ++row) {
#pragma unroll kColumnsAtOnce
      for (int column = 0; column < Gemm::kColumns; ++column) {
#pragma unroll kUnitsAtOnce
        for (int unit = 0; unit < Gemm::kRun; ++unit) {
          add_by_lane(pixels + Gemm::tap_offset(row, column) + unit * Gemm::kUnitPitch, weights);
          weights += weight_offset(1, 0);
        }
      }
    }
  }

  // One unit at all taps of a window's column. In a tile eight pixels wide a fragment is one row,
  // and the next output row needs it one tap higher. So each is loaded once, not once a tap.
  __device__ __forceinline__ void add_column(int pixels, int weights, int unit) {
    unsigned a[kPixels + kWindowRows - 1], b[kChannels / 2];
    load_column(a, pixels + Gemm::pixel_offset(first_warp_pixel()) + unit_offset(unit),
                kRowPitch * kUnitBytes);
#pragma unroll
    for (int row = 0; row < kWindowRows; ++row) {
      load_column(b, weights + weight_offset(unit + row * kWindowColumns * kPlanes, 0),
                  weight_offset(0, 8));
#pragma unroll
      for (int i = 0; i < kPixels; ++i) {
#pragma unroll
        for (int j = 0; j < kChannels; j += 2) {
          mma_m8n8k16(at[i][j], at[i][j + 1], a[i + row], b[j / 2]);
        }
      }
    }
  }

  // kDepth units at once, in blocks of 16 pixels by 16 channels.
  template <int kDepth>
  __device__ __forceinline__ void add_mma(int pixels, int weights, int unit) {
    // Word 2d + h of `a` is half h of the pixels at unit d; of `b`, word kDepth * h + d is.
    Words<2 * kDepth> a[kPixels / 2], b[kChannels / 4];
    const int to_second = unit_offset(unit + kDepth - 1) - unit_offset(unit);
#pragma unroll
    for (int i = 0; i < kPixels / 2; ++i) {
      const int row = Gemm::pixel_offset(first_warp_pixel() + 16 * i + lane() % 16);
      a[i] = load_matrices<2 * kDepth>(pixels + row + lane() / 16 * to_second +
                                       unit_offset(unit));
    }
    const int row = kDepth == 2 ? weight_offset(lane() / 8 % 2, lane() / 16 * 8 + lane() % 8)
                                : weight_offset(0, lane() % 16);
#pragma unroll
    for (int j = 0; j < kChannels / 4; ++j) {
      b[j] = load_matrices<2 * kDepth>(weights + row + weight_offset(unit, 16 * j));
    }
    if constexpr (kEngine == kM16n8k32 && kDepth == 2) {
#pragma unroll
      for (int i = 0; i < kPixels; i += 2) {
#pragma unroll
        for (int j = 0; j < kChannels; j += 2) {
          mma_m16n8k32(at[i][j], at[i][j + 1], at[i + 1][j], at[i + 1][j + 1], a[i / 2],
                       b[j / 4].word[j % 4], b[j / 4].word[j % 4 + 1]);
        }
      }
    } else {
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
#pragma unroll
        for (int i = 0; i < kPixels; ++i) {
#pragma unroll
          for (int j = 0; j < kChannels; j += 2) {
            mma_m8n8k16(at[i][j], at[i][j + 1], a[i / 2].word[2 * d + i % 2],
                        b[j / 4].word[j / 2 % 2 * kDepth + d]);
          }
        }
      }
    }
  }

  __device__ __forceinline__ void add_by_lane(int pixels, int weights) {
    Unit a[kPixels];
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const int row = Gemm::pixel_offset(first_warp_pixel() + 8 * i + lane() / 4);
      a[i] = load_shared<4>(pixels + row);
    }
    weights += weight_offset(0, lane() % 4 * 2);
#pragma unroll
    for (int j = 0; j < kChannels; ++j) {
      const Unit b = load_shared<4>(weights + weight_offset(0, j / 2 * 8 + j % 2));
#pragma unroll
      for (int k = 0; k < 4; ++k) {
#pragma unroll
        for (int i = 0; i < kPixels; ++i) {
          if constexpr (kEngine == kDp4a) {
            at[i][j] = dp4a(a[i].word[k], b.word[k], at[i][j]);
          } else {
            at[i][j] =
                __fmaf_rn(__uint_as_float(a[i].word[k]), __uint_as_float(b.word[k]), at[i][j]);
          }
        }
      }
    }
  }
};
