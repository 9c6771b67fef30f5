// Counts what a warp's accesses cost: passes through the shared banks, and 32-byte sectors.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

enum Kind { kSharedLoad, kSharedStore, kGlobalLoad, kGlobalStore };

struct Access {
  Kind kind;
  int size;
  uint64_t address;
  bool active;
};

// By Kind: what the accesses took, and the least that the same bytes could take.
struct Counts {
  uint64_t taken[4], least[4];
};

inline size_t keep_distinct(std::vector<uint64_t>& values) {
  std::sort(values.begin(), values.end());
  values.erase(std::unique(values.begin(), values.end()), values.end());
  return values.size();
}

// Lanes are served in groups that ask for 128 bytes. A bank gives one word a pass, to any of them.
inline void count_shared(const Access* const* lanes, const Access& like, Counts& counts) {
  const int group = std::min(128 / like.size, 32);
  for (int first = 0; first < 32; first += group) {
    std::vector<uint64_t> words;
    for (int lane = first; lane < first + group; ++lane) {
      for (int i = 0; lanes[lane] && i < like.size / 4; ++i) {
        words.push_back(lanes[lane]->address / 4 + i);
      }
    }
    if (!keep_distinct(words)) continue;
    int passes[32] = {};
    for (uint64_t word : words) ++passes[word % 32];
    counts.taken[like.kind] += *std::max_element(passes, passes + 32);
    ++counts.least[like.kind];
  }
}

inline void count_global(const Access* const* lanes, const Access& like, Counts& counts) {
  std::vector<uint64_t> addresses;
  for (int lane = 0; lane < 32; ++lane) {
    if (lanes[lane]) addresses.push_back(lanes[lane]->address);
  }
  counts.least[like.kind] += (keep_distinct(addresses) * like.size + 31) / 32;
  for (uint64_t& address : addresses) address /= 32;
  counts.taken[like.kind] += keep_distinct(addresses);
}

// Lanes make the same calls, so the nth access of each belongs to one instruction.
inline void count_warp(std::vector<Access>* const* lanes, Counts& counts) {
  size_t longest = 0;
  for (int lane = 0; lane < 32; ++lane) longest = std::max(longest, lanes[lane]->size());
  for (size_t n = 0; n < longest; ++n) {
    for (Kind kind : {kSharedLoad, kSharedStore, kGlobalLoad, kGlobalStore}) {
      const Access *active[32] = {}, *like = nullptr;
      for (int lane = 0; lane < 32; ++lane) {
        const Access* access = n < lanes[lane]->size() ? &(*lanes[lane])[n] : nullptr;
        if (access && access->active && access->kind == kind) like = active[lane] = access;
      }
      if (like) (kind < kGlobalLoad ? count_shared : count_global)(active, *like, counts);
    }
  }
  for (int lane = 0; lane < 32; ++lane) lanes[lane]->clear();
}
