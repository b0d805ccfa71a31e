// Shares pairs of blocks among threads, in the rounds that attend_pairs.cpp describes.
#include "cpu/graph_items.h"
#include "cpu/kernels.h"
#include "cpu/radial_blocks.h"
#include "cpu/validate.h"

namespace ox::cpu::OX_ISA {
namespace {

Index block_count(Span graph) { return ceil_div(graph.size(), kBlockNodes); }

Span block_of(Span graph, Index block) {
  const Index size =
      ceil_div<Index>(ceil_div(graph.size(), block_count(graph)), kTileTargets) * kTileTargets;
  const Index begin = graph.begin + block * size;
  return {begin, min(begin + size, graph.end)};
}

template <class T>
void run(const AttendRadialArgs& args, Index largest, Context& context) {
  const Index nodes = ceil_div<Index>(min(largest, kBlockNodes), kTileTargets) * kTileTargets;
  const PerThread<T> workspace(context.threads, RadialBlocks<T>::workspace_size(args, nodes),
                               context);
  const GraphItems items(args.perm, context);
  const auto cost = [&](Span graph, int64_t sources) {
    return min(graph.size(), kBlockNodes) * (sources + 16) * (args.width + 32) / 4;
  };

  if (!args.backward) {
    const auto plan = [&](Span graph) {
      return Items{block_count(graph) * args.heads, cost(graph, graph.size())};
    };
    return items.run(plan, [&](Span graph, int64_t first, int64_t last) {
      RadialBlocks<T> blocks(args, nodes, workspace.mine());
      const Index sources = args.self_pairs || graph.size() > 1 ? block_count(graph) : 0;
      for (int64_t item = first; item < last; ++item) {
        blocks.start_forward(block_of(graph, item / args.heads), item % args.heads);
        for (Index block = 0; block < sources; ++block) blocks.forward(block_of(graph, block));
        blocks.finish_forward();
      }
    });
  }

  // Each block of targets sums its part of grad_spline in a row of its own, found by its start.
  Index* const row_at = static_cast<Index*>(context.scratch(args.targets * sizeof(Index)));
  Index rows = 0;
  for (Index row = 0; row < args.perm.rows; ++row) {
    const Span graph = args.perm.span(row);
    for (Index block = 0; block < block_count(graph); ++block)
      row_at[block_of(graph, block).begin] = rows++;
  }
  const int64_t coefficients = args.knots + kWindow, row_size = args.heads * coefficients;
  const Matrix partials{context.scratch(rows * row_size * sizeof(T)), row_size};
  __builtin_memset(partials.data, 0, rows * row_size * sizeof(T));

  const Matrix deltas = compute_deltas<T>(args, context);
  for (Index round = 0; round < ceil_div(largest, kBlockNodes); ++round) {
    const auto plan = [&](Span graph) {
      const Index count = block_count(graph);
      return Items{round < count ? count * args.heads : 0,
                   3 * cost(graph, min(graph.size(), kBlockNodes))};
    };
    items.run(plan, [&](Span graph, int64_t first, int64_t last) {
      RadialBlocks<T> blocks(args, nodes, workspace.mine());
      for (int64_t item = first; item < last; ++item) {
        const Index block = item / args.heads, head = item % args.heads;
        const Span targets = block_of(graph, block);
        blocks.backward(targets, block_of(graph, (block + round) % block_count(graph)), head,
                        deltas, partials.row<T>(row_at[targets.begin]) + head * coefficients,
                        round > 0);
      }
    });
  }
  sum_rows(static_cast<T*>(args.grad_spline), row_size, partials, rows);
}

}  // namespace

void attend_radial(const AttendRadialArgs& args, Context& context) {
  const Index largest = validate(args.perm);
  if (args.dtype == Dtype::kFloat64) return run<double>(args, largest, context);
  run<float>(args, largest, context);
}

}  // namespace ox::cpu::OX_ISA
