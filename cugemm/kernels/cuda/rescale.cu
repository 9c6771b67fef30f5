// The epilogue alone, on a feature map or on a GEMM's sums. A thread does four channels.
#include "epilogue.cuh"

KERNEL {
  const Piece mine = my_piece(step, step.channels / 4);
  if (!mine.exists) return;
  const int channel = 4 * mine.piece;
  constexpr int kSourceBytes = kSource == kBytes ? 1 : 4;
  const auto source =
      loaded<kSourceBytes>(address(step.source, mine.pixel, channel * kSourceBytes));
  Sum sums[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const unsigned word = source.word[i % kSourceBytes];
    if (kSource == kFloats) sums[i] = __uint_as_float(word);
    else sums[i] = int(kSource == kBytes ? word >> 8 * i & 255 : word);
  }
  const Quad quads[] = {load_quad(channel, [&](int at) { return loaded<4>(step.table + at); })};
  using Rule = Epilogue<kActivation, kAddsResidual, kTarget>;
  store_global(address(step.target, mine.pixel, channel * Rule::kValueBytes),
               Rule::finish(step, sums, quads, mine.pixel, channel, true), true);
}
