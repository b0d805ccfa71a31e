#include <cooperative_groups.h>

#include "common/self_loops.h"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace ox::cuda {
namespace {

struct Atomics {
  static __device__ void decrement(Index* count) { atomicSub(count, 1u); }
  static __device__ void raise(Index* maximum, Index value) { atomicMax(maximum, value); }
};

__global__ void __launch_bounds__(kBlock) append_loops(const SelfLoops<Atomics> job) {
  const auto grid = cooperative_groups::this_grid();
  const Index first = blockIdx.x * kBlock + threadIdx.x, threads = gridDim.x * kBlock;
  for (Index node = first; node < job.nodes(); node += threads) job.add_loop(node);
  grid.sync();
  for (Index edge = first; edge < job.edges(); edge += threads) job.move_edge(edge);
  grid.sync();
  for (Index edge = first; edge < job.edges() + job.nodes(); edge += threads) job.weigh(edge);
}

}  // namespace

void add_self_loops(const SelfLoopsArgs& args, Context& context) {
  SelfLoops<Atomics> job{args, nullptr};
  job.degrees = static_cast<Index*>(context.scratch(job.nodes() * sizeof(Index)));
  const Index resident = resident_blocks(context, reinterpret_cast<void*>(append_loops), 0);
  const Index blocks = min(ceil_div<Index>(job.edges() + job.nodes(), kBlock), resident);
  launch<true>(context, append_loops, blocks, 0, job);
}

}  // namespace ox::cuda
