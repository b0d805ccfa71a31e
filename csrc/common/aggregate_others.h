// The arithmetic of `aggregate_others`: reduce each graph to a state from which one node can be
// left out, then let each node leave itself out.
#pragma once

#include "common/aggregate.h"

namespace ox {

template <class TileType, template <class> class Reducer>
struct OthersJob {
  using Tile = TileType;
  using T = typename Tile::Stored;
  using Scalar = typename Tile::Scalar;
  using State = Running<Tile, Reducer>;
  using Link = WeightedRow<Tile>;

  AggregateOthersArgs args;
  State* totals;  // [graphs, tiles]

  static OthersJob create(const AggregateOthersArgs& args, Context& context) {
    const size_t states = args.members.rows * tile_count<Tile>(args.width);
    return {args, static_cast<State*>(context.scratch(states * sizeof(State)))};
  }

  OX_INLINE Scalar sign() const { return args.reduce == Reduce::kMin ? -1 : 1; }

  OX_INLINE State& total(Index graph, int64_t tile) const {
    return totals[graph * tile_count<Tile>(args.width) + tile];
  }

  OX_INLINE Link link(Index, Index entry) const {
    return {args.x.template row<T>(args.members.column(entry)), sign()};
  }

  OX_INLINE Values<Tile> message(const Link& link, int64_t channel) const {
    return link.load(channel);
  }

  OX_INLINE void finish(Index graph, Index, int64_t tile, const State& state) const {
    total(graph, tile) = state;
  }

  OX_INLINE void leave_out(Index node, int64_t tile) const {
    const Index graph = args.batch.column(node);
    const Index size = args.members.span(graph).size();
    const int64_t channel = tile_start<Tile>(tile, args.width);
    Values<Tile> values{};
    if (size > 1) {
      const Link own{args.x.template row<T>(node), sign()};
      const State all = total(graph, tile);
      values = scaled(all.without(own.load(channel)), sign());
      if (args.reduce == Reduce::kMean) values = divided(values, static_cast<Scalar>(size - 1));
    }
    Tile::store(args.out.template row<T>(node) + channel, values);
  }
};

// Calls `run` with the job for `args.reduce`.
template <class Tile, class Run>
void with_others_job(const AggregateOthersArgs& args, Context& context, Run run) {
  if (args.reduce == Reduce::kSum || args.reduce == Reduce::kMean) {
    run(OthersJob<Tile, SumOfOthers>::create(args, context));
  } else {
    run(OthersJob<Tile, MaxOfOthers>::create(args, context));
  }
}

}  // namespace ox
