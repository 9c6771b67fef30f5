// What a kernel's text needs in order to compile with g++: CUDA's built-ins, and host versions of
// everything in ptx.cuh. It includes no library header, which keeps each compilation short.
#pragma once

using size_t = __SIZE_TYPE__;

struct Index {
  unsigned x, y, z;
};

// The machine: machine.cpp.
extern "C" {
extern Index threadIdx, blockIdx;
void host_barrier();
void host_global(const void* address, void* values, int size, bool active, bool writes);
unsigned host_increment(const void* address);
void host_shared(int offset, void* values, int size, bool active, bool writes);
void host_copy_async(int to, const void* from, bool active);
void host_commit_copies();
void host_wait_for_copies(int groups_left);
void host_load_matrices(int row, unsigned* to, int count);
void host_mma(int* sums, const unsigned* a, const unsigned* b, bool is_m16n8k32);
const unsigned* host_exchange(unsigned mask, unsigned value);
int host_dp4a(unsigned pixels, unsigned weights, int sum);
}

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __syncthreads host_barrier

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
#define __fmaf_rn __builtin_fmaf
#define __fsqrt_rn __builtin_sqrtf
#define rintf __builtin_rintf
#define fabsf __builtin_fabsf
#define fminf __builtin_fminf
// PTX's max takes +0 as larger than -0, where C leaves that open.
inline float device_fmaxf(float a, float b) {
  return a == b ? __uint_as_float(__float_as_uint(a) & __float_as_uint(b)) : __builtin_fmaxf(a, b);
}
#define fmaxf device_fmaxf
// As wrong as PTX allows, in either direction.
inline float estimate_inverse(float x) {
  return __uint_as_float(__float_as_uint(1 / x) + __float_as_uint(x) % 3 - 1);
}
inline float __saturatef(float x) { return x > 1 ? 1 : x > 0 ? x : 0; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

inline unsigned __vmaxu4(unsigned a, unsigned b) {
  unsigned result = 0;
  for (int i = 0; i < 32; i += 8) result |= unsigned(max(a >> i & 255, b >> i & 255)) << i;
  return result;
}

inline unsigned __vmaxu2(unsigned a, unsigned b) {
  return unsigned(max(a >> 16, b >> 16)) << 16 | max(a & 65535, b & 65535);
}

inline float __shfl_xor_sync(unsigned mask, float value, int lanes) {
  return __uint_as_float(host_exchange(mask, __float_as_uint(value))[threadIdx.x % 32 ^ lanes]);
}

inline unsigned __shfl_sync(unsigned mask, unsigned value, int lane, int width) {
  return host_exchange(mask, value)[threadIdx.x % 32 / width * width + lane % width];
}

inline bool __any_sync(unsigned mask, bool value) {
  const unsigned* values = host_exchange(mask, value);
  bool any = false;
  for (int lane = 0; lane < 32; ++lane) any |= values[lane];
  return any;
}

template <class Words>
inline void load_global(Words& to, const unsigned char* from, bool active) {
  host_global(from, &to, sizeof to, active, false);
}

inline int load_byte(const unsigned char* from, bool active) {
  unsigned char byte = 0;
  host_global(from, &byte, 1, active, false);
  return byte;
}

inline int load_short(const unsigned char* from, bool active) {
  unsigned short value = 0;
  host_global(from, &value, 2, active, false);
  return value;
}

inline void store_byte(unsigned char* to, unsigned char value) {
  host_global(to, &value, 1, true, true);
}

template <class Words>
inline void store_global(unsigned char* to, Words from, bool active) {
  host_global(to, &from, sizeof from, active, true);
}

template <class Words>
inline void store_shared(int to, Words from, bool active) {
  host_shared(to, &from, sizeof from, active, true);
}

#define increment host_increment
#define copy_async host_copy_async
#define commit_copies host_commit_copies
#define dp4a host_dp4a

template <int kGroupsLeft>
inline void wait_for_copies() {
  host_wait_for_copies(kGroupsLeft);
}

inline void mma_m8n8k16(int& c0, int& c1, unsigned a, unsigned b) {
  int sums[] = {c0, c1};
  host_mma(sums, &a, &b, false);
  c0 = sums[0], c1 = sums[1];
}

template <class Words>
inline void mma_m16n8k32(int& c0, int& c1, int& c2, int& c3, const Words& a, unsigned b0,
                         unsigned b1) {
  int sums[] = {c0, c1, c2, c3};
  const unsigned b[] = {b0, b1};
  host_mma(sums, a.word, b, true);
  c0 = sums[0], c1 = sums[1], c2 = sums[2], c3 = sums[3];
}

inline unsigned pack_clamped(int high, int low, unsigned rest) {
  return rest << 16 | min(max(high, 0), 255) << 8 | min(max(low, 0), 255);
}

// Many kernels share one file, each in a namespace. These two need that namespace's `Words`.
#define SHARED_LOADS                                   \
  template <int kCount>                                \
  struct Words;                                        \
  template <int kCount>                                \
  inline Words<kCount> load_shared(int from) {         \
    Words<kCount> to;                                  \
    host_shared(from, &to, sizeof to, true, false);    \
    return to;                                         \
  }                                                    \
  template <int kCount>                                \
  inline Words<kCount> load_matrices(int row) {        \
    Words<kCount> to;                                  \
    host_load_matrices(row, to.word, kCount);          \
    return to;                                         \
  }
