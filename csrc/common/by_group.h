// The arithmetic of `summarize_groups`, as jobs (see common/aggregate.h), and of `spread_groups`.
#pragma once

#include <cfloat>

#include "common/kernels.h"
#include "common/pack.h"

namespace ox {

// A tile of item numbers, in lanes that a comparison of the tile's values can pick from.
template <class Tile>
struct ItemTile {
  using Unit = typename Tile::Unit;
  static constexpr bool kIsScalar = std::is_arithmetic_v<Unit>;
  // Vectors of float64 hold them as such: SSE2 cannot compare 64-bit integers.
  static constexpr bool kAsFloats = !kIsScalar && sizeof(typename Tile::Scalar) == 8;
  using Lane = std::conditional_t<kAsFloats, double, int32_t>;
  using Integers = std::conditional_t<kIsScalar, int32_t, decltype(Unit{} < Unit{})>;
  using Lanes = std::conditional_t<kAsFloats, Unit, Integers>;

  Lanes at[Tile::kUnits];

  static OX_INLINE Lanes all(Index item) { return Lanes{} + static_cast<Lane>(item); }

  static OX_INLINE ItemTile load(const int64_t* from) {
    Lane lanes[Tile::kWidth];
    for (int i = 0; i < Tile::kWidth; ++i) lanes[i] = static_cast<Lane>(from[i]);
    ItemTile items;
    __builtin_memcpy(items.at, lanes, sizeof lanes);
    return items;
  }

  OX_INLINE void store(int64_t* to) const {
    Lane lanes[Tile::kWidth];
    __builtin_memcpy(lanes, at, sizeof lanes);
    for (int i = 0; i < Tile::kWidth; ++i) to[i] = static_cast<int64_t>(lanes[i]);
  }
};

template <class Tile>
struct ItemValues : Values<Tile> {
  Index item;
};

// The highest value and the first item that has it. NaN never wins.
template <class Tile>
struct alignas(Tile::kAlignment) FirstHighest {
  using Items = ItemTile<Tile>;
  using Unit = typename Tile::Unit;

  Values<Tile> best;
  Items items;

  OX_INLINE void reset() {
    OX_UNROLL
    for (int i = 0; i < Tile::kUnits; ++i) {
      best.at[i] = minus_infinity<Unit>();
      items.at[i] = Items::all(0);
    }
  }

  // Items come in rising order.
  OX_INLINE void add(const ItemValues<Tile>& x) {
    OX_UNROLL
    for (int i = 0; i < Tile::kUnits; ++i) {
      const auto wins = x.at[i] > best.at[i];
      items.at[i] = wins ? Items::all(x.item) : items.at[i];
      best.at[i] = wins ? x.at[i] : best.at[i];
    }
  }

  OX_INLINE void merge(const FirstHighest& other) {
    OX_UNROLL
    for (int i = 0; i < Tile::kUnits; ++i) {
      const auto wins = (other.best.at[i] > best.at[i]) |
                        ((other.best.at[i] == best.at[i]) & (other.items.at[i] < items.at[i]));
      items.at[i] = wins ? other.items.at[i] : items.at[i];
      best.at[i] = wins ? other.best.at[i] : best.at[i];
    }
  }
};

// Two running values for each channel. `Rule` gives their start, an item's pair, and how two merge.
template <class Tile, class Rule>
struct alignas(Tile::kAlignment) RunningPair {
  using Scalar = typename Tile::Scalar;
  using Unit = typename Tile::Unit;

  Values<Tile> first, second;
  Scalar count;

  OX_INLINE void reset() {
    count = 0;
    OX_UNROLL
    for (int i = 0; i < Tile::kUnits; ++i) {
      first.at[i] = Unit{} + Rule::template start<Scalar>();
      second.at[i] = Unit{};
    }
  }

  OX_INLINE void add(const Values<Tile>& x) {
    RunningPair one;
    one.count = 1;
    OX_UNROLL
    for (int i = 0; i < Tile::kUnits; ++i) Rule::of(x.at[i], one.first.at[i], one.second.at[i]);
    merge(one);
  }

  OX_INLINE void merge(const RunningPair& other) {
    const Scalar share = other.count / max(count + other.count, Scalar{1});
    OX_UNROLL
    for (int i = 0; i < Tile::kUnits; ++i) {
      Rule::merge(first.at[i], second.at[i], other.first.at[i], other.second.at[i], count, share);
    }
    count += other.count;
  }
};

// The highest value, and the sum of exp(x - highest). A finite start keeps -inf from giving NaN.
template <class Math>
struct Exponentials {
  template <class S>
  static OX_INLINE S start() {
    return static_cast<S>(sizeof(S) == 4 ? -FLT_MAX : -DBL_MAX);
  }

  template <class U>
  static OX_INLINE void of(U x, U& top, U& sum) {
    top = x, sum = U{} + 1;
  }

  template <class U, class S>
  static OX_INLINE void merge(U& top, U& sum, U other_top, U other_sum, S, S) {
    const auto wins = other_top > top;
    const U factor = Math::exp(wins ? top - other_top : other_top - top);
    sum = (wins ? sum : other_sum) * factor + (wins ? other_sum : sum);
    top = wins ? other_top : top;
  }
};

// The mean, and the sum of squared distances from it, by Chan's update.
struct Moments {
  template <class S>
  static OX_INLINE S start() {
    return 0;
  }

  template <class U>
  static OX_INLINE void of(U x, U& mean, U& squares) {
    mean = x, squares = x - x;  // NaN for an infinity
  }

  template <class U, class S>
  static OX_INLINE void merge(U& mean, U& squares, U other_mean, U other_squares, S count,
                              S share) {
    const U step = other_mean - mean;
    mean += step * share;
    squares += other_squares + step * (step * (count * share));
  }
};

// The product of all but the zeros, and their number.
struct Factors {
  template <class S>
  static OX_INLINE S start() {
    return 1;
  }

  template <class U>
  static OX_INLINE void of(U x, U& product, U& zeros) {
    product = x == 0 ? U{} + 1 : x, zeros = x == 0 ? U{} + 1 : U{};
  }

  template <class U, class S>
  static OX_INLINE void merge(U& product, U& zeros, U other_product, U other_zeros, S, S) {
    product *= other_product, zeros += other_zeros;
  }
};

template <class TileType>
struct ExtremeJob {
  using Tile = TileType;
  using T = typename Tile::Stored;
  using State = FirstHighest<Tile>;
  using Operands = Index;

  SummarizeArgs args;

  OX_INLINE T sign() const { return args.summary == Summary::kMin ? -1 : 1; }
  OX_INLINE Operands operands(Index, Index entry) const { return args.csr.column(entry); }

  OX_INLINE ItemValues<Tile> message(Index item, int64_t channel) const {
    return {scaled(Tile::load(args.x.template row<T>(item) + channel), sign()), item};
  }

  OX_INLINE void finish(Index row, Index count, int64_t tile, State state) const {
    const T limit = static_cast<T>(args.limit);
    const T unbeaten = args.keeps_limit && count > 0 ? -limit * sign() : 0;
    OX_UNROLL
    for (int i = 0; i < Tile::kUnits; ++i) {
      const auto has_winner = state.best.at[i] > -limit;
      state.best.at[i] = has_winner ? state.best.at[i] * sign() : typename Tile::Unit{} + unbeaten;
      state.items.at[i] = has_winner ? state.items.at[i] : State::Items::all(args.csr.columns);
    }
    const int64_t channel = tile_start<Tile>(tile, args.width);
    Tile::store(args.out.template row<T>(row) + channel, state.best);
    state.items.store(args.second.template row<int64_t>(row) + channel);
  }
};

template <class TileType, class Rule>
struct PairJob {
  using Tile = TileType;
  using T = typename Tile::Stored;
  using Unit = typename Tile::Unit;
  using State = RunningPair<Tile, Rule>;
  using Operands = const T*;
  static constexpr bool kIsExp = !std::is_same_v<Rule, Moments> && !std::is_same_v<Rule, Factors>;

  SummarizeArgs args;

  OX_INLINE Operands operands(Index, Index entry) const {
    return args.x.template row<T>(args.csr.column(entry));
  }

  OX_INLINE Values<Tile> message(Operands row, int64_t channel) const {
    Values<Tile> x = Tile::load(row + channel);
    if (kIsExp && args.summary == Summary::kLogSumExp) {
      OX_UNROLL
      for (int i = 0; i < Tile::kUnits; ++i) {
        x.at[i] = x.at[i] == x.at[i] ? x.at[i] : minus_infinity<Unit>();
      }
    }
    return x;
  }

  OX_INLINE void finish(Index row, Index, int64_t tile, State state) const {
    if constexpr (kIsExp) {
      const bool skips_nan = args.summary == Summary::kLogSumExp;
      OX_UNROLL
      for (int i = 0; i < Tile::kUnits; ++i) {
        Unit &top = state.first.at[i], &sum = state.second.at[i];
        top = sum == 0 ? (skips_nan ? minus_infinity<Unit>() : Unit{}) : top;
        // An infinity's own term is NaN.
        sum = -top == minus_infinity<Unit>() ? (skips_nan ? Unit{} : top - top) : sum;
      }
    }
    const int64_t channel = tile_start<Tile>(tile, args.width);
    Tile::store(args.out.template row<T>(row) + channel, state.first);
    Tile::store(args.second.template row<T>(row) + channel, state.second);
  }
};

template <class Tile, class Math, class Run>
void with_summary_job(const SummarizeArgs& args, Run run) {
  switch (args.summary) {
    case Summary::kMax:
    case Summary::kMin: return run(ExtremeJob<Tile>{args});
    case Summary::kMoments: return run(PairJob<Tile, Moments>{args});
    case Summary::kFactors: return run(PairJob<Tile, Factors>{args});
    default: return run(PairJob<Tile, Exponentials<Math>>{args});
  }
}

// Writes one tile of one item's row.
template <class Tile, class Math>
OX_INLINE void spread_tile(const SpreadArgs& args, Index item, int64_t tile) {
  using T = typename Tile::Stored;
  using Unit = typename Tile::Unit;
  const Index group = args.group_of.column(item);
  const int64_t channel = tile_start<Tile>(tile, args.width);
  const Values<Tile> a = Tile::load(args.first.template row<T>(group) + channel);
  Values<Tile> out;
  if (args.spread == Spread::kToWinner) {
    using Items = ItemTile<Tile>;
    const Items winners = Items::load(args.second.template row<int64_t>(group) + channel);
    OX_UNROLL
    for (int i = 0; i < Tile::kUnits; ++i) {
      out.at[i] = winners.at[i] == Items::all(item) ? a.at[i] : Unit{};
    }
    return Tile::store(args.out.template row<T>(item) + channel, out);
  }
  const Values<Tile> b = Tile::load(args.second.template row<T>(group) + channel);
  const Values<Tile> x = Tile::load(args.x.template row<T>(item) + channel);
  Values<Tile> y{};
  if (args.y.data) y = Tile::load(args.y.template row<T>(item) + channel);
  OX_UNROLL
  for (int i = 0; i < Tile::kUnits; ++i) {
    const Unit centred = x.at[i] - a.at[i];
    if (args.spread == Spread::kScaled) {
      out.at[i] = centred * b.at[i];
    } else if (args.spread == Spread::kShifted) {
      out.at[i] = centred - b.at[i];
    } else if (args.spread == Spread::kOtherFactors) {
      const Unit own_zeros = x.at[i] == 0 ? Unit{} + 1 : Unit{};
      out.at[i] = b.at[i] == own_zeros ? a.at[i] / (x.at[i] + own_zeros) : Unit{};
    } else {
      const Unit term = Math::exp(centred) * b.at[i];
      out.at[i] = args.spread == Spread::kExpTimes ? term * y.at[i] : term + y.at[i];
      if (args.spread == Spread::kExpOfNumbers) out.at[i] = centred == centred ? term : Unit{};
    }
  }
  Tile::store(args.out.template row<T>(item) + channel, out);
}

}  // namespace ox
