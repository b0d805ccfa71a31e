// Runs a job (see common/aggregate.h) over every row of a CSR matrix, without atomics. The first
// launch gives each light row a team, and each piece of a heavy row (see common/pieces.h) a whole
// block. The second merges the pieces.
#pragma once

#include "common/pieces.h"
#include "cuda/team.cuh"

namespace ox::cuda {

constexpr Index kNoRow = 0xffffffff;

template <class State>
struct RowPlan : Groups {
  Csr csr;
  int team_bits;  // log2 of the groups that share a light row
  Index slots;
  State* partials;   // [slots, tiles]
  Index* first_for;  // [slots], the heavy row whose first slot this is, or kNoRow
};

template <class Job>
__global__ void __launch_bounds__(kBlock, kLeastBlocks<Job>)
    reduce_light_rows_and_pieces(const Job job, const RowPlan<typename Job::State> plan) {
  const Index item = plan.item();
  const int64_t tile = plan.tile();
  // Pieces come first in the grid, because they take longest.
  const bool is_piece = item < plan.slots;
  const Index team_size = is_piece ? plan.groups() : 1 << plan.team_bits;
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
    row = plan.row(item - plan.slots, plan.team_bits);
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
__global__ void __launch_bounds__(kBlock, kLeastBlocks<Job>)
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
    merge_partials(state, plan.partials + tile, plan.tiles, slots, member, team_size);
  }
  merge_team(state, member, team_size, plan.lane_bits);
  if (tile < plan.tiles && member == 0) job.finish(row, entries.size(), tile, state);
}

template <class Job>
void reduce_rows(const Job& job, const Csr& csr, Context& context) {
  using State = typename Job::State;
  const Groups groups(tile_count<typename Job::Tile>(job.args.width), kWarp);
  // On a row of mean length, each member of a team has up to four batches of loads.
  const int team_bits =
      log2_covering(csr.entries / csr.rows / (4 * kLoadsInFlight), groups.groups());
  RowPlan<State> plan{groups, csr, team_bits, slot_count(csr), nullptr, nullptr};
  if (plan.slots > 0) {
    const size_t states = plan.slots * plan.tiles;
    plan.partials =
        static_cast<State*>(context.scratch(states * sizeof(State) + plan.slots * sizeof(Index)));
    plan.first_for = reinterpret_cast<Index*>(plan.partials + states);
  }

  const size_t shared_bytes = kBlock * sizeof(State);
  const int64_t items = plan.slots + plan.blocks_for(csr.rows, team_bits);
  launch(context, reduce_light_rows_and_pieces<Job>, items * plan.stripes, shared_bytes, job, plan);
  if (plan.slots > 0) {
    launch(context, finish_heavy_rows<Job>, int64_t{plan.slots} * plan.stripes, shared_bytes, job,
           plan);
  }
}

}  // namespace ox::cuda
