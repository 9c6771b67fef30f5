// Repeats each pixel `stride` times along each axis, one unit a thread.

KERNEL {
  const Piece mine = my_piece(step, step.depth_bytes / kUnitBytes);
  if (!mine.exists) return;
  const Pixel at = pixel_at(mine.pixel, step.size);
  const Pixel coarse = {at.sample, at.y / step.stride.y, at.x / step.stride.x};
  const unsigned offset = mine.piece * kUnitBytes;
  const Unit values = loaded<4>(address(step.source, coarse.index_in(step.source_size), offset));
  store_global(address(step.target, mine.pixel, offset), values, true);
}
