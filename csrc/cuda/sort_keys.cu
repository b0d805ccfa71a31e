// Checks and sorts one or two rows of keys in one cooperative launch: a pass that finds their
// range, a stable radix sort from the lowest digit up, and a search for each bucket's start. A row
// that comes sorted, as a batch does, skips the sort. Each row has its own `parts` blocks, and each
// warp its own run of the keys.
#include <cooperative_groups.h>

#include <cstdint>

#include "cuda/kernels.h"
#include "cuda/row_group.cuh"

namespace ox::cuda {
namespace {

// A thread for each digit, and for each part.
constexpr Index kDigitBits = 8, kDigits = kBlock, kMaxParts = kBlock;
constexpr Index kWarps = kBlock / kWarp, kKeysPerPart = 1024;
constexpr size_t kSharedBytes = (kWarps * kDigits + kWarps) * sizeof(Index);

struct RunningFindings : KeyFindings {
  __device__ void reset() { low = INT64_MAX, high = INT64_MIN, descents = 0; }

  __device__ void merge(const KeyFindings& other) {
    low = min(low, other.low);
    high = max(high, other.high);
    descents += other.descents;
  }
};
static_assert(kBlock * sizeof(RunningFindings) <= kSharedBytes && kDigits == 1 << kDigitBits);

struct alignas(8) Item {
  Index key, place;
};

struct SortPlan {
  Index parts;
  RunningFindings* partials;  // [rows, parts]
  Item* items;                // [rows, 2, count]: passes write to each half in turn
  Index* histograms;          // [rows, parts, kDigits]
};

__device__ __forceinline__ Index clamped(int64_t key, Index buckets) {
  return static_cast<Index>(max<int64_t>(min<int64_t>(key, int64_t{buckets} - 1), 0));
}

// Sorts one block's part of one row.
class RowSorter {
 public:
  __device__ __forceinline__ RowSorter(const SortKeysArgs& args, const SortPlan& plan)
      : args_(args),
        plan_(plan),
        side_(blockIdx.x / plan.parts),
        part_(blockIdx.x % plan.parts),
        row_(side_ == 0 ? args.first : args.second) {}

  __device__ Index side() const { return side_; }

  __device__ __forceinline__ void copy_and_check() const {
    RunningFindings findings;
    findings.reset();
    for (Index i = first_thread(); i < args_.count; i += threads()) {
      const int64_t key = given(i), next = given(min(i + 1, args_.count - 1));
      row_.copy[i] = clamped(key, row_.buckets);
      findings.merge({key, key, next < key});
    }
    reduce_row_group(findings, threadIdx.x, kBlock, 0);
    if (threadIdx.x == 0) plan_.partials[blockIdx.x] = findings;
  }

  // Reports a row's findings, and returns the passes that it needs.
  __device__ __forceinline__ Index merge_findings(Index side) const {
    RunningFindings findings;
    findings.reset();
    if (threadIdx.x < plan_.parts) findings = plan_.partials[side * plan_.parts + threadIdx.x];
    all_reduce_row_group(findings, threadIdx.x, kBlock, 0);
    __syncthreads();
    if (blockIdx.x == 0 && threadIdx.x == 0) args_.findings[side] = findings;
    const Index high =
        clamped(findings.high, side == 0 ? args_.first.buckets : args_.second.buckets);
    return findings.descents == 0 ? 0 : ceil_div<Index>(32 - __clz(high), kDigitBits);
  }

  // Leaves in shared memory how often the block's earlier warps have each digit.
  __device__ __forceinline__ void count_digits(Index pass) const {
    OX_SHARED_ARRAY(Index, counts);
    for (Index warp = 0; warp < kWarps; ++warp) counts[warp * kDigits + threadIdx.x] = 0;
    __syncthreads();
    const Span run = warp_run();
    for (Index i = run.begin + threadIdx.x % kWarp; i < run.end; i += kWarp) {
      atomicAdd(counts + threadIdx.x / kWarp * kDigits + digit(item(pass, i), pass), 1u);
    }
    __syncthreads();
    Index total = 0;
    for (Index warp = 0; warp < kWarps; ++warp) {
      const Index own = counts[warp * kDigits + threadIdx.x];
      counts[warp * kDigits + threadIdx.x] = total;
      total += own;
    }
    plan_.histograms[blockIdx.x * kDigits + threadIdx.x] = total;
  }

  // Turns those counts into the place of each warp's first key with each digit.
  __device__ __forceinline__ void find_cursors() const {
    OX_SHARED_ARRAY(Index, cursors);
    Index* const warp_totals = cursors + kWarps * kDigits;
    Index total = 0, start = 0;
    for (Index part = 0; part < plan_.parts; ++part) {
      const Index own = plan_.histograms[(side_ * plan_.parts + part) * kDigits + threadIdx.x];
      total += own;
      start += part < part_ ? own : 0;
    }
    const Index up_to_here = warp_inclusive_sum<false>(total);
    if (threadIdx.x % kWarp == kWarp - 1) warp_totals[threadIdx.x / kWarp] = up_to_here;
    __syncthreads();
    start += up_to_here - total;
    for (Index warp = 0; warp < threadIdx.x / kWarp; ++warp) start += warp_totals[warp];
    for (Index warp = 0; warp < kWarps; ++warp) cursors[warp * kDigits + threadIdx.x] += start;
    __syncthreads();
  }

  __device__ __forceinline__ void place_items(Index pass) const {
    OX_SHARED_ARRAY(Index, all_cursors);
    Index* const cursors = all_cursors + threadIdx.x / kWarp * kDigits;
    const Index lane = threadIdx.x % kWarp;
    const Span run = warp_run();
    Item next = run.begin + lane < run.end ? item(pass, run.begin + lane) : Item{};
    for (Index i = run.begin + lane; i - lane < run.end; i += kWarp) {
      const Item own = next;
      if (i + kWarp < run.end) next = item(pass, i + kWarp);
      const bool active = i < run.end;
      const Index own_digit = digit(own, pass);
      const unsigned peers = __match_any_sync(kWholeWarp, active ? own_digit : kDigits);
      const Index rank = __popc(peers & ((1u << lane) - 1)), first = cursors[own_digit];
      __syncwarp();
      if (active && rank == 0) cursors[own_digit] = first + __popc(peers);
      __syncwarp();
      if (active) written_by(pass)[first + rank] = own;
    }
  }

  __device__ __forceinline__ void write_results(Index passes) const {
    for (Index i = first_thread(); i < args_.count; i += threads()) {
      const Index place = item(passes, i).place;
      row_.order[i] = place;
      if (row_.payload) row_.sorted_payload[i] = row_.payload[place];
    }
    for (Index bucket = first_thread(); bucket <= row_.buckets; bucket += threads()) {
      Index low = 0;
      for (Index high = args_.count; low < high;) {
        const Index middle = (low + high) / 2;
        if (item(passes, middle).key < bucket) {
          low = middle + 1;
        } else {
          high = middle;
        }
      }
      row_.ptr[bucket] = low;
    }
  }

 private:
  __device__ Index first_thread() const { return part_ * kBlock + threadIdx.x; }
  __device__ Index threads() const { return plan_.parts * kBlock; }

  __device__ Span warp_run() const {
    const Index length = ceil_div(args_.count, threads()) * kWarp;
    const Index begin = min(first_thread() / kWarp * length, args_.count);
    return {begin, min(begin + length, args_.count)};
  }

  __device__ int64_t given(Index i) const {
    if (args_.dtype == Dtype::kInt64) return static_cast<const int64_t*>(row_.keys)[i];
    return static_cast<const int32_t*>(row_.keys)[i];
  }

  __device__ Item* written_by(Index pass) const {
    return plan_.items + int64_t{2 * side_ + pass % 2} * args_.count;
  }

  // Returns item `i` in the order that `passes` passes leave.
  __device__ Item item(Index passes, Index i) const {
    if (passes == 0) return {row_.copy[i], i};
    return written_by(passes - 1)[i];
  }

  static __device__ Index digit(Item item, Index pass) {
    return (item.key >> pass * kDigitBits) % kDigits;
  }

  const SortKeysArgs& args_;
  const SortPlan& plan_;
  const Index side_, part_;
  const KeyRow row_;
};

__global__ void __launch_bounds__(kBlock) radix_sort(const SortKeysArgs args, const SortPlan plan) {
  const auto grid = cooperative_groups::this_grid();
  const RowSorter sorter(args, plan);
  sorter.copy_and_check();
  grid.sync();
  Index own_passes = 0, max_passes = 0;
  for (Index side = 0; side < args.rows; ++side) {
    const Index passes = sorter.merge_findings(side);
    max_passes = max(max_passes, passes);
    if (side == sorter.side()) own_passes = passes;
  }
  for (Index pass = 0; pass < max_passes; ++pass) {
    if (pass < own_passes) sorter.count_digits(pass);
    grid.sync();
    if (pass < own_passes) {
      sorter.find_cursors();
      sorter.place_items(pass);
    }
    grid.sync();
  }
  sorter.write_results(own_passes);
}

}  // namespace

void sort_keys(const SortKeysArgs& args, Context& context) {
  const Index resident =
      resident_blocks(context, reinterpret_cast<void*>(radix_sort), kSharedBytes);
  const Index work = max(args.count, max(args.first.buckets, args.second.buckets) + 1);
  SortPlan plan{};
  plan.parts = min(ceil_div(work, kKeysPerPart), min(kMaxParts, resident / args.rows));
  const size_t blocks = args.rows * plan.parts, items = size_t{2} * args.rows * args.count;
  plan.partials = static_cast<RunningFindings*>(context.scratch(
      blocks * (sizeof(RunningFindings) + kDigits * sizeof(Index)) + items * sizeof(Item)));
  plan.items = reinterpret_cast<Item*>(plan.partials + blocks);
  plan.histograms = reinterpret_cast<Index*>(plan.items + items);
  launch<true>(context, radix_sort, blocks, kSharedBytes, args, plan);
}

}  // namespace ox::cuda
