#include "common/edge_dot.h"
#include "cuda/kernels.h"
#include "cuda/tile.cuh"
#include "cuda/warp.cuh"

namespace ox::cuda {
namespace {

// Entries that one lane group takes in turn, to spread the cost of finding the first one's row.
constexpr Index kRun = 8;

template <class Tile>
__global__ void __launch_bounds__(kBlock) dot_entries(const EdgeDotArgs args, const int lane_bits) {
  using Dot = EdgeDot<typename Tile::Stored>;
  const int lanes = 1 << lane_bits;
  const int lane = threadIdx.x & (lanes - 1);
  const Index warp = blockIdx.x * (kBlock / kWarp) + threadIdx.x / kWarp;
  const Index warp_first = warp * (kWarp >> lane_bits) * kRun;
  if (warp_first >= args.csr.entries) return;
  const Index first = warp_first + (threadIdx.x % kWarp >> lane_bits) * kRun;

  Index row = warp_row_of(args.csr, warp_first);
  // Lane groups past the last entry keep looping, because the whole warp shuffles together.
  for (Index entry = first; entry < first + kRun; ++entry) {
    const bool active = entry < args.csr.entries;
    typename Tile::Scalar sum = 0;
    if (active) {
      row = args.csr.row_of(entry, row);
      const Dot dot = Dot::of(args, row, entry);
      for (int64_t channel = lane * Tile::kWidth; channel < args.width;
           channel += lanes * Tile::kWidth) {
        sum += dot.template partial<Tile>(channel);
      }
    }
    sum = lane_group_sum(sum, lanes);
    if (active && lane == 0) Dot::finish(args, row, entry, sum);
  }
}

}  // namespace

void edge_dot(const EdgeDotArgs& args, Context& context) {
  const auto matrices = {args.at_targets, args.at_sources, args.ties.x, args.ties.best};
  with_tile(args.dtype, args.width, matrices, [&](auto tile) {
    using Tile = decltype(tile);
    const int lane_bits = ceil_log2(tile_count<Tile>(args.width), kWarp);
    const int64_t blocks = ceil_div<int64_t>(args.csr.entries, (kBlock >> lane_bits) * kRun);
    launch(context, dot_entries<Tile>, blocks, 0, args, lane_bits);
  });
}

}  // namespace ox::cuda
