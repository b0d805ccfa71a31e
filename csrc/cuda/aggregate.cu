#include "common/aggregate.h"
#include "cuda/kernels.h"
#include "cuda/reduce_rows.cuh"
#include "cuda/tile.cuh"

namespace ox::cuda {

void aggregate(const AggregateArgs& args, Context& context) {
  const auto matrices = {args.x, args.out, args.ties.x, args.ties.best};
  with_tile(args.dtype, args.width, matrices, [&](auto tile) {
    with_aggregate_job<decltype(tile)>(
        args, [&](const auto& job) { reduce_rows(job, args.csr, context); });
  });
}

}  // namespace ox::cuda
