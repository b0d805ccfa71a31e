// Cuts each graph's targets and sources into blocks, and shares pairs of blocks among threads.
#pragma once

#include "cpu/graph_items.h"
#include "cpu/packed_blocks.h"

namespace ox::cpu::OX_ISA {
namespace {

// A graph without nodes at one end has one empty block there, so that the other end gets its zeros.
Index block_count(Span nodes) { return max<Index>(ceil_div(nodes.size(), kBlockNodes), 1); }

// The blocks of a span are similar, and depend only on its size.
Span block_of(Span nodes, Index block) {
  const Index size =
      ceil_div<Index>(ceil_div(nodes.size(), block_count(nodes)), kTileTargets) * kTileTargets;
  const Index begin = nodes.begin + block * size;
  return {begin, min(begin + size, nodes.end)};
}

class BlockSchedule {
 public:
  // A pair of one head costs about as much as `pair_cost` / 4 elements going forward.
  BlockSchedule(const AttendPairsArgs& args, Index largest, int64_t pair_cost, Context& context)
      : args_(args), items_(args.pairs, context), largest_(largest), pair_cost_(pair_cost) {}

  // Returns the nodes that a block may have, as a multiple of kTileTargets.
  Index block_nodes() const {
    return ceil_div<Index>(min(largest_, kBlockNodes), kTileTargets) * kTileTargets;
  }

  // `make()` gives a thread's PairBlocks or RadialBlocks.
  template <class Make>
  void forward(Make make) const {
    const auto plan = [&](GraphSpans graph) {
      return Items{graph.targets.size() > 0 ? block_count(graph.targets) * args_.heads : 0,
                   cost(graph.targets, graph.sources.size())};
    };
    items_.run(plan, [&](GraphSpans graph, int64_t first, int64_t last) {
      auto blocks = make();
      const bool has_pairs = graph.sources.size() > Index{!args_.pairs.self_pairs};
      const Index sources = has_pairs ? block_count(graph.sources) : 0;
      for (int64_t item = first; item < last; ++item) {
        blocks.start_forward(block_of(graph.targets, item / args_.heads), item % args_.heads);
        for (Index block = 0; block < sources; ++block)
          blocks.forward(block_of(graph.sources, block));
        blocks.finish_forward();
      }
    });
  }

  // In round r, block b of the end with fewer blocks meets block b + r of the other. No two items
  // of a round then write to the same node, so each pair is visited once, and sums have a fixed
  // order without atomics.
  __attribute__((noinline)) void backward(FunctionRef<void(const BlockPair&)> body) const {
    for (Index round = 0; round < ceil_div(largest_, kBlockNodes); ++round) {
      const auto plan = [&](GraphSpans graph) {
        const Index targets = block_count(graph.targets), sources = block_count(graph.sources);
        const bool has_nodes = graph.targets.size() + graph.sources.size() > 0;
        return Items{
            has_nodes && round < max(targets, sources) ? min(targets, sources) * args_.heads : 0,
            3 * cost(graph.targets, min(graph.sources.size(), kBlockNodes))};
      };
      items_.run(plan, [&](GraphSpans graph, int64_t first, int64_t last) {
        for (int64_t item = first; item < last; ++item)
          body(meeting(graph, round, item / args_.heads, item % args_.heads));
      });
    }
  }

 private:
  static BlockPair meeting(GraphSpans graph, Index round, Index block, Index head) {
    const Index targets = block_count(graph.targets), sources = block_count(graph.sources);
    const Index few = min(targets, sources), many = max(targets, sources);
    const Index other = (block + round) % many;
    // After round 0, only the last of the few blocks meets new ones.
    const bool adds = round > 0, other_adds = adds && (block + 1 < few || block + round >= many);
    if (targets <= sources) {
      return {block_of(graph.targets, block), block_of(graph.sources, other), head, adds,
              other_adds};
    }
    return {block_of(graph.targets, other), block_of(graph.sources, block), head, other_adds, adds};
  }

  int64_t cost(Span targets, int64_t sources) const {
    return max<Index>(min(targets.size(), kBlockNodes), 1) * (sources + 16) * pair_cost_ / 4;
  }

  const AttendPairsArgs& args_;
  const GraphItems items_;
  const Index largest_;
  const int64_t pair_cost_;
};

}  // namespace
}  // namespace ox::cpu::OX_ISA
