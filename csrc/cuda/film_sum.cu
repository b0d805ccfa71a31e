#include "common/film_sum.h"
#include "common/splits.h"
#include "cuda/kernels.h"
#include "cuda/math.cuh"
#include "cuda/reduce_rows.cuh"
#include "cuda/tile.cuh"

namespace ox::cuda {
namespace {

// Sums over all pairs with a row group for each node. Nodes go in the order of `perm`, so those of
// a block read the same neighbours.
template <class Job>
__global__ void __launch_bounds__(kBlock, ReduceRowOp<Job>::kMinBlocks)
    sum_pairs(const Job job, const LaneGroups plan, const int row_group_bits) {
  const FilmArgs& args = job.args;
  const Index position = plan.row(plan.item(), row_group_bits),
              row_group_size = 1 << row_group_bits;
  const Index rank = plan.lane_group() & (row_group_size - 1);
  const int64_t tile = plan.tile();
  const bool active = tile < plan.tiles && position < args.rows.perm.entries;
  const Index node = active ? args.rows.perm.column(position) : 0;
  const Span graph = active ? args.csr.span(args.rows.batch.column(node)) : Span{};

  typename Job::State total, sums;
  total.reset();
  // Summing by runs keeps rounding small in a large graph.
  for (Index begin = graph.begin; begin < graph.end;) {
    if (!args.self_pairs && begin == position) ++begin;
    const Index stop = !args.self_pairs && begin < position ? position : graph.end;
    const Span run{begin, min(min(begin + kSplitSize * row_group_size, stop), graph.end)};
    sums.reset();
    accumulate(job, sums, node, run, rank, row_group_size, tile);
    total.merge(sums);
    begin = run.end;
  }
  reduce_row_group(total, rank, row_group_size, plan.lane_bits);
  if (active && rank == 0) job.finish(node, graph.size() - !args.self_pairs, tile, total);
}

template <class Job>
void run(const Job& job, Context& context) {
  const Csr &csr = job.args.csr, &rows = job.args.rows.perm;
  if (!job.args.over_pairs) return reduce_rows(job, csr, context);
  const LaneGroups plan(tile_count<typename Job::Tile>(job.args.width), kWarp);
  const int row_group_bits = row_group_bits_for_pairs(rows, csr, plan.tiles, plan.lane_groups());
  launch(context, sum_pairs<Job>, plan.blocks_for(rows.entries, row_group_bits) * plan.stripes,
         kBlock * sizeof(typename Job::State), job, plan, row_group_bits);
}

}  // namespace

void film_sum(const FilmArgs& args, Context& context) {
  const auto matrices = {args.x, args.gate, args.shift, args.grad, args.out, args.grad_gate};
  with_tile(args.dtype, args.width, matrices, [&](auto tile) {
    using T = typename decltype(tile)::Stored;
    const auto start = [&](const auto& job) { run(job, context); };
    if constexpr (std::is_floating_point_v<T>) {
      // Smooth activations are bound by arithmetic, so wide loads would only add code.
      if (is_smooth(args.activation)) return with_film_job<Tile<T, false>, Math, true>(args, start);
      with_film_job<decltype(tile), Math, false>(args, start);
    }
  });
}

}  // namespace ox::cuda
