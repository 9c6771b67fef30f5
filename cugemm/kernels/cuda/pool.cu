// A max pool of any shape, one unit a thread.

KERNEL {
  const Piece mine = my_piece(step, step.depth_bytes / kUnitBytes);
  if (!mine.exists) return;
  constexpr unsigned kLowest = kSource == kFloats ? 0xff800000 : 0;
  const Pixel target = pixel_at(mine.pixel, step.size);
  const unsigned offset = mine.piece * kUnitBytes;
  Unit largest = filled<4>(kLowest);
  for (int y = 0; y < step.kernel.y; ++y) {
    for (int x = 0; x < step.kernel.x; ++x) {
      const Pixel at = under_tap(step, target, {y, x});
      const Unit values = loaded<4>(address(step.source, at.index_in(step.source_size), offset),
                                    at.is_within(step.source_size), kLowest);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const unsigned a = largest.word[i], b = values.word[i];
        largest.word[i] = kSource == kFloats
                              ? __float_as_uint(fmaxf(__uint_as_float(a), __uint_as_float(b)))
                              : __vmaxu4(a, b);
      }
    }
  }
  store_global(address(step.target, mine.pixel, offset), largest, true);
}
