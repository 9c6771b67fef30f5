// Copies pixels by tables, one unit a thread. `table` has two words for each target row, then for
// each column: the source's index, or -1 for padding, and an offset in bytes.

KERNEL {
  const Piece mine = my_piece(step);
  const Pixel at = pixel_at(step, mine.pixel);
  const Words<2> row = loaded<2>(step.table + 8 * at.y);
  const Words<2> column = loaded<2>(step.table + 8 * (step.size.y + at.x));
  const Pixel from = {at.sample, int(row.word[0]), int(column.word[0])};
  const unsigned offset = mine.piece * kUnitBytes, skipped = row.word[1] + column.word[1];
  const Unit values =
      loaded<4>(address(step.source, from.index_in(step.source_size), skipped + offset),
                mine.exists && from.is_within(step.source_size), step.pad_word);
  store_global(address(step.target, mine.pixel, offset), values, mine.exists);
}
