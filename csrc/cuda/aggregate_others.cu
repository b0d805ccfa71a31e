#include "common/aggregate_others.h"
#include "cuda/kernels.h"
#include "cuda/reduce_rows.cuh"
#include "cuda/tile.cuh"

namespace ox::cuda {
namespace {

// A thread for each tile of each node.
template <class Job>
__global__ void __launch_bounds__(kBlock) leave_each_node_out(const Job job, const int64_t tiles) {
  const int64_t thread = int64_t{blockIdx.x} * kBlock + threadIdx.x;
  const int64_t node = thread / tiles;
  if (node < job.args.batch.rows) job.leave_out(static_cast<Index>(node), thread - node * tiles);
}

template <class Job>
void run(const Job& job, Context& context) {
  reduce_rows(job, job.args.members, context);
  const int64_t tiles = tile_count<typename Job::Tile>(job.args.width);
  const int64_t blocks = ceil_div<int64_t>(job.args.batch.rows * tiles, kBlock);
  launch(context, leave_each_node_out<Job>, blocks, 0, job, tiles);
}

}  // namespace

void aggregate_others(const AggregateOthersArgs& args, Context& context) {
  with_tile(args.dtype, args.width, {args.x, args.out}, [&](auto tile) {
    with_others_job<decltype(tile)>(args, context, [&](const auto& job) { run(job, context); });
  });
}

}  // namespace ox::cuda
