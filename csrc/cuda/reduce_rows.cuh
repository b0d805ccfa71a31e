// Runs a job (see common/aggregate.h) over every row of a CSR matrix, without atomics.
//
// A group of up to 32 lanes reads adjacent tiles of one entry, so its loads coalesce. A team of
// groups shares a row's entries and merges through shared memory in a fixed order. The first
// launch gives each light row a team, and each piece of a heavy row (see common/pieces.h) a whole
// block. The second merges the pieces.
#pragma once

#include "common/pack.h"
#include "common/pieces.h"
#include "cuda/warp.cuh"

namespace ox::cuda {

constexpr int kLoadsInFlight = 4;
constexpr Index kNoRow = 0xffffffff;

template <class State>
struct RowPlan {
  Csr csr;
  int64_t tiles;
  int lane_bits;        // log2 of the lanes in a group
  int light_team_size;  // groups that share a light row
  Index stripes;        // blocks side by side that cover a row's tiles
  Index slots;
  State* partials;   // [slots, tiles]
  Index* first_for;  // [slots], the heavy row whose first slot this is, or kNoRow

  __device__ int groups() const { return kBlock >> lane_bits; }
  __device__ Index group() const { return threadIdx.x >> lane_bits; }
  __device__ Index item() const { return blockIdx.x / stripes; }

  __device__ int64_t tile() const {
    return (int64_t{blockIdx.x % stripes} << lane_bits) + (threadIdx.x & ((1 << lane_bits) - 1));
  }
};

// Reduces every `step`-th entry of `entries`, starting with the `skip`-th.
template <class Job>
__device__ __forceinline__ void accumulate(const Job& job, typename Job::State& state, Index row,
                                           Span entries, Index skip, Index step, int64_t tile) {
  using Tile = typename Job::Tile;
  const int64_t channel = tile_start<Tile>(tile, job.args.width);
  Index entry = entries.begin + skip;
  // All of a batch's loads are issued before the first is used.
  for (; entry + (kLoadsInFlight - 1) * step < entries.end; entry += kLoadsInFlight * step) {
    typename Job::Link links[kLoadsInFlight];
    Values<Tile> messages[kLoadsInFlight];
    OX_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) links[i] = job.link(row, entry + i * step);
    OX_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) messages[i] = job.message(links[i], channel);
    OX_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) state.add(messages[i]);
  }
  if (entry + step < entries.end) {
    const auto first = job.link(row, entry), second = job.link(row, entry + step);
    const auto a = job.message(first, channel), b = job.message(second, channel);
    state.add(a);
    state.add(b);
    entry += 2 * step;
  }
  if (entry < entries.end) state.add(job.message(job.link(row, entry), channel));
}

// Leaves each team's total with its member 0. The whole block must call it, with one `team_size`.
template <class State>
__device__ __forceinline__ void merge_team(State& state, Index member, Index team_size,
                                           int lane_bits) {
  OX_SHARED_ARRAY(State, states);
  for (Index step = team_size / 2; step > 0; step /= 2) {
    if (step <= member && member < 2 * step) states[threadIdx.x] = state;
    __syncthreads();
    if (member < step) state.merge(states[threadIdx.x + (step << lane_bits)]);
  }
}

template <class Job>
__global__ void __launch_bounds__(kBlock)
    reduce_light_rows_and_pieces(const Job job, const RowPlan<typename Job::State> plan) {
  const Index item = plan.item();
  const int64_t tile = plan.tile();
  // Pieces come first in the grid, because they take longest.
  const bool is_piece = item < plan.slots;
  const Index team_size = is_piece ? plan.groups() : plan.light_team_size;
  const Index member = plan.group() & (team_size - 1);
  bool active = tile < plan.tiles;
  Index row;
  Span entries{};
  if (is_piece) {
    row = warp_row_of(plan.csr, item * kPiece);
    entries = plan.csr.span(row);
    const bool owned = owns_slot(entries, item);
    if (tile == 0 && member == 0) {
      plan.first_for[item] = owned && item == slots_of(entries).begin ? row : kNoRow;
    }
    if (!owned) return;
    entries = piece_in(entries, item);
  } else {
    row = (item - plan.slots) * (plan.groups() / team_size) + plan.group() / team_size;
    if (row < plan.csr.rows) entries = plan.csr.span(row);
    active = active && row < plan.csr.rows && !is_heavy(entries);
  }

  typename Job::State state;
  state.reset();
  if (active) accumulate(job, state, row, entries, member, team_size, tile);
  merge_team(state, member, team_size, plan.lane_bits);
  if (!active || member != 0) return;
  if (is_piece) {
    plan.partials[item * plan.tiles + tile] = state;
  } else {
    job.finish(row, entries.size(), tile, state);
  }
}

template <class Job>
__global__ void __launch_bounds__(kBlock)
    finish_heavy_rows(const Job job, const RowPlan<typename Job::State> plan) {
  const Index row = plan.first_for[plan.item()];
  if (row == kNoRow) return;
  const Span entries = plan.csr.span(row), slots = slots_of(entries);
  const int64_t tile = plan.tile();
  const Index member = plan.group(), team_size = plan.groups();

  typename Job::State state;
  state.reset();
  if (tile < plan.tiles) {
    accumulate(job, state, row, remainder_of(entries), member, team_size, tile);
    for (Index slot = slots.begin + member; slot < slots.end; slot += team_size) {
      const auto partial = plan.partials[slot * plan.tiles + tile];
      state.merge(partial);
    }
  }
  merge_team(state, member, team_size, plan.lane_bits);
  if (tile < plan.tiles && member == 0) job.finish(row, entries.size(), tile, state);
}

template <class Job>
void reduce_rows(const Job& job, const Csr& csr, Context& context) {
  using State = typename Job::State;
  RowPlan<State> plan{};
  plan.csr = csr;
  plan.tiles = tile_count<typename Job::Tile>(job.args.width);
  plan.lane_bits = log2_covering(plan.tiles, kWarp);
  plan.stripes = static_cast<Index>(ceil_div<int64_t>(plan.tiles, 1 << plan.lane_bits));
  // On a row of mean length, each member of a team has one or two batches of loads.
  const int groups = kBlock >> plan.lane_bits;
  plan.light_team_size = 1 << log2_covering(csr.entries / csr.rows / (2 * kLoadsInFlight), groups);
  plan.slots = slot_count(csr);
  if (plan.slots > 0) {
    const size_t states = plan.slots * plan.tiles;
    plan.partials =
        static_cast<State*>(context.scratch(states * sizeof(State) + plan.slots * sizeof(Index)));
    plan.first_for = reinterpret_cast<Index*>(plan.partials + states);
  }

  const size_t shared_bytes = kBlock * sizeof(State);
  const int64_t items = plan.slots + ceil_div<int64_t>(csr.rows, groups / plan.light_team_size);
  launch(context, reduce_light_rows_and_pieces<Job>, items * plan.stripes, shared_bytes, job, plan);
  if (plan.slots > 0) {
    launch(context, finish_heavy_rows<Job>, int64_t{plan.slots} * plan.stripes, shared_bytes, job,
           plan);
  }
}

}  // namespace ox::cuda
