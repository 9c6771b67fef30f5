// Any function from uint8 to uint8, one unit a thread. Each thread brings one entry of the table.
static_assert(kThreads == 256);

KERNEL {
  store_shared(4 * threadIdx.x, Words<1>{{load_value<kBytes>(step.table + threadIdx.x)}}, true);
  const Piece mine = my_piece(step);
  __syncthreads();
  Run<kBytes, 4> source;
  source.load(step.source, mine.pixel, mine.piece * kUnitBytes, mine.exists);
  Unit results, quad;
#pragma unroll
  for (int q = 0; q < 4; ++q) {
#pragma unroll
    for (int i = 0; i < 4; ++i) quad.word[i] = load_shared<1>(4 * source[4 * q + i]).word[0];
    results.word[q] = joined<kBytes>(quad).word[0];
  }
  store_global(address(step.target, mine.pixel, mine.piece * kUnitBytes), results, mine.exists);
}
