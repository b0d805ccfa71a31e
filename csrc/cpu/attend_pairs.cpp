// Cuts each graph into blocks of nodes, and shares pairs of blocks among threads.
#include "cpu/graph_items.h"
#include "cpu/kernels.h"
#include "cpu/pair_blocks.h"
#include "cpu/validate.h"
#include "cpu/widened.h"

namespace ox::cpu::OX_ISA {
namespace {

Index block_count(Span graph) { return ceil_div(graph.size(), kBlockNodes); }

// Returns how many nodes a block has. A graph's blocks are similar, and depend only on its size.
Index block_size(Span graph) {
  return ceil_div<Index>(ceil_div(graph.size(), block_count(graph)), kTileTargets) * kTileTargets;
}

Span block_of(Span graph, Index block) {
  const Index size = block_size(graph), begin = graph.begin + block * size;
  return {begin, min(begin + size, graph.end)};
}

template <class Score, class T>
void run(const AttendPairsArgs& args, Index largest, Context& context) {
  const Index nodes = ceil_div<Index>(min(largest, kBlockNodes), kTileTargets) * kTileTargets;
  const PerThread<T> workspace(context.threads, PackedBlocks<T>::workspace_size(nodes, args.width),
                               context);
  const GraphItems items(args.perm, context);
  const auto cost = [&](int64_t targets, int64_t sources) {
    return targets * (sources + 16) * (args.width + 8) / 4;
  };

  if (!args.backward) {
    const auto plan = [&](Span graph) {
      return Items{block_count(graph) * args.heads,
                   cost(min(graph.size(), kBlockNodes), graph.size())};
    };
    return items.run(plan, [&](Span graph, int64_t first, int64_t last) {
      PairBlocks<Score, T> blocks(args, nodes, workspace.mine());
      const Index sources = args.self_pairs || graph.size() > 1 ? block_count(graph) : 0;
      for (int64_t item = first; item < last; ++item) {
        blocks.start_forward(block_of(graph, item / args.heads), item % args.heads);
        for (Index block = 0; block < sources; ++block) blocks.forward(block_of(graph, block));
        blocks.finish_forward();
      }
    });
  }

  // In round r, target block b meets source block b + r. No two items of a round then write to the
  // same node, so each pair is visited once, and sums have a fixed order without atomics.
  const Matrix deltas = compute_deltas<T>(args, context);
  Matrix partials{nullptr, args.heads * args.width};  // of grad_weight, by target
  if (Score::kWeighted) partials.data = context.scratch(args.targets * partials.stride * sizeof(T));
  for (Index round = 0; round < ceil_div(largest, kBlockNodes); ++round) {
    const auto plan = [&](Span graph) {
      const Index size = min(graph.size(), kBlockNodes), count = block_count(graph);
      return Items{round < count ? count * args.heads : 0, 3 * cost(size, size)};
    };
    items.run(plan, [&](Span graph, int64_t first, int64_t last) {
      PairBlocks<Score, T> blocks(args, nodes, workspace.mine());
      for (int64_t item = first; item < last; ++item) {
        const Index block = item / args.heads;
        blocks.backward(block_of(graph, block),
                        block_of(graph, (block + round) % block_count(graph)), item % args.heads,
                        deltas, partials, round > 0);
      }
    });
  }
  if (Score::kWeighted)
    sum_rows(static_cast<T*>(args.grad_weight), partials.stride, partials, args.targets);
}

}  // namespace

void attend_pairs(const AttendPairsArgs& given, Context& context) {
  const Index largest = validate(given.perm);
  with_widened(given, context, [&](const AttendPairsArgs& args, auto scalar) {
    with_score(args.score,
               [&](auto score) { run<decltype(score), decltype(scalar)>(args, largest, context); });
  });
}

}  // namespace ox::cpu::OX_ISA
