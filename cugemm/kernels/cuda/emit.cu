// Chosen channels of an NHWC map to a CHW float32 output, one value a thread.

KERNEL {
  const unsigned element = blockIdx.x * kThreads + threadIdx.x;
  if (element >= unsigned(step.pixels) * step.channels) return;
  const unsigned area = step.size.y * step.size.x, map = element / area;
  const unsigned pixel = map / step.channels * area + element % area;
  const unsigned channel = loaded<1>(step.table + 4 * (map % step.channels)).word[0];
  const float value =
      kSource == kFloats
          ? __uint_as_float(loaded<1>(address(step.source, pixel, 4 * channel)).word[0])
          : float(load_byte(address(step.source, pixel, channel), true));
  const float real = __fmul_rn(__fsub_rn(value, float(step.zero_point)), step.scale);
  store_global(step.port + 4 * element, Words<1>{{__float_as_uint(real)}}, true);
}
