// Runs a RowOp on every row of a CSR matrix in one launch, with more threads for longer rows:
//   light   a row group (see cuda/row_group.cuh), sized for a row of mean length
//   long    the whole block, after its light rows
//   heavy   a block for each split. The last to arrive merges the splits, in their order
// Each split covers one multiple of the split size, which numbers it, so no table is needed.
//
// A RowOp is one lane's part of one row, made from (job, row, tile), where the tile may lie past
// the row's end. The whole warp makes it and calls `reduce` together. It has:
//   Job, State, kMinBlocks
//   reduce(entries, ends_row, rank, row_group_size)   reduces this rank's entries to a State
//   finish(count, state)                              writes the row's result
#pragma once

#include <optional>

#include "cuda/arrivals.cuh"
#include "cuda/row_group.cuh"

namespace ox::cuda {

constexpr int kMinSplitBits = 8;
// A row is long if each rank of its row group would take more entries than this.
constexpr Index kLightEntries = 32;

struct RowPlan : LaneGroups {
  Csr csr;
  int row_group_bits;  // log2 of the lane groups that share a light row
  int split_bits = kMinSplitBits;
  Index splits = 0, longest_light;
  void* partials = nullptr;  // [splits, tiles]
  Arrivals arrivals{};

  // Sizes the row groups so that a row of mean length leaves each rank `entries_per_lane_group`
  // entries or so.
  RowPlan(const Csr& rows, int64_t row_tiles, Index entries_per_lane_group)
      : LaneGroups(row_tiles, kWarp),
        csr(rows),
        row_group_bits(ceil_log2(rows.entries / rows.rows / entries_per_lane_group, lane_groups())),
        longest_light(max(kLightEntries << row_group_bits, lane_groups())) {
    if (!csr.ptr) return;
    while (is_heavy({0, csr.entries}) && first_split(csr.entries) > kArrivalCounters / stripes) {
      ++split_bits;
    }
    if (is_heavy({0, csr.entries})) splits = first_split(csr.entries);
  }

  OX_INLINE Index splits_in(Span row) const { return row.size() >> split_bits; }
  OX_INLINE bool is_heavy(Span row) const { return splits_in(row) > 1; }
  OX_INLINE bool is_light(Span row) const { return row.size() <= longest_light && !is_heavy(row); }
  OX_INLINE Index first_split(Index entry) const {
    return (entry + (Index{1} << split_bits) - 1) >> split_bits;
  }

  // Returns the first long row among `rows`, or their end. The whole warp must call it.
  __device__ __forceinline__ Index next_long_row(Span rows) const {
    for (Index first = rows.begin; first < rows.end; first += kWarp) {
      const Index row = first + threadIdx.x % kWarp;
      const Span entries = row < rows.end ? csr.span(row) : Span{};
      const unsigned found = __ballot_sync(kWholeWarp, !is_light(entries) && !is_heavy(entries));
      if (found) return first + __ffs(found) - 1;
    }
    return rows.end;
  }
};

template <class RowOp>
__global__ void __launch_bounds__(kBlock, RowOp::kMinBlocks)
    for_each_row(const typename RowOp::Job job, const RowPlan plan) {
  using State = typename RowOp::State;
  const Csr& csr = plan.csr;
  // Splits come first in the grid, because they take longest.
  const Index item = plan.item();
  const bool is_split = item < plan.splits;
  Index row = is_split ? warp_row_of(csr, item << plan.split_bits)
                       : plan.row(item - plan.splits, plan.row_group_bits);

  // The first round takes a split or the light rows, and each later one a long row.
  for (bool is_light_round = !is_split;; is_light_round = false) {
    const Index row_group_size = is_light_round ? 1 << plan.row_group_bits : plan.lane_groups();
    const Index rank = plan.lane_group() & (row_group_size - 1), tile = plan.tile();
    bool active = row < csr.rows && tile < plan.tiles, ends_row = true;
    row = min(row, csr.rows - 1);
    Span entries = csr.span(row);
    if (is_split) {
      const Index split = item - plan.first_split(entries.begin), splits = plan.splits_in(entries);
      if (splits < 2 || split >= splits) return;
      entries.begin += split << plan.split_bits;
      ends_row = split + 1 == splits;  // The last split takes the remainder.
      if (!ends_row) entries.end = entries.begin + (1 << plan.split_bits);
    } else if (is_light_round) {
      active = active && plan.is_light(entries);
    }

    const RowOp op(job, row, tile);
    State state = op.reduce(active ? entries : Span{}, active && ends_row, rank, row_group_size);
    reduce_row_group(state, rank, row_group_size, plan.lane_bits);
    entries = csr.span(row);
    if (is_split) {
      State* const partials = static_cast<State*>(plan.partials) + tile;
      if (active && rank == 0) partials[int64_t{item} * plan.tiles] = state;
      const Index first = plan.first_split(entries.begin), splits = plan.splits_in(entries);
      if (!plan.arrivals.is_last(first * plan.stripes + plan.stripe(), splits)) return;
      state.reset();
      if (active) {
        merge_partials(state, partials, plan.tiles, {first, first + splits}, rank, row_group_size);
      }
      reduce_row_group(state, rank, row_group_size, plan.lane_bits);
    }
    if (active && rank == 0) op.finish(entries.size(), state);
    if (is_split) return;

    const Index block_rows = plan.lane_groups() >> plan.row_group_bits;
    const Index first = (item - plan.splits) * block_rows, end = min(first + block_rows, csr.rows);
    row = plan.next_long_row({is_light_round ? first : row + 1, end});
    if (row == end) return;
    __syncthreads();
  }
}

template <class RowOp>
void launch_for_each_row(const typename RowOp::Job& job, RowPlan plan, Context& context) {
  constexpr size_t kStateBytes = sizeof(typename RowOp::State);
  std::optional<ArrivalsLease> lease;
  if (plan.splits > 0) {
    plan.partials = context.scratch(kStateBytes * plan.splits * plan.tiles);
    plan.arrivals = lease.emplace(context).get();
  }
  const int64_t items = plan.splits + plan.blocks_for(plan.csr.rows, plan.row_group_bits);
  launch(context, for_each_row<RowOp>, items * plan.stripes, kBlock * kStateBytes, job, plan);
}

}  // namespace ox::cuda
