// From sums to stored values: the twin of reference.epilogue, for every kernel that has one.

using Sum = Choice<kSource == kFloats, float, int>::Type;

// The epilogue's numbers for four channels, as packing.epilogue_table lays them out.
struct Quad {
  Unit sum_offset, scale, bias, inverse_step, zero_point;
};
constexpr int kTableBytesPerChannel = sizeof(Quad) / 4;

template <class LoadUnit>
__device__ __forceinline__ Quad load_quad(int first_channel, LoadUnit load) {
  const int at = first_channel * kTableBytesPerChannel;
  return {load(at), load(at + 16), load(at + 32), load(at + 48), load(at + 64)};
}

template <int kActivation, bool kAddsResidual, int kFormat>
struct Epilogue {
  static constexpr bool kWritesBytes = kFormat == kBytes;
  static constexpr int kValueBytes = kWritesBytes ? 1 : 4;

  // Finishes 4 * kQuads neighbouring channels of one pixel, and returns what the target stores.
  template <int kQuads>
  static __device__ __forceinline__ auto finish(const Step& step, const Sum* sums,
                                                const Quad (&quads)[kQuads], unsigned pixel,
                                                int channel, bool active) {
    constexpr int kResidualBytes = kSource == kFloats ? 4 : 1;
    Words<kQuads * kValueBytes> stored;
    // Merged into one load where the residual is bytes; floats come a quad at a time.
    Words<kQuads> bytes = filled<kQuads>(0);
    const Byte* residual = address(step.residual, pixel, channel * kResidualBytes);
    if (kAddsResidual && kSource != kFloats) load_global(bytes, residual, active);
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      const Quad& quad = quads[q];
      Unit floats = filled<4>(0);
      if (kAddsResidual && kSource == kFloats) load_global(floats, residual + 16 * q, active);
      int steps[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float value = __fmaf_rn(float(sums[4 * q + i] + Sum(int(quad.sum_offset.word[i]))),
                                __uint_as_float(quad.scale.word[i]),
                                __uint_as_float(quad.bias.word[i]));
        if (kActivation == kSilu) value = silu(value);
        if (kActivation == kRelu) value = relu(value);
        if (kAddsResidual) {
          const float centred =
              kSource == kFloats
                  ? __fsub_rn(__uint_as_float(floats.word[i]), float(step.zero_point))
                  : centred_byte(bytes.word[q], i, step.zero_point);
          value = __fmaf_rn(centred, step.scale, value);
        }
        if constexpr (kWritesBytes) {
          steps[i] = quantize(value, __uint_as_float(quad.inverse_step.word[i]),
                              quad.zero_point.word[i]);
        } else {
          stored.word[4 * q + i] = kFormat == kSums ? int(sums[4 * q + i]) : __float_as_int(value);
        }
      }
      if constexpr (kWritesBytes) stored.word[q] = pack_bytes(steps);
    }
    return stored;
  }
};
