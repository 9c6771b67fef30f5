// The twin of reference.decode. Four neighbouring lanes share an anchor: a side of its box each,
// and every fourth quad of its classes.
//
// With kSelects, only anchors above the confidence are decoded. They are appended in any order to
// the selection: a count, the confidence, then rows of the anchor's number and its values.

constexpr unsigned kAllLanes = 0xffffffff;

template <class Use>
__device__ __forceinline__ void for_my_scores(const Step& step, const Piece& mine, bool active,
                                              Use use) {
  for (int first = 4 * mine.piece; first < step.channels; first += 16) {
    const Unit logits = loaded<4>(address(step.extra, mine.pixel, 4 * first), active);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < step.channels) use(first + i, sigmoid(__uint_as_float(logits.word[i])));
    }
  }
}

KERNEL {
  const Piece mine = my_piece(step, 4);
  const int side = mine.piece, rows = 4 + step.channels;
  const Pixel at = pixel_at(mine.pixel, step.size);
  const unsigned anchor = step.first_anchor + at.y * step.size.x + at.x;
  bool active = mine.exists;
  Byte* out = step.port + 4 * (at.sample * rows * step.anchors + anchor);
  unsigned pitch_bytes = 4 * step.anchors;

  if (kSelects) {
    float best = 0.0f;
    for_my_scores(step, mine, active, [&](int, float score) { best = fmaxf(best, score); });
    best = fmaxf(best, __shfl_xor_sync(kAllLanes, best, 1));
    best = fmaxf(best, __shfl_xor_sync(kAllLanes, best, 2));
    active = active && best > __uint_as_float(loaded<1>(step.selection + 4).word[0]);
    if (!__any_sync(kAllLanes, active)) return;
    const bool leads = active && side == 0;
    const unsigned row = __shfl_sync(kAllLanes, leads ? increment(step.selection) : 0u, 0, 4);
    out = step.selection + kSelectionHeader + 4 * (row * (1 + rows) + 1);
    pitch_bytes = 4;
    store_global(out - 4, Words<1>{{at.sample * step.anchors + anchor}}, leads);
  }
  const auto write = [&](int row, float value) {
    store_global(out + row * pitch_bytes, Words<1>{{__float_as_uint(value)}}, active);
  };

  constexpr int kRun = kBins % 4 ? 1 : 4;
  float logits[kBins];
#pragma unroll
  for (int bin = 0; bin < kBins; bin += kRun) {
    const Byte* from = address(step.source, mine.pixel, 4 * (side * kBins + bin));
    const auto run = loaded<kRun>(from, active);
#pragma unroll
    for (int i = 0; i < kRun; ++i) logits[bin + i] = __uint_as_float(run.word[i]);
  }
  const float distance = expected_bin(logits);
  const float centre = __fadd_rn(float(side % 2 ? at.y : at.x), 0.5f);
  const float edge = __fadd_rn(centre, side < 2 ? -distance : distance);
  const float opposite = __shfl_xor_sync(kAllLanes, edge, 2);
  const float cells =
      side < 2 ? __fmul_rn(__fadd_rn(edge, opposite), 0.5f) : __fsub_rn(edge, opposite);
  write(side, __fmul_rn(cells, step.scale));
  for_my_scores(step, mine, active, [&](int index, float score) { write(4 + index, score); });
}
