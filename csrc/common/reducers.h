// Running reductions that can be merged, so that any split of a row gives a defined result.
// U is a scalar or a SIMD vector; `?:` picks lane by lane. Minima are maxima of negated values.
#pragma once

#include "common/pack.h"

namespace ox {

// Keeps the larger of `largest` and `x` in `largest`, and returns the other. NaN counts as largest.
template <class U>
OX_INLINE U keep_max(U& largest, U x) {
  const auto wins = (x > largest) | (x != x);
  const U loser = wins ? largest : x;
  largest = wins ? x : largest;
  return loser;
}

template <class U>
struct Sum {
  U value;

  OX_INLINE void reset() { value = U{}; }
  OX_INLINE void add(U x) { value += x; }
  OX_INLINE void merge(const Sum& other) { add(other.value); }
};

template <class U>
struct Max {
  U value;

  OX_INLINE void reset() { value = minus_infinity<U>(); }
  OX_INLINE void add(U x) { keep_max(value, x); }
  OX_INLINE void merge(const Max& other) { add(other.value); }
};

// A sum from which any one term can be left out. Subtracting a term from a plain total loses the
// rest when that term dominates: (1e8 + 1) - 1e8 is 0 in float32. So the two extremes stay outside
// the total. Any term that is subtracted is then no larger than one that remains, which keeps the
// error bound of summing the remaining terms directly.
template <class U>
struct SumOfOthers {
  U high, low, middle;

  OX_INLINE void reset() { high = low = middle = U{}; }

  OX_INLINE void add(U x) {
    x = keep_max(high, x);
    const auto lowest = x < low;
    middle += lowest ? low : x;
    low = lowest ? x : low;
  }

  OX_INLINE void merge(const SumOfOthers& other) {
    add(other.high);
    add(other.low);
    middle += other.middle;
  }

  OX_INLINE U without(U x) const {
    const U unless_high = x == low ? high + middle : (high + low) + (middle - x);
    return ((x == high) | (x != x)) ? low + middle : unless_high;
  }
};

template <class U>
struct MaxOfOthers {
  U first, second;

  OX_INLINE void reset() { first = second = minus_infinity<U>(); }
  OX_INLINE void add(U x) { keep_max(second, keep_max(first, x)); }

  OX_INLINE void merge(const MaxOfOthers& other) {
    add(other.first);
    add(other.second);
  }

  OX_INLINE U without(U x) const { return ((x == first) | (x != x)) ? second : first; }
};

// One reducer for each register of a tile.
template <class Tile, template <class> class Reducer>
struct alignas(Tile::kAlignment) Running {
  Reducer<typename Tile::Unit> at[Tile::kUnits];

  OX_INLINE void reset() {
    OX_UNROLL
    for (int i = 0; i < Tile::kUnits; ++i) at[i].reset();
  }

  OX_INLINE void add(const Values<Tile>& values) {
    OX_UNROLL
    for (int i = 0; i < Tile::kUnits; ++i) at[i].add(values.at[i]);
  }

  OX_INLINE void merge(const Running& other) {
    OX_UNROLL
    for (int i = 0; i < Tile::kUnits; ++i) at[i].merge(other.at[i]);
  }

  OX_INLINE Values<Tile> result() const {
    Values<Tile> values;
    OX_UNROLL
    for (int i = 0; i < Tile::kUnits; ++i) values.at[i] = at[i].value;
    return values;
  }

  OX_INLINE Values<Tile> without(Values<Tile> values) const {
    OX_UNROLL
    for (int i = 0; i < Tile::kUnits; ++i) values.at[i] = at[i].without(values.at[i]);
    return values;
  }
};

}  // namespace ox
