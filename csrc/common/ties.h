#pragma once

#include "common/kernels.h"
#include "common/pack.h"

namespace ox {

template <class Scalar>
OX_INLINE Scalar edge_weight(const void* weights, const Csr& csr, Index entry) {
  return weights ? static_cast<const Scalar*>(weights)[csr.edge_id(entry)] : Scalar{1};
}

// Tells, channel by channel, whether one edge attained its target's maximum or minimum.
template <class T>
struct TieTest {
  const T *x, *best;
  Accumulator<T> weight;

  static OX_INLINE TieTest of(const Ties& ties, const Csr& csr, Index entry, Index source,
                              Index target) {
    return {ties.x.row<T>(source), ties.best.row<T>(target),
            edge_weight<Accumulator<T>>(ties.weight, csr, entry)};
  }

  template <class Tile>
  OX_INLINE Values<Tile> keep_tied(Values<Tile> values, int64_t channel) const {
    const auto message = scaled(Tile::load(x + channel), weight);
    const auto extreme = Tile::load(best + channel);
    OX_UNROLL
    for (int i = 0; i < Tile::kUnits; ++i) {
      values.at[i] = message.at[i] == extreme.at[i] ? values.at[i] : typename Tile::Unit{};
    }
    return values;
  }
};

}  // namespace ox
