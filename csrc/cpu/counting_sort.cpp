#include "cpu/counting_sort.h"

#include <algorithm>

#include "cpu/parallel.h"
#include "cpu/validate.h"

namespace ox::cpu {

void counting_sort(const CountingSortArgs& args, Context& context) {
  const Index count = args.count, buckets = args.buckets;
  if (count > 0 && largest(args.keys, count) >= buckets) reject_graph("a key is out of range");

  // Each part of the input has its own histogram, so more parts pay only where keys repeat.
  const int threads = threads_for(count, context.threads);
  const int64_t parts = std::clamp<int64_t>(count / (int64_t{buckets} + 1), 1, threads);
  Index* histograms = args.ptr + 1;  // One part's cursors end as the offsets themselves.
  if (parts > 1) histograms = static_cast<Index*>(context.scratch(parts * buckets * sizeof(Index)));

  parallel_for(parts, threads, [=](int64_t part) {
    Index* const histogram = histograms + part * buckets;
    const Span items = share(count, part, parts);
    std::fill_n(histogram, buckets, 0);
    for (Index i = items.begin; i < items.end; ++i) ++histogram[lesser(args.keys[i], buckets - 1)];
  });

  Index start = 0;
  for (Index bucket = 0; bucket < buckets; ++bucket) {
    for (int64_t part = 0; part < parts; ++part) {
      Index& cursor = histograms[part * buckets + bucket];
      const Index size = cursor;
      cursor = start;
      start += size;
    }
  }

  parallel_for(parts, threads, [=](int64_t part) {
    Index* const cursors = histograms + part * buckets;
    const Span items = share(count, part, parts);
    for (Index i = items.begin; i < items.end; ++i) {
      // Clamped, because the caller's arrays could overlap.
      const Index place = lesser(cursors[lesser(args.keys[i], buckets - 1)]++, count - 1);
      args.order[place] = i;
      if (args.payload) args.sorted_payload[place] = args.payload[i];
    }
  });

  args.ptr[0] = 0;
  if (parts > 1) std::copy_n(histograms + (parts - 1) * buckets, buckets, args.ptr + 1);
}

}  // namespace ox::cpu
