// How threads share the rows of a job (see common/aggregate.h):
//   lane group   up to 32 lanes that read adjacent tiles of one entry, so that their loads coalesce
//   row group    the lane groups that share a row's entries. They merge their states through
//                shared memory, in a fixed order
//   rank         a lane group's index in its row group
#pragma once

#include "common/pack.h"
#include "cuda/warp.cuh"

namespace ox::cuda {

constexpr int kLoadsInFlight = 4;

struct LaneGroups {
  Index tiles;
  int lane_bits;  // log2 of the lanes in a lane group
  Index stripes;  // blocks side by side that cover a row's tiles

  LaneGroups(int64_t row_tiles, int max_lanes)
      : tiles(static_cast<Index>(row_tiles)),
        lane_bits(ceil_log2(tiles, max_lanes)),
        stripes(static_cast<Index>(ceil_div<int64_t>(tiles, 1 << lane_bits))) {}

  OX_INLINE Index lane_groups() const { return kBlock >> lane_bits; }
  __device__ Index lane_group() const { return threadIdx.x >> lane_bits; }
  __device__ Index item() const { return blockIdx.x / stripes; }

  __device__ Index stripe() const { return blockIdx.x % stripes; }

  __device__ Index tile() const {
    return (stripe() << lane_bits) + (threadIdx.x & ((1 << lane_bits) - 1));
  }

  // Returns this lane group's row, when each block takes as many rows as it has row groups.
  __device__ Index row(Index block, int row_group_bits) const {
    return (block * lane_groups() + lane_group()) >> row_group_bits;
  }

  int64_t blocks_for(Index rows, int row_group_bits) const {
    return ceil_div<int64_t>(rows, lane_groups() >> row_group_bits);
  }
};

// Reduces every `step`-th entry of `entries`, starting with the `skip`-th.
template <class Job>
__device__ __forceinline__ void accumulate(const Job& job, typename Job::State& state, Index row,
                                           Span entries, Index skip, Index step, int64_t tile) {
  const int64_t channel = tile_start<typename Job::Tile>(tile, job.args.width);
  for (Index entry = entries.begin + skip; entry < entries.end; entry += kLoadsInFlight * step) {
    // All of a batch's loads are issued before the first is used. Past the end they repeat one.
    typename Job::Operands operands[kLoadsInFlight];
    decltype(job.message(operands[0], channel)) messages[kLoadsInFlight];
    OX_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      operands[i] = job.operands(row, entry + i * step < entries.end ? entry + i * step : entry);
    }
    OX_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) messages[i] = job.message(operands[i], channel);
    OX_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (entry + i * step < entries.end) state.add(messages[i]);
    }
  }
}

// Merges every `step`-th of `splits`, whose states lie `stride` apart, starting with the `skip`-th.
template <class State>
__device__ __forceinline__ void merge_partials(State& state, const State* partials, int64_t stride,
                                               Span splits, Index skip, Index step) {
  constexpr int kBatch = sizeof(State) <= 32 ? kLoadsInFlight : sizeof(State) <= 48 ? 2 : 1;
  for (Index split = splits.begin + skip; split < splits.end; split += kBatch * step) {
    State loaded[kBatch];
    OX_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      loaded[i] = partials[(split + i * step < splits.end ? split + i * step : split) * stride];
    }
    OX_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (split + i * step < splits.end) state.merge(loaded[i]);
    }
  }
}

// Returns log2 of the row group size over all pairs. Row groups grow until the grid fills a card,
// and to the `wanted` size, as long as each rank keeps kMinNeighbours neighbours. `rows` and
// `neighbours` are the `perm` of each.
inline int row_group_bits_for_pairs(const Csr& rows, const Csr& neighbours, int64_t lanes_per_node,
                                    int limit, int64_t wanted = 1) {
  constexpr int64_t kBusyThreads = 1 << 17, kMinNeighbours = 16;
  const int64_t to_fill = ceil_div(kBusyThreads, rows.entries * lanes_per_node);
  return ceil_log2(min(max(to_fill, wanted), neighbours.entries / rows.rows / kMinNeighbours),
                   limit);
}

// Merges each row group's states into its rank 0. The whole block must call it, with one
// `row_group_size`, and pass a barrier before it writes to shared memory again.
template <class State>
__device__ __forceinline__ void reduce_row_group(State& state, Index rank, Index row_group_size,
                                                 int lane_bits) {
  OX_SHARED_ARRAY(State, states);
  for (Index step = row_group_size / 2; step > 0; step /= 2) {
    if (step <= rank && rank < 2 * step) states[threadIdx.x] = state;
    __syncthreads();
    if (rank < step) state.merge(states[threadIdx.x + (step << lane_bits)]);
  }
}

// Like `reduce_row_group`, but every rank gets the result.
template <class State>
__device__ __forceinline__ void all_reduce_row_group(State& state, Index rank, Index row_group_size,
                                                     int lane_bits) {
  OX_SHARED_ARRAY(State, states);
  if (row_group_size == 1) return;
  reduce_row_group(state, rank, row_group_size, lane_bits);
  if (rank == 0) states[threadIdx.x] = state;
  __syncthreads();
  state = states[threadIdx.x - (rank << lane_bits)];
}

}  // namespace ox::cuda
