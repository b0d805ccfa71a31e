#pragma once

#include "common/kernels.h"

namespace ox::cpu {

struct CountingSortArgs {
  Index count, buckets;
  const Index* keys;     // [count], each under `buckets`
  const Index* payload;  // [count]; may be null
  Index* ptr;            // [buckets + 1], where each key's run starts
  Index* order;          // [count], the stable sorting permutation
  Index* sorted_payload;
};

// The sum of the squared lengths of the runs of equal keys, and the longest length.
struct RunLengths {
  int64_t squares, longest;
  bool came_sorted;
};

RunLengths counting_sort(const CountingSortArgs& args, Context& context);

// Sorts on this thread.
void counting_sort_alone(const CountingSortArgs& args);

// Runs two sorts of one length, each on a thread of its own where that is quicker.
void counting_sort_both(const CountingSortArgs (&both)[2], Context& context);

struct Extremes {
  int64_t low, high;
};

// Copies int32 or int64 keys to 32 bits. Without keys, the extremes are 0 and -1.
Extremes narrow_keys(Dtype dtype, const void* keys, Index* copy, Index count, int threads);

}  // namespace ox::cpu
