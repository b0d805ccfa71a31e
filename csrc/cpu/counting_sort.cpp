#include "cpu/counting_sort.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "cpu/parallel.h"
#include "cpu/validate.h"

namespace ox::cpu {
namespace {

// Sorting a key costs about as much as adding this many elements.
constexpr int64_t kWorkPerKey = 8;

// Throws if a key is out of range.
bool is_sorted(const CountingSortArgs& args) {
  if (args.count == 0) return true;
  // Keys under 2^31 step down exactly where their difference has its top bit set.
  const Index* const keys = args.keys;
  const Index last = args.buckets - 1;
  Index descents = 0, outside = keys[0] | (last - keys[0]);
  for (size_t i = 1; i < args.count; ++i) {
    descents |= keys[i] - keys[i - 1];
    outside |= keys[i] | (last - keys[i]);
  }
  if (outside >> 31) reject_graph("a key is out of range");
  return !(descents >> 31);
}

// Reads a key and clamps it again, because the caller's arrays could overlap.
Index key_at(const CountingSortArgs& args, Index i) { return min(args.keys[i], args.buckets - 1); }

// Writes the results for keys that came sorted. A histogram would wait for its own last store all
// along a run of equal keys.
void mark_runs(const CountingSortArgs args) {
  std::fill_n(args.ptr, args.buckets + size_t{1}, 0);
  for (Index i = 0; i < args.count; ++i) args.ptr[key_at(args, i) + 1] = i + 1;
  for (Index key = 1, end = 0; key <= args.buckets; ++key) {
    args.ptr[key] = end = max(end, args.ptr[key]);
  }
  std::iota(args.order, args.order + args.count, 0);
  if (args.payload) std::copy_n(args.payload, args.count, args.sorted_payload);
}

// Sorts in `parts` parts, each with a histogram and a thread of its own.
void count_and_place(const CountingSortArgs& shared, Index* histograms, int parts, int threads) {
  const Index count = shared.count, buckets = shared.buckets;
  parallel_for(parts, threads, [=, &shared](int64_t part) {
    const CountingSortArgs args = shared;  // A private copy, which no store can alias.
    Index* const histogram = histograms + part * buckets;
    const Span items = share(count, part, parts);
    std::fill_n(histogram, buckets, 0);
    for (Index i = items.begin; i < items.end; ++i) ++histogram[key_at(args, i)];
  });

  if (parts == 1) {
    std::exclusive_scan(histograms, histograms + buckets, histograms, Index{0});
  } else {
    for (Index bucket = 0, start = 0; bucket < buckets; ++bucket) {
      for (int64_t part = 0; part < parts; ++part) {
        start += std::exchange(histograms[part * buckets + bucket], start);
      }
    }
  }

  parallel_for(parts, threads, [=, &shared](int64_t part) {
    const CountingSortArgs args = shared;
    Index* const cursors = histograms + part * buckets;
    const Span items = share(count, part, parts);
    const Index last = count - 1;
    for (Index i = items.begin; i < items.end; ++i) {
      const Index place = min(cursors[key_at(args, i)]++, last);
      args.order[place] = i;
      if (args.payload) args.sorted_payload[place] = args.payload[i];
    }
  });

  // The last part's cursors end as the offsets themselves.
  shared.ptr[0] = 0;
  if (parts > 1) std::copy_n(histograms + size_t{buckets} * (parts - 1), buckets, shared.ptr + 1);
}

void sort_alone(const CountingSortArgs& args, bool sorted) {
  sorted ? mark_runs(args) : count_and_place(args, args.ptr + 1, 1, 1);
}

// Returns how many parts to sort in. More parts pay only where keys repeat.
int parts_for(const CountingSortArgs& args, int available) {
  const int threads = threads_for(args.count, available);
  return std::clamp<int64_t>(args.count / (int64_t{args.buckets} + 1), 1, threads);
}

template <class Key>
Extremes narrow(const Key* keys, Index* copy, Span items) {
  Key low = keys[items.begin], high = low;
  for (size_t i = items.begin; i < items.end; ++i) {
    const Key key = keys[i];
    low = min(low, key);
    high = max(high, key);
    copy[i] = static_cast<Index>(key);
  }
  return {low, high};
}

}  // namespace

RunLengths counting_sort(const CountingSortArgs& args, Context& context) {
  const bool sorted = is_sorted(args);
  if (const int parts = parts_for(args, context.threads); sorted || parts == 1) {
    sort_alone(args, sorted);
  } else {
    void* const histograms = context.scratch(sizeof(Index) * parts * args.buckets);
    count_and_place(args, static_cast<Index*>(histograms), parts, context.threads);
  }
  uint64_t squares = 0;
  Index longest = 0;
  for (size_t key = 0; key < args.buckets; ++key) {
    const Index run = args.ptr[key + 1] - args.ptr[key];
    squares += uint64_t{run} * run;
    longest = max(longest, run);
  }
  return {static_cast<int64_t>(squares), longest, sorted};
}

void counting_sort_alone(const CountingSortArgs& args) { sort_alone(args, is_sorted(args)); }

void counting_sort_both(const CountingSortArgs (&both)[2], Context& context) {
  if (parts_for(both[0], context.threads) + parts_for(both[1], context.threads) > 4) {
    for (const CountingSortArgs& args : both) counting_sort(args, context);
    return;
  }
  const bool sorted[] = {is_sorted(both[0]), is_sorted(both[1])};
  parallel_for(2, threads_for(2 * kWorkPerKey * both[0].count, context.threads),
               [&](int64_t side) { sort_alone(both[side], sorted[side]); });
}

Extremes narrow_keys(Dtype dtype, const void* keys, Index* copy, Index count, int threads) {
  if (count == 0) return {0, -1};
  threads = threads_for(int64_t{4} * count, threads);
  std::vector<Extremes> found(threads);
  parallel_for(threads, threads, [&](int64_t part) {
    const Span items = share(count, part, threads);
    found[part] = dtype == Dtype::kInt64 ? narrow(static_cast<const int64_t*>(keys), copy, items)
                                         : narrow(static_cast<const int32_t*>(keys), copy, items);
  });
  Extremes all = found[0];
  for (const Extremes& own : found) all = {min(all.low, own.low), max(all.high, own.high)};
  return all;
}

}  // namespace ox::cpu
