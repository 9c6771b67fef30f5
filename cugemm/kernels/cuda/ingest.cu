// A CHW float32 input to an NHWC map. A thread does four channels; neighbours do the next pixels.

KERNEL {
  const unsigned index = blockIdx.x * kThreads + threadIdx.x;
  const unsigned pixel = index % step.pixels, first = index / step.pixels * 4;
  if (first >= unsigned(step.target.channels)) return;
  const unsigned area = step.size.y * step.size.x;
  Unit values;
  int steps[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const unsigned element = (pixel / area * step.channels + first + i) * area + pixel % area;
    values.word[i] = loaded<1>(step.port + 4 * element, int(first + i) < step.channels).word[0];
    steps[i] = quantize(__uint_as_float(values.word[i]), step.scale, step.zero_point);
  }
  if (kTarget == kFloats) store_global(address(step.target, pixel, 4 * first), values, true);
  else store_global(address(step.target, pixel, first), Words<1>{{pack_bytes(steps)}}, true);
}
