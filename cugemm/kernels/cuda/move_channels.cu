// Gathers channels within each pixel, one quad a thread. `table` has each one's source channel.

KERNEL {
  constexpr int kValueBytes = value_bytes(kSource);
  const Piece mine = my_piece(step);
  Unit values = loaded<4>(step.table + kUnitBytes * mine.piece);
#pragma unroll
  for (unsigned& each : values.word) {
    each = load_value<kSource>(address(step.source, mine.pixel, each * kValueBytes), mine.exists);
  }
  store_global(address(step.target, mine.pixel, 4 * kValueBytes * mine.piece),
               joined<kSource>(values), mine.exists);
}
