#include "common/check_batch.h"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace ox::cuda {
namespace {

// Each block writes a verdict of its own, so none needs zeroing by an earlier launch.
__global__ void __launch_bounds__(kBlock) check_batch_kernel(const CheckBatchArgs args) {
  Index worst = kWithinGraph;
  const Index threads = gridDim.x * kBlock;
  for (Index edge = blockIdx.x * kBlock + threadIdx.x; edge < args.edges; edge += threads) {
    worst = max(worst, judge_edge(args, edge));
  }
  if (threadIdx.x == 0) args.verdicts[blockIdx.x] = kWithinGraph;
  __syncthreads();
  if (worst != kWithinGraph) atomicMax(args.verdicts + blockIdx.x, worst);
}

}  // namespace

void check_batch(const CheckBatchArgs& args, Context& context) {
  launch(context, check_batch_kernel, args.parts, 0, args);
}

}  // namespace ox::cuda
