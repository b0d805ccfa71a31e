// The arithmetic of `edge_dot`, the gradient of `aggregate` for its edge weights.
#pragma once

#include "common/ties.h"

namespace ox {

template <class T>
struct EdgeDot {
  const T *at_target, *at_source;
  bool masked;
  TieTest<T> test;

  static OX_INLINE EdgeDot of(const EdgeDotArgs& args, Index row, Index entry) {
    const Index source = args.csr.column(entry);
    EdgeDot dot{args.at_targets.row<T>(row), args.at_sources.row<T>(source), false, {}};
    if (args.reduce == Reduce::kTied) {
      dot.masked = true;
      dot.test = TieTest<T>::of(args.ties, args.csr, entry, source, row);
    }
    return dot;
  }

  // Returns the products of one tile, summed register by register.
  template <class Tile>
  OX_INLINE typename Tile::Unit partial(int64_t channel) const {
    auto products = Tile::load(at_target + channel);
    const auto factors = Tile::load(at_source + channel);
    OX_UNROLL
    for (int i = 0; i < Tile::kUnits; ++i) products.at[i] *= factors.at[i];
    if (masked) products = test.template keep_tied<Tile>(products, channel);
    OX_UNROLL
    for (int i = 1; i < Tile::kUnits; ++i) products.at[0] += products.at[i];
    return products.at[0];
  }

  static OX_INLINE void finish(const EdgeDotArgs& args, Index row, Index entry,
                               Accumulator<T> sum) {
    if (args.reduce == Reduce::kMean) sum /= static_cast<Accumulator<T>>(args.csr.span(row).size());
    static_cast<Accumulator<T>*>(args.out)[args.csr.edge_id(entry)] = sum;
  }
};

}  // namespace ox
