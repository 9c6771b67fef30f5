// Memory accesses and raw PTX. Kernels touch memory only through these, so that the tests' host
// versions can check and count each access. For the same reason an access takes its condition
// as an argument: all lanes of a warp make the same calls. Shared addresses are byte offsets.
#ifdef __CUDA_ARCH__

extern __shared__ uint4 shared_memory[];

// Through the read-only cache: no kernel reads bytes that it writes. Inactive lanes keep `to`.
template <int kCount>
__device__ __forceinline__ void load_global(Words<kCount>& to, const Byte* from, bool active) {
  if (!active) return;
  if constexpr (kCount == 4) {
    const uint4 value = __ldg(reinterpret_cast<const uint4*>(from));
    to = {{value.x, value.y, value.z, value.w}};
  } else if constexpr (kCount == 2) {
    const uint2 value = __ldg(reinterpret_cast<const uint2*>(from));
    to = {{value.x, value.y}};
  } else {
    to = {{__ldg(reinterpret_cast<const unsigned*>(from))}};
  }
}

__device__ __forceinline__ int load_byte(const Byte* from, bool active) {
  return active ? __ldg(from) : 0;
}

__device__ __forceinline__ int load_short(const Byte* from, bool active) {
  return active ? __ldg(reinterpret_cast<const unsigned short*>(from)) : 0;
}

__device__ __forceinline__ void store_byte(Byte* to, Byte value) { *to = value; }

template <int kCount>
__device__ __forceinline__ void store_global(Byte* to, const Words<kCount>& from, bool active) {
  if (active) *reinterpret_cast<Words<kCount>*>(to) = from;
}

__device__ __forceinline__ unsigned increment(Byte* counter) {
  return atomicAdd(reinterpret_cast<unsigned*>(counter), 1u);
}

template <int kCount>
__device__ __forceinline__ Words<kCount> load_shared(int from) {
  return *reinterpret_cast<const Words<kCount>*>(reinterpret_cast<Byte*>(shared_memory) + from);
}

template <int kCount>
__device__ __forceinline__ void store_shared(int to, const Words<kCount>& from, bool active) {
  if (active) *reinterpret_cast<Words<kCount>*>(reinterpret_cast<Byte*>(shared_memory) + to) = from;
}

__device__ __forceinline__ unsigned shared_address(int offset) {
  return static_cast<unsigned>(__cvta_generic_to_shared(shared_memory)) + offset;
}

// The next three need sm_80. A copy is visible to its own thread after `wait_for_copies`, and to
// the block after a barrier that follows it.
__device__ __forceinline__ void copy_async(int to, const Byte* from, bool active) {
  // Predicated in PTX, since an `if` around it becomes a divergent branch.
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }"
      :
      : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(int(active))
      : "memory");
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kGroupsLeft>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kGroupsLeft) : "memory");
}

// Lane 8q + r names row r of matrix q. Word q of lane 4g + t gets bytes 4t to 4t + 3 of row g.
// On sm_75 every lane must give a valid row, even for two matrices.
template <int kCount>
__device__ __forceinline__ Words<kCount> load_matrices(int row) {
  Words<kCount> to;
  if constexpr (kCount == 4) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to.word[0]), "=r"(to.word[1]), "=r"(to.word[2]), "=r"(to.word[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(to.word[0]), "=r"(to.word[1])
                 : "r"(shared_address(row))
                 : "memory");
  }
  return to;
}

// 1 / x, to within one unit in the last place.
__device__ __forceinline__ float estimate_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// In all three products the pixels are unsigned and the weights signed.
__device__ __forceinline__ int dp4a(unsigned pixels, unsigned weights, int sum) {
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(pixels), "r"(weights));
  return sum;
}

__device__ __forceinline__ void mma_m8n8k16(int& c0, int& c1, unsigned a, unsigned b) {
  asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
               : "+r"(c0), "+r"(c1)
               : "r"(a), "r"(b));
}

__device__ __forceinline__ void mma_m16n8k32(int& c0, int& c1, int& c2, int& c3,
                                             const Words<4>& a, unsigned b0, unsigned b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(c0), "+r"(c1), "+r"(c2), "+r"(c3)
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1));
}

// rest << 16 | high << 8 | low, with `high` and `low` clamped to 0..255.
__device__ __forceinline__ unsigned pack_clamped(int high, int low, unsigned rest) {
#if __CUDA_ARCH__ >= 750
  unsigned packed;
  asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3;" : "=r"(packed) : "r"(high), "r"(low), "r"(rest));
  return packed;
#else
  return rest << 16 | min(max(high, 0), 255) << 8 | min(max(low, 0), 255);
#endif
}

#endif
