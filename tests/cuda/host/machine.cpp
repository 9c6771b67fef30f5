// Runs a kernel's blocks on the host, with a fiber for each thread, and checks every access.
//
// A device address is made up: an allocation's number above kOffsetBits bits of offset.
#undef _FORTIFY_SOURCE  // which forbids jumping between stacks
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <deque>
#include <vector>

#include "counts.h"

struct Index {
  unsigned x, y, z;
};
extern "C" {
Index threadIdx, blockIdx;
}

namespace {

constexpr int kMostThreads = 1024, kStackBytes = 128 * 1024, kOffsetBits = 36;
constexpr uint64_t kDeviceBit = 1ull << 60;

enum State { kRunnable, kAtWarpStep, kAtBarrier, kDone };

struct AsyncCopy {
  int to, group;
  unsigned char bytes[16];
};

struct Fiber {
  jmp_buf resume;
  State state;
  int warp_steps, groups;
  std::deque<AsyncCopy> copies;
  std::vector<Access> accesses;
};

// What the lanes of a warp hand to an instruction that they execute together, and its results.
struct WarpStep {
  int kind, arrived;
  unsigned in[32][6], out[32][4];
};

// The last copy or launch to touch each word of an allocation. They count from 1.
struct Touch {
  unsigned writer : 28, written_bytes : 4;  // by it, or by others that may run beside it
  unsigned reader;
};
struct Allocation {
  unsigned char* data;
  Touch* touches;
  uint64_t size;
};

// Likewise in shared memory, by thread. A phase ends at each barrier.
constexpr int kInFlight = -1, kMany = -2;
struct SharedTouch {
  uint64_t written_in, read_in;
  int writer, reader;
};

Fiber fibers[kMostThreads];
int fibers_made;
jmp_buf scheduler;
WarpStep warp_steps[2];  // a lane can be one step ahead of another
std::vector<Allocation> allocations;
std::vector<unsigned char> shared;
std::vector<SharedTouch> shared_touches;
uint64_t phase, first_phase;
char fault[256];

void (*entry)(const void*, const void*);
const void* arguments[2];
Counts* counts;
unsigned operation, oldest_unfinished;
const unsigned char* is_ordered;  // for each operation from `oldest_unfinished` on

Fiber& me() { return fibers[threadIdx.x]; }

[[noreturn]] void fail(const char* problem, uint64_t where) {
  snprintf(fault, sizeof fault, "%s at %#llx, in thread %u of block (%u, %u, %u)", problem,
           (unsigned long long)where, threadIdx.x, blockIdx.x, blockIdx.y, blockIdx.z);
  fibers_made = 0;  // they are stuck in the middle of a kernel
  _longjmp(scheduler, 1);
}

void pause_as(State state) {
  me().state = state;
  if (!_setjmp(me().resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    pause_as(kDone);
    entry(arguments[0], arguments[1]);
  }
}

__attribute__((noinline)) void make_fiber(int thread) {
  static char* stacks[kMostThreads];
  if (!stacks[thread]) stacks[thread] = new char[kStackBytes];
  ucontext_t context;
  getcontext(&context);
  // Staggered, so that the tops of the stacks do not all fall into one cache set.
  context.uc_stack = {stacks[thread], 0, size_t(kStackBytes - thread % 32 * 320)};
  makecontext(&context, fiber_main, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) void resume(int thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(fibers[thread].resume, 1);
}

bool runs_beside(unsigned other) {
  return other >= oldest_unfinished && other != operation && !is_ordered[other - oldest_unfinished];
}

// Returns a problem, or null.
const char* touch(uint64_t address, uint64_t size, bool writes, bool in_kernel,
                  unsigned char*& data) {
  const uint64_t number = (address ^ kDeviceBit) >> kOffsetBits;
  const uint64_t offset = address & ((1ull << kOffsetBits) - 1);
  if (number >= allocations.size() || offset + size > allocations[number].size) {
    return "access outside every allocation";
  }
  data = allocations[number].data + offset;
  for (uint64_t word = offset / 4; 4 * word < offset + size; ++word) {
    Touch& last = allocations[number].touches[word];
    const unsigned bytes = in_kernel && size < 4 ? ((1 << size) - 1) << offset % 4 : 15;
    const bool is_own = in_kernel && last.writer == operation;
    const bool overlaps = bytes & last.written_bytes;
    if ((overlaps && runs_beside(last.writer)) || (writes && runs_beside(last.reader))) {
      return "race with work on another stream";
    }
    if ((is_own && overlaps) || (in_kernel && writes && last.reader == operation)) {
      return "race within one launch";
    }
    if (in_kernel && !writes && !last.writer) return "read of memory never written";
    if (writes) {
      last.written_bytes = bytes | (is_own || runs_beside(last.writer) ? last.written_bytes : 0);
      last.writer = operation;
    } else {
      last.reader = operation;
    }
  }
  return nullptr;
}

unsigned char* global_bytes(const void* pointer, int size, bool writes) {
  const auto address = reinterpret_cast<uint64_t>(pointer);
  if (address % size) fail("misaligned global access", address);
  unsigned char* data;
  if (const char* problem = touch(address, size, writes, true, data)) fail(problem, address);
  return data;
}

unsigned char* shared_bytes(int offset, int size, bool writes, int thread) {
  if (offset < 0 || size_t(offset + size) > shared.size()) fail("outside shared memory", offset);
  if (offset % size) fail("misaligned shared access", offset);
  for (int word = offset / 4; word < (offset + size) / 4; ++word) {
    SharedTouch& last = shared_touches[word];
    const bool is_written = last.written_in >= first_phase;
    if (is_written && last.writer == kInFlight) fail("access to a copy in flight", offset);
    if (last.written_in == phase && last.writer != thread) fail("shared race after a write", offset);
    if (writes) {
      if (last.read_in == phase && last.reader != thread) fail("shared race after a read", offset);
      last.written_in = phase, last.writer = thread;
    } else {
      if (!is_written) fail("read of shared memory never written", offset);
      last.reader = last.read_in == phase && last.reader != thread ? kMany : thread;
      last.read_in = phase;
    }
  }
  return &shared[offset];
}

void log(Kind kind, uint64_t address, int size, bool active) {
  if (counts) me().accesses.push_back({kind, size, address, active});
}

// Waits for the whole warp. The last lane to arrive runs `finish` for all.
template <class Fill, class Finish>
WarpStep& together(int kind, Fill fill, Finish finish) {
  WarpStep& step = warp_steps[me().warp_steps++ % 2];
  if (step.arrived && step.kind != kind) fail("lanes at different warp instructions", kind);
  step.kind = kind;
  fill(step.in[threadIdx.x % 32]);
  if (++step.arrived == 32) {
    finish(step);
    step.arrived = 0;
  }
  pause_as(kAtWarpStep);
  return step;
}

// Runs until every lane is done or at a barrier.
bool run_warp(int first, bool backwards) {
  for (int waiting = 32; waiting;) {
    waiting = 0;
    for (int i = 0; i < 32; ++i) {
      const int thread = first + (backwards ? 31 - i : i);
      if (fibers[thread].state > kAtWarpStep) continue;
      resume(thread);
      if (*fault) return false;
      waiting += fibers[thread].state == kAtWarpStep;
    }
    if (waiting % 32) return !strcpy(fault, "only some lanes reach a warp instruction");
  }
  if (counts) {
    std::vector<Access>* lanes[32];
    for (int lane = 0; lane < 32; ++lane) lanes[lane] = &fibers[first + lane].accesses;
    count_warp(lanes, *counts);
  }
  return true;
}

bool run_block(int threads, bool backwards) {
  first_phase = ++phase;
  for (int thread = 0; thread < threads; ++thread) {
    Fiber& fiber = fibers[thread];
    fiber.state = kRunnable, fiber.warp_steps = fiber.groups = 0;
    fiber.copies.clear(), fiber.accesses.clear();
  }
  for (;; ++phase) {
    for (int i = 0; i < threads; i += 32) {
      if (!run_warp(backwards ? threads - 32 - i : i, backwards)) return false;
    }
    int waiting = 0;
    for (int thread = 0; thread < threads; ++thread) {
      if (fibers[thread].state == kAtBarrier) ++waiting, fibers[thread].state = kRunnable;
    }
    if (!waiting) return true;
    if (waiting < threads) return !strcpy(fault, "only some threads reach a barrier");
  }
}

}  // namespace

extern "C" {

void host_barrier() { pause_as(kAtBarrier); }

void host_global(const void* address, void* values, int size, bool active, bool writes) {
  log(writes ? kGlobalStore : kGlobalLoad, reinterpret_cast<uint64_t>(address), size, active);
  if (!active) return;
  unsigned char* data = global_bytes(address, size, writes);
  writes ? memcpy(data, values, size) : memcpy(values, data, size);
}

// Atomics need no order among themselves, just as reads need none.
unsigned host_increment(const void* address) {
  return (*reinterpret_cast<unsigned*>(global_bytes(address, 4, false)))++;
}

void host_shared(int offset, void* values, int size, bool active, bool writes) {
  log(writes ? kSharedStore : kSharedLoad, offset, size, active);
  if (!active) return;
  unsigned char* data = shared_bytes(offset, size, writes, threadIdx.x);
  writes ? memcpy(data, values, size) : memcpy(values, data, size);
}

// The bytes arrive as late as PTX allows: when a wait demands them.
void host_copy_async(int to, const void* from, bool active) {
  log(kGlobalLoad, reinterpret_cast<uint64_t>(from), 16, active);
  log(kSharedStore, to, 16, active);
  if (!active) return;
  AsyncCopy copy = {to, me().groups, {}};
  memcpy(copy.bytes, global_bytes(from, 16, false), 16);
  shared_bytes(to, 16, true, threadIdx.x);
  for (int word = 0; word < 4; ++word) shared_touches[to / 4 + word].writer = kInFlight;
  me().copies.push_back(copy);
}

void host_commit_copies() { ++me().groups; }

void host_wait_for_copies(int groups_left) {
  auto& copies = me().copies;
  for (; !copies.empty() && copies[0].group < me().groups - groups_left; copies.pop_front()) {
    memcpy(&shared[copies[0].to], copies[0].bytes, 16);
    for (int word = 0; word < 4; ++word) {
      shared_touches[copies[0].to / 4 + word] = {phase, 0, int(threadIdx.x), 0};
    }
  }
}

void host_load_matrices(int row, unsigned* to, int count) {
  const int lane = threadIdx.x % 32;
  log(kSharedLoad, row, 16, lane < 8 * count);
  // Every lane's row is checked, as sm_75 demands. The whole warp reads it.
  const auto fill = [&](unsigned* in) { memcpy(in, shared_bytes(row, 16, false, kMany), 16); };
  const WarpStep& step = together(count, fill, [](WarpStep&) {});
  for (int matrix = 0; matrix < count; ++matrix) to[matrix] = step.in[8 * matrix + lane / 4][lane % 4];
}

// Fragments are spread into whole matrices by the PTX manual's formulas, then multiplied.
void host_mma(int* sums, const unsigned* a, const unsigned* b, bool is_m16n8k32) {
  const int halves = is_m16n8k32 ? 2 : 1;
  const auto fill = [&](unsigned* in) {
    for (int i = 0; i < halves * halves; ++i) in[i] = a[i];
    for (int i = 0; i < halves; ++i) in[4 + i] = b[i];
  };
  const auto finish = [&](WarpStep& step) {
    uint8_t left[16][32] = {};
    int8_t right[8][32] = {};
    for (int lane = 0; lane < 32; ++lane) {
      const int group = lane >> 2, k = lane % 4 * 4;
      for (int i = 0; i < halves * halves; ++i) {
        memcpy(&left[group + 8 * (i % 2)][k + 16 * (i / 2)], &step.in[lane][i], 4);
      }
      for (int i = 0; i < halves; ++i) memcpy(&right[group][k + 16 * i], &step.in[lane][4 + i], 4);
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 2 * halves; ++i) {
        const int row = (lane >> 2) + 8 * (i / 2), column = lane % 4 * 2 + i % 2;
        int sum = 0;
        for (int k = 0; k < 32; ++k) sum += left[row][k] * right[column][k];
        step.out[lane][i] = sum;
      }
    }
  };
  const WarpStep& step = together(8 * halves, fill, finish);
  for (int i = 0; i < 2 * halves; ++i) sums[i] += step.out[threadIdx.x % 32][i];
}

const unsigned* host_exchange(unsigned mask, unsigned value) {
  if (mask != 0xffffffff) fail("a partial warp mask", mask);
  const auto finish = [](WarpStep& step) {
    for (int lane = 0; lane < 32; ++lane) step.out[lane / 4][lane % 4] = step.in[lane][0];
  };
  return together(0, [&](unsigned* in) { in[0] = value; }, finish).out[0];
}

int host_dp4a(unsigned pixels, unsigned weights, int sum) {
  for (int i = 0; i < 32; i += 8) sum += uint8_t(pixels >> i) * int8_t(weights >> i);
  return sum;
}

// The rest is called from Python. Functions that return text return a problem, or null.

uint64_t add_allocation(unsigned char* data, Touch* touches, uint64_t size) {
  allocations.push_back({data, touches, size});
  return kDeviceBit | (allocations.size() - 1) << kOffsetBits;
}

void remove_allocation(uint64_t address) {
  allocations[(address ^ kDeviceBit) >> kOffsetBits].size = 0;
}

void begin_operation(unsigned number, unsigned oldest, const unsigned char* ordered) {
  operation = number, oldest_unfinished = oldest, is_ordered = ordered;
}

const char* copy_bytes(uint64_t to, uint64_t from, uint64_t size) {
  auto *target = reinterpret_cast<unsigned char*>(to), *source = reinterpret_cast<unsigned char*>(from);
  const char* problem = from & kDeviceBit ? touch(from, size, false, false, source) : nullptr;
  if (!problem && to & kDeviceBit) problem = touch(to, size, true, false, target);
  if (!problem) memcpy(target, source, size);
  return problem;
}

const char* run_kernel(void (*kernel)(const void*, const void*), const void* step, const void* next,
                       const unsigned* grid, int threads, int shared_size, bool backwards,
                       Counts* totals) {
  entry = kernel, arguments[0] = step, arguments[1] = next, counts = totals;
  *fault = warp_steps[0].arrived = warp_steps[1].arrived = 0;
  while (fibers_made < threads) make_fiber(fibers_made++);
  shared.assign(shared_size, 0);
  shared_touches.assign(shared_size / 4, {});
  const unsigned blocks = grid[0] * grid[1] * grid[2];
  for (unsigned i = 0; i < blocks; ++i) {
    const unsigned block = backwards ? blocks - 1 - i : i;
    blockIdx = {block % grid[0], block / grid[0] % grid[1], block / grid[0] / grid[1]};
    if (!run_block(threads, backwards)) return fibers_made = 0, fault;
  }
  return nullptr;
}
}
