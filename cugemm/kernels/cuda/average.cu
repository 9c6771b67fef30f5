// An average pool. kParts threads share a quad's window; one alone adds in the reference's order.
#include "epilogue.cuh"
#include "parts.cuh"
#include "generated"

KERNEL {
  constexpr int kLanes = kThreads / kParts;
  using Block = Parts<kLanes>;
  const Piece mine = piece_at(step, blockIdx.x * kLanes + Block::lane());
  const Pixel target = pixel_at(step, mine.pixel);
  const unsigned channel = 4 * mine.piece;
  const Quad quad = Rule::quad_at(step, channel);
  const float factor = load_float(step.weights + 4 * (target.y * step.size.x + target.x));

  const bool finishes = mine.exists && Block::part() == 0;
  const auto residual = Rule::residual(step, mine.pixel, channel, finishes);
  Sum sums[4] = {};
  constexpr int kTaps = kKernelY * kKernelX;
  const auto load = [&](Run<kSource>& run, unsigned tap, bool is_tap) {
    const Pixel at = under_tap(step, target, {int(tap / kKernelX), int(tap % kKernelX)});
    const unsigned pixel = kIsGlobal ? mine.pixel * kTaps + tap : at.index_in(step.source_size);
    const bool inside = kIsGlobal || at.is_within(step.source_size);
    run.load(step.source, pixel, channel, mine.exists && is_tap && inside,
             is_tap && !kIsGlobal ? step.pad_word : 0);
  };
  add_taps<kSource, kTaps, kParts>(sums, Block::part(), load);
  Block::add_up<kSource>(sums);
  store_global(Rule::target(step.target, mine.pixel, channel),
               finish_average<Rule>(step, sums, factor, quad, residual), finishes);
}
