// Types that every kernel uses. source.py puts the kernel's constants and `Step` before this.

template <int kCount>
struct alignas(4 * kCount) Words {
  unsigned word[kCount];
};

// 16 bytes of one pixel: what one thread moves, and one row of a tensor-core fragment.
using Unit = Words<4>;
constexpr int kUnitBytes = 16;

template <bool kFirst, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};

__device__ constexpr int divide_up(int count, int size) { return (count + size - 1) / size; }

template <int kCount>
__device__ __forceinline__ Words<kCount> filled(unsigned word) {
  Words<kCount> words;
#pragma unroll
  for (int i = 0; i < kCount; ++i) words.word[i] = word;
  return words;
}

#define KERNEL                                                       \
  extern "C" __global__ void __launch_bounds__(kThreads, kMinBlocks) \
      KERNEL_NAME(const Step step, const Step next)
