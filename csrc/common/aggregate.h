// The arithmetic of `aggregate`, as jobs for either backend's reduce_rows. A job has:
//   State                             a Running reduction
//   operands(row, entry)              looks up what one entry needs for all of its channels
//   message(operands, channel)        returns the tile that the entry adds
//   finish(row, count, tile, state)   writes one tile of the row's result
#pragma once

#include "common/kernels.h"
#include "common/reducers.h"
#include "common/ties.h"

namespace ox {

template <class Tile>
struct WeightedRow {
  const typename Tile::Stored* data;
  typename Tile::Scalar weight;

  OX_INLINE Values<Tile> load(int64_t channel) const {
    return scaled(Tile::load(data + channel), weight);
  }
};

template <class TileType, template <class> class Reducer>
struct AggregateJob {
  using Tile = TileType;
  using T = typename Tile::Stored;
  using Scalar = typename Tile::Scalar;
  using State = Running<Tile, Reducer>;
  using Operands = WeightedRow<Tile>;
  static constexpr bool kIsMax = std::is_same_v<Reducer<float>, Max<float>>;

  AggregateArgs args;

  OX_INLINE Operands operands(Index, Index entry) const {
    const Index column = args.csr.column(entry);
    Scalar weight = edge_weight<Scalar>(args.weight, args.csr, entry);
    if constexpr (kIsMax) {
      if (args.reduce == Reduce::kMin) weight = -weight;
    } else if (args.column_ptr) {
      weight /= static_cast<Scalar>(args.column_ptr[column + 1] - args.column_ptr[column]);
    }
    return {args.x.template row<T>(column), weight};
  }

  OX_INLINE Values<Tile> message(const Operands& operands, int64_t channel) const {
    return operands.load(channel);
  }

  OX_INLINE void finish(Index row, Index count, int64_t tile, const State& state) const {
    auto values = state.result();
    if constexpr (kIsMax) {
      if (args.reduce == Reduce::kMin) values = scaled(values, Scalar{-1});
      if (count == 0) values = {};
    } else if (args.reduce == Reduce::kMean && !args.transposed && count > 1) {
      values = divided(values, static_cast<Scalar>(count));
    }
    Tile::store(args.out.template row<T>(row) + tile_start<Tile>(tile, args.width), values);
  }
};

// Sums rows without weights. This is the commonest case, and has nothing to look up or multiply.
template <class Tile>
struct UnweightedSumJob : AggregateJob<Tile, Sum> {
  using Operands = const typename Tile::Stored*;

  OX_INLINE Operands operands(Index, Index entry) const {
    return this->args.x.template row<typename Tile::Stored>(this->args.csr.column(entry));
  }

  OX_INLINE Values<Tile> message(Operands operands, int64_t channel) const {
    return Tile::load(operands + channel);
  }
};

template <class Tile>
struct TiedSumJob : AggregateJob<Tile, Sum> {
  using T = typename Tile::Stored;

  struct Operands : WeightedRow<Tile> {
    TieTest<T> test;
  };

  OX_INLINE Operands operands(Index row, Index entry) const {
    const AggregateArgs& args = this->args;
    const Index column = args.csr.column(entry);
    const Index source = args.transposed ? row : column;
    const Index target = args.transposed ? column : row;
    return {AggregateJob<Tile, Sum>::operands(row, entry),
            TieTest<T>::of(args.ties, args.csr, entry, source, target)};
  }

  OX_INLINE Values<Tile> message(const Operands& operands, int64_t channel) const {
    return operands.test.template keep_tied<Tile>(operands.load(channel), channel);
  }
};

// Calls `run` with the job for `args.reduce`.
template <class Tile, class Run>
void with_aggregate_job(const AggregateArgs& args, Run run) {
  const bool sums = args.reduce == Reduce::kSum || args.reduce == Reduce::kMean;
  if (sums && !args.weight && !args.column_ptr) {
    run(UnweightedSumJob<Tile>{{args}});
  } else if (sums) {
    run(AggregateJob<Tile, Sum>{args});
  } else if (args.reduce != Reduce::kTied) {
    run(AggregateJob<Tile, Max>{args});
  } else if constexpr (std::is_floating_point_v<typename Tile::Stored>) {
    // The bindings refuse 16-bit ties: a rounded maximum no longer equals its message.
    run(TiedSumJob<Tile>{{args}});
  }
}

}  // namespace ox
