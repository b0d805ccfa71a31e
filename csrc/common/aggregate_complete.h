// The arithmetic of `aggregate_complete`: reduce each graph to a state, then compute each node's
// `result` from that. Each backend writes the results itself.
#pragma once

#include "common/aggregate.h"

namespace ox {

template <class TileType, template <class> class Reducer, bool SelfPairs>
struct CompleteJob {
  using Tile = TileType;
  using T = typename Tile::Stored;
  using Scalar = typename Tile::Scalar;
  using State = Running<Tile, Reducer>;
  using Operands = WeightedRow<Tile>;
  static constexpr bool kSelfPairs = SelfPairs;

  AggregateCompleteArgs args;

  OX_INLINE Scalar sign() const { return args.reduce == Reduce::kMin ? -1 : 1; }

  OX_INLINE Operands operands(Index, Index entry) const {
    return {args.x.template row<T>(args.perm.column(entry)), sign()};
  }

  OX_INLINE Values<Tile> message(const Operands& operands, int64_t channel) const {
    return operands.load(channel);
  }

  // Returns one node's output in a graph of `size` nodes. With self pairs, all nodes have the same.
  OX_INLINE Values<Tile> result(Index node, Index size, int64_t channel, const State& all) const {
    const Index sources = size - !SelfPairs;
    Values<Tile> values{};
    if (sources == 0) return values;
    if constexpr (SelfPairs) {
      values = all.result();
    } else {
      values = all.without(Operands{args.x.template row<T>(node), sign()}.load(channel));
    }
    values = scaled(values, sign());
    return args.reduce == Reduce::kMean ? divided(values, static_cast<Scalar>(sources)) : values;
  }
};

// Calls `run` with the job for `args.reduce`.
template <class Tile, bool SelfPairs, class Run>
void with_complete_job(const AggregateCompleteArgs& args, Run run) {
  const bool sums = args.reduce == Reduce::kSum || args.reduce == Reduce::kMean;
  if constexpr (SelfPairs) {
    sums ? run(CompleteJob<Tile, Sum, true>{args}) : run(CompleteJob<Tile, Max, true>{args});
  } else {
    sums ? run(CompleteJob<Tile, SumOfOthers, false>{args})
         : run(CompleteJob<Tile, MaxOfOthers, false>{args});
  }
}

}  // namespace ox
