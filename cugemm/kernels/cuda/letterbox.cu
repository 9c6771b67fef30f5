// The twin of kernels/letterbox.py, followed by the pixel table: one picture to the first map.
//
// `weights` holds the taps of the `source_size` resized rows, then those of the columns. The
// picture's rows lie `source.pixel_bytes` apart. `table` is [3][256] words, as the map stores them.

KERNEL {
  const unsigned pixel = blockIdx.x * kThreads + threadIdx.x;
  // The decoder, later in the stream, finds an empty selection and this call's confidence.
  store_global(step.selection, Words<2>{{0, __float_as_uint(step.scale)}}, pixel == 0);
  if (pixel >= unsigned(step.pixels)) return;
  const Pixel at = {0, int(pixel / step.size.x) - step.padding.y,
                    int(pixel % step.size.x) - step.padding.x};
  const bool inside = at.is_within(step.source_size);
  const Unit rows = loaded<4>(step.weights + kUnitBytes * at.y, inside);
  const Unit columns = loaded<4>(step.weights + kUnitBytes * (step.source_size.y + at.x), inside);

  Unit values = filled<4>(step.pad_word);
#pragma unroll
  for (int channel = 0; channel < 3; ++channel) {
    unsigned total = 2;
#pragma unroll
    for (int y = 0; y < 2; ++y) {
      const Byte* row = step.source.data + size_t(rows.word[y]) * step.source.pixel_bytes + channel;
      unsigned blend = 0;
#pragma unroll
      for (int x = 0; x < 2; ++x) {
        const bool counts = rows.word[2 + y] && columns.word[2 + x];
        blend += load_byte(row + 3 * columns.word[x], counts) * columns.word[2 + x];
      }
      total += (blend >> 4) * rows.word[2 + y] >> 16;
    }
    const unsigned byte = inside ? total >> 2 : kPadPixel;
    values.word[channel] = loaded<1>(step.table + 4 * (256 * channel + byte)).word[0];
  }

  for (int first = 0; first < step.target.channels; first += 4) {
    if (kTarget == kFloats) {
      store_global(address(step.target, pixel, 4 * first), values, true);
    } else {
      const unsigned* bytes = values.word;
      const unsigned word = bytes[0] | bytes[1] << 8 | bytes[2] << 16 | bytes[3] << 24;
      store_global(address(step.target, pixel, first), Words<1>{{word}}, true);
    }
    values = filled<4>(step.pad_word);
  }
}
