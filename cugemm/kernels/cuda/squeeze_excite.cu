// Squeeze-excite: a global average, two dense layers, and the product with their result.
//
// Every block of a sample works out the whole gate, which is quicker than waiting for another
// launch, and then multiplies its share of the pixels. `step` describes the product, and `next`
// the rest: `source` is pooled, and the three vectors go to `residual`, `extra` and `target`.
#include "epilogue.cuh"
#include "parts.cuh"
#include "generated"

// In shared memory: the parts' sums, the tables of the first three epilogues, and their results.
constexpr int kPoolTable = kThreads * kUnitBytes;
constexpr int kHiddenTable = kPoolTable + kChannels * kTableBytesPerChannel;
constexpr int kGateTable = kHiddenTable + kHidden * value_bytes(kPooled) * kTableBytesPerChannel;
constexpr int kVectors = kGateTable + kChannels * value_bytes(kSqueezed) * kTableBytesPerChannel;
constexpr int kHiddenVector = kVectors + 2 * kChannels, kGateVector = kHiddenVector + 2 * kHidden;

using MapBlock = Parts<kChannels / 4>;
constexpr int kMapParts = kThreads / (kChannels / 4);

__device__ __forceinline__ Quad shared_quad(int table, int column) {
  return load_quad(column, [=](int at) { return load_shared<4>(table + at); });
}

template <int kFormat>
__device__ __forceinline__ Run<kFormat> shared_run(int vector, int quad) {
  constexpr int kWords = value_bytes(kFormat);
  const Words<kWords> words = load_shared<kWords>(vector + 4 * kWords * quad);
  Run<kFormat> run;
#pragma unroll
  for (int i = 0; i < kWords; ++i) run.word[i] = words.word[i];
  return run;
}

// Hands a quad to the block, and stores it for traces.
template <int kWords>
__device__ __forceinline__ void publish(const Words<kWords>& quad, int vector, const Map& map) {
  store_shared(vector + threadIdx.x * sizeof quad, quad, true);
  store_global(address(map, blockIdx.z, threadIdx.x * sizeof quad), quad, blockIdx.x == 0);
}

// The weights are [kDepth / 4][kOutputs] words.
template <int kDepth, int kOutputs, int kFormat>
struct Dense {
  using Block = Parts<kOutputs / 4>;
  static constexpr int kParts = kThreads / (kOutputs / 4), kTurns = divide_up(kDepth / 4, kParts);
  static constexpr int kPlanes = value_bytes(kFormat);
  Unit weights[kTurns];
  int sums[4 * kPlanes] = {};

  static __device__ __forceinline__ bool has(int turn) {
    return Block::part() < kParts && turn * kParts + Block::part() < kDepth / 4;
  }

  __device__ __forceinline__ void load(const Byte* from) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      weights[turn] = loaded<4>(from + 4 * turn * kParts * kOutputs + threadIdx.x * 16, has(turn));
    }
  }

  __device__ __forceinline__ void multiply(int vector) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const auto run = shared_run<kFormat>(vector, has(turn) ? turn * kParts + Block::part() : 0);
#pragma unroll
      for (int i = 0; i < 4 * kPlanes; ++i) {
        sums[i] = dp4a(run.plane(i / 4), weights[turn].word[i % 4], sums[i]);
      }
    }
  }

  template <class Rule>
  __device__ __forceinline__ void finish(const Step& step, int table, int vector, const Map& map) {
    Quad quads[kPlanes];
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      if (plane) __syncthreads();
      Block::template add_up<kBytes>(sums + 4 * plane);
    }
    if (Block::part() == 0) {
#pragma unroll
      for (int q = 0; q < kPlanes; ++q) {
        quads[q] = shared_quad(table, 4 * (kPlanes * threadIdx.x + q));
      }
      publish(Rule::finish(step, sums, quads, {}), vector, map);
    }
    __syncthreads();
  }
};

KERNEL {
#pragma unroll
  for (int first = 0; first < kVectors - kPoolTable; first += kThreads * kUnitBytes) {
    const int at = first + threadIdx.x * kUnitBytes;
    const bool exists = at < kVectors - kPoolTable;
    store_shared(kPoolTable + at, loaded<4>(next.table + at, exists), exists);
  }
  Dense<kChannels, kHidden, kPooled> squeeze;
  squeeze.load(next.weights);
  const unsigned channel = 4 * MapBlock::lane();
  const bool has_part = MapBlock::part() < kMapParts;
  __syncthreads();

  int sums[4] = {};
  const auto load = [&](Run<kSource>& run, unsigned at, bool exists) {
    run.load(next.source, blockIdx.z * kArea + at, channel, exists && has_part);
  };
  constexpr int kSpareWords = sizeof squeeze.weights > 2 * kUnitBytes ? 8 : 26;
  add_taps<kSource, kArea, kMapParts, kSpareWords>(sums, MapBlock::part(), load);
  MapBlock::add_up<kSource>(sums);
  if (MapBlock::part() == 0) {
    const float factor = __uint_as_float(kAverageBits);
    const Quad quad = shared_quad(kPoolTable, channel);
    publish(finish_average<PoolRule>(step, sums, factor, quad, {}), kVectors, next.residual);
  }
  __syncthreads();

  // Each stage's constants are on their way while the one before adds up.
  squeeze.multiply(kVectors);
  Dense<kHidden, kChannels, kSqueezed> excite;
  excite.load(next.weights + kChannels * kHidden);
  squeeze.finish<HiddenRule>(step, kHiddenTable, kHiddenVector, next.extra);
  excite.multiply(kHiddenVector);
  excite.finish<GateRule>(step, kGateTable, kGateVector, next.target);
  const Quad quad = Rule::quad_at(step, channel);

  const auto gate = shared_run<kFactor>(kGateVector, MapBlock::lane());
  const unsigned area = step.size.y * step.size.x, pitch = step.slices * kMapParts;
  constexpr int kAtOnce = 4;
#pragma unroll 1
  for (unsigned first = blockIdx.x * kMapParts; first < area; first += kAtOnce * pitch) {
    Run<kGated> sources[kAtOnce];
    Rule::Residual<> residuals[kAtOnce];
    const unsigned place = first + MapBlock::part(), pixel = blockIdx.z * area + place;
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      const bool active = has_part && place + j * pitch < area;
      sources[j].load(step.source, pixel + j * pitch, channel, active);
      residuals[j] = Rule::residual(step, pixel + j * pitch, channel, active);
    }
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      if (first + j * pitch >= area) break;
      store_global(Rule::target(step.target, pixel + j * pitch, channel),
                   Rule::finish_product(step, sources[j], gate, next, quad, residuals[j]),
                   has_part && place + j * pitch < area);
    }
  }
}
