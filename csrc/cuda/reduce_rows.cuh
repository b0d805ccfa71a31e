// Runs a job (see common/aggregate.h) over every row of a CSR matrix.
#pragma once

#include "cuda/for_each_row.cuh"

namespace ox::cuda {

template <class JobType>
struct ReduceRowOp {
  using Job = JobType;
  using State = typename Job::State;
  // Left to choose, the compiler spills to fit more.
  static constexpr int kMinBlocks = sizeof(typename Job::Tile::Scalar) > 4 ? 2 : 3;

  const Job& job;
  const Index row, tile;

  __device__ ReduceRowOp(const Job& given, Index own_row, Index own_tile)
      : job(given), row(own_row), tile(own_tile) {}

  __device__ __forceinline__ State reduce(Span entries, bool, Index rank,
                                          Index row_group_size) const {
    State state;
    state.reset();
    accumulate(job, state, row, entries, rank, row_group_size, tile);
    return state;
  }

  __device__ __forceinline__ void finish(Index count, const State& state) const {
    job.finish(row, count, tile, state);
  }
};

template <class Job>
void reduce_rows(const Job& job, const Csr& csr, Context& context) {
  const RowPlan plan(csr, tile_count<typename Job::Tile>(job.args.width), 4 * kLoadsInFlight);
  launch_for_each_row<ReduceRowOp<Job>>(job, plan, context);
}

}  // namespace ox::cuda
