// A convolution as an implicit GEMM. A block makes a tile of pixels by kTileChannels channels.
// If kNextChannels is not 0, it goes on to a 1x1 convolution of that tile, described by `next`.
//
// Shared memory holds the constants (the epilogue's table, then the next layer's table and
// weights) and kBuffers slices. The tile handed to the next layer takes the slices' place.
#include "epilogue.cuh"
#include "staging.cuh"
#include "multiply.cuh"
#include "generated"

constexpr int kNextTable = kTileChannels * kTableBytesPerChannel;
constexpr int kNextWeights = kNextTable + kNextChannels * kTableBytesPerChannel;
constexpr int kFirstBuffer = kNextWeights + kNextChannels * kTileChannels;

struct PatchGemm {
  static constexpr int kRows = kWindowRows, kColumns = kWindowColumns, kRun = kPlanes;
  static constexpr int kChannels = kTileChannels, kUnitPitch = kPlanePitch * kUnitBytes;
  static constexpr int kHalves = kSourceHalves;
  static constexpr bool kSharesPixels = kSharesRows;

  static __device__ __forceinline__ int pixel_offset(unsigned m) {
    return (m / kTileColumns * kStrideY * kRowPitch + m % kTileColumns) * kUnitBytes;
  }
  static __device__ __forceinline__ int tap_offset(unsigned row, unsigned column) {
    const unsigned y = row * kDilationY, x = column * kDilationX;
    return (y * kRowPitch + x % kStrideX * kPhasePitch + x / kStrideX) * kUnitBytes;
  }
};

struct NextGemm {
  static constexpr int kRows = 1, kColumns = 1, kRun = kTileChannels / kUnitBytes;
  static constexpr int kUnitPitch = kHandoverPitch * kUnitBytes, kHalves = 1;
  static constexpr int kChannels = kNextChannels ? kNextChannels : kTileChannels;
  static constexpr bool kSharesPixels = false;

  static __device__ __forceinline__ int pixel_offset(unsigned m) { return m * kUnitBytes; }
  static __device__ __forceinline__ int tap_offset(unsigned, unsigned) { return 0; }
};

// packing.py orders the weight rows so that a lane's sums from kFirst on are neighbouring
// channels, and four lanes fill a 32-byte sector or more. So stores need no transposition.
template <class Rule, bool kHandsOver, int kFirst = 0, class Gemm>
__device__ __forceinline__ void write_tile(const Step& step, const Sums<Gemm>& sums, Pixel corner,
                                           int table) {
  constexpr int kLeft = Sums<Gemm>::kChannels - kFirst;
  constexpr int kQuads = Rule::kTakesEight && kLeft >= 8 ? 2 : 1;
  const int in_tile = sums.first_warp_channel() + 4 * kFirst + lane() % 4 * 4 * kQuads;
  const int channel = blockIdx.y * Gemm::kChannels + in_tile;
  Quad quads[kQuads];
#pragma unroll
  for (int q = 0; q < kQuads; ++q) {
    quads[q] = load_quad(in_tile + 4 * q, [=](int at) { return load_shared<4>(table + at); });
    Rule::load_slope(quads[q], step, channel + 4 * q, channel < step.channels);
  }
  const auto row = [](int i) { return unsigned(first_warp_pixel() + 8 * i + lane() / 4); };
  const auto place = [&](int i) -> Pixel {
    return {corner.sample, corner.y + int(kTileRows == 1 ? 0 : row(i) / kTileColumns),
            corner.x + int(kTileRows == 1 ? row(i) : row(i) % kTileColumns)};
  };
  const auto is_active = [&](int i) {
    return place(i).is_within(step.size) && channel < step.channels;
  };
  // Residuals load together, as far as registers allow: a load cannot pass a store.
  using Residual = typename Rule::template Residual<kQuads>;
  constexpr int kPixels = Sums<Gemm>::kPixels, kAtOnce = divide_up(16, Residual::kWords);
  Residual residuals[kPixels];
#pragma unroll
  for (int i = 0; i < kPixels; ++i) {
#pragma unroll
    for (int j = i; j < (i % kAtOnce ? i : min(i + kAtOnce, kPixels)); ++j) {
      const unsigned pixel = place(j).index_in(step.size);
      residuals[j] = Rule::template residual<kQuads>(step, pixel, channel, is_active(j));
    }
    const unsigned m = row(i);
    const auto stored = Rule::finish(step, &sums.at[i][kFirst], quads, residuals[i]);
    // A tile that only the next layer reads has no target.
    store_global(Rule::target(step.target, place(i).index_in(step.size), channel), stored,
                 is_active(i) && (!kHandsOver || step.target.data));
    if (kHandsOver) {
      const int unit = unsigned(in_tile) / kUnitBytes * NextGemm::kUnitPitch;
      const int to = kFirstBuffer + NextGemm::pixel_offset(m) + unit;
      store_shared(to + unsigned(in_tile) % kUnitBytes, stored, true);
    }
  }
  if constexpr (kLeft > 4 * kQuads) {
    write_tile<Rule, kHandsOver, kFirst + 4 * kQuads>(step, sums, corner, table);
  }
}

__device__ __forceinline__ int buffer_after(int buffer, int count) {
  buffer += count * kBufferBytes;
  return buffer < kFirstBuffer + kBuffers * kBufferBytes ? buffer
                                                         : buffer - kBuffers * kBufferBytes;
}

KERNEL {
  // A flat layer's pixels, over the whole batch, form one long row.
  Pixel corner = {0, 0, int(blockIdx.x * kTileColumns)};
  if (!kFlat) {
    const unsigned row = quotient(blockIdx.x, step.tiles_across);
    const unsigned column = blockIdx.x - row * step.tiles_across.value;
    corner = {int(blockIdx.z), int(row * kTileRows), int(column * kTileColumns)};
  }
  const int slices = kOneSlice ? 1 : step.slices;
  const Byte* next_weights = step.weights + size_t(blockIdx.y * slices) * kWeightUnits * kUnitBytes;

  Patch patch;
  Transfer<kWeightUnits> weights;
  const auto start_slice = [&](int buffer) {
    weights.start(buffer + kPatchBytes, next_weights);
    next_weights += kWeightUnits * kUnitBytes;
    patch.start(step, buffer);
  };
  Transfer<kFirstBuffer / kUnitBytes> constants;
  constants.start(0, step.table + blockIdx.y * kNextTable);
  patch.corner = corner;
  patch.aim(step);

  // Slices in flight while one is multiplied. Registers hold one; cp.async fills spare buffers.
  constexpr int kAhead = kAsync && kBuffers > 1 ? kBuffers - 1 : 1;
#pragma unroll
  for (int slice = 0; slice < kAhead; ++slice) {
    if (slice == 0 || slice < slices) start_slice(buffer_after(kFirstBuffer, slice));
    if constexpr (kAsync) commit_copies();
  }
  constants.land(0);
#pragma unroll
  for (int i = 0; i < (kWalksTaps ? 0 : kBuffers); ++i) patch.pad(buffer_after(kFirstBuffer, i));

  Sums<PatchGemm> sums;
  int buffer = kFirstBuffer, slice = 0;
#pragma unroll 1
  do {
    if constexpr (kAsync) wait_for_copies<kAhead - 1>();
    if (kBuffers == 1 && slice > 0) __syncthreads();
    weights.land(buffer + kPatchBytes);
    patch.land(buffer);
    __syncthreads();
    if (slice + kAhead < slices) start_slice(buffer_after(buffer, kAhead));
    // Empty groups too, so that the count of groups in flight stays the same.
    if constexpr (kAsync) commit_copies();
    sums.add_products(buffer, buffer + kPatchBytes);
    if (kBuffers > 1) buffer = buffer_after(buffer, 1);
  } while (++slice < slices);

  if (kNextChannels) __syncthreads();
  write_tile<Rule, (kNextChannels > 0)>(step, sums, corner, 0);
  if constexpr (kNextChannels > 0) {
    __syncthreads();
    Sums<NextGemm> next_sums;
    next_sums.add_products(kFirstBuffer, kNextWeights);
    write_tile<NextRule, false>(next, next_sums, corner, kNextTable);
  }
}
