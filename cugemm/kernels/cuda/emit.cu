// Chosen channels of an NHWC map to a float32 output, one value a thread.

KERNEL {
  // The output's elements as [sample][channel][pixel], or as [sample][pixel][channel].
  const unsigned element = blockIdx.x * kThreads + threadIdx.x;
  const Pixel at = pixel_at(step, element);
  const unsigned pixel =
      kChannelsLast ? at.sample * step.down.value + at.y : at.sample * step.across.value + at.x;
  const unsigned channel = loaded<1>(step.table + 4 * (kChannelsLast ? at.x : at.y)).word[0];
  const bool exists = pixel < unsigned(step.pixels);
  const Byte* from = address(step.source, pixel, channel * value_bytes(kSource));
  const unsigned stored = load_value<kSource>(from, exists);
  store_float(step.port + 4 * element, dequantize<kSource>(stored, step.scale, step.zero_point),
              exists);
}
