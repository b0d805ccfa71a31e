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

void counting_sort(const CountingSortArgs& args, Context& context);

}  // namespace ox::cpu
