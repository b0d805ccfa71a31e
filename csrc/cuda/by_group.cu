#include "common/by_group.h"
#include "cuda/kernels.h"
#include "cuda/math.cuh"
#include "cuda/reduce_rows.cuh"
#include "cuda/tile.cuh"

namespace ox::cuda {
namespace {

template <class Tile>
__global__ void __launch_bounds__(kBlock)
    spread_items(const SpreadArgs args, const LaneGroups plan) {
  const Index item = plan.row(plan.item(), 0), tile = plan.tile();
  if (item < args.group_of.rows && tile < plan.tiles) spread_tile<Tile, Math>(args, item, tile);
}

}  // namespace

void summarize_groups(const SummarizeArgs& args, Context& context) {
  with_tile(args.dtype, args.width, {args.x, args.out, args.second}, [&](auto tile) {
    if constexpr (std::is_floating_point_v<typename decltype(tile)::Stored>) {
      with_summary_job<decltype(tile), Math>(
          args, [&](const auto& job) { reduce_rows(job, args.csr, context); });
    }
  });
}

void spread_groups(const SpreadArgs& args, Context& context) {
  const auto matrices = {args.x, args.y, args.first, args.second, args.out};
  with_tile(args.dtype, args.width, matrices, [&](auto tile) {
    using Tile = decltype(tile);
    if constexpr (std::is_floating_point_v<typename Tile::Stored>) {
      const LaneGroups plan(tile_count<Tile>(args.width), kWarp);
      launch(context, spread_items<Tile>, plan.blocks_for(args.group_of.rows, 0) * plan.stripes, 0,
             args, plan);
    }
  });
}

}  // namespace ox::cuda
