// The arithmetic of `film_sum`, as a job (see common/aggregate.h) for each pass. With
// d = act'(gate[i] x[j] + shift[i]), and sums over a node's neighbours:
//   grad_shift[i] = grad[i] sum d     grad_gate[i] = grad[i] sum d x[j]
//   grad_x[j] = sum grad[i] gate[i] d
#pragma once

#include "common/activations.h"
#include "common/reducers.h"

namespace ox {

template <class Tile>
struct TwoTiles {
  using Unit = typename Tile::Unit;
  static constexpr int kUnits = 2 * Tile::kUnits, kAlignment = Tile::kAlignment;
};

template <class TileType, class Math, bool Smooth, Pass kPass>
struct FilmJob {
  using Tile = TileType;
  using T = typename Tile::Stored;
  using Summed = std::conditional_t<kPass == Pass::kByTarget, TwoTiles<Tile>, Tile>;
  using State = Running<Summed, Sum>;
  static constexpr int kUnits = Tile::kUnits;

  struct Operands {
    Index source, target;
  };

  FilmArgs args;

  OX_INLINE Operands operands(Index row, Index entry) const {
    const Index neighbour = args.csr.column(entry);
    return kPass == Pass::kBySource ? Operands{row, neighbour} : Operands{neighbour, row};
  }

  OX_INLINE Values<Summed> message(const Operands& operands, int64_t channel) const {
    const Values<Tile> x = load(args.x, operands.source, channel);
    const Values<Tile> gate = load(args.gate, operands.target, channel);
    Values<Tile> z = load(args.shift, operands.target, channel);
    OX_UNROLL
    for (int i = 0; i < kUnits; ++i) z.at[i] += gate.at[i] * x.at[i];
    z = activate<Smooth, Math, kPass != Pass::kForward>(args.activation, z,
                                                        static_cast<T>(args.slope));
    if constexpr (kPass == Pass::kForward) {
      return z;
    } else if constexpr (kPass == Pass::kBySource) {
      return times(times(z, gate), load(args.grad, operands.target, channel));
    } else {
      Values<Summed> both;
      OX_UNROLL
      for (int i = 0; i < kUnits; ++i) {
        both.at[i] = z.at[i];
        both.at[kUnits + i] = z.at[i] * x.at[i];
      }
      return both;
    }
  }

  OX_INLINE void finish(Index row, Index count, int64_t tile, const State& state) const {
    const int64_t channel = tile_start<Tile>(tile, args.width);
    if constexpr (kPass == Pass::kByTarget) {
      const Values<Tile> grad = count > 0 ? load(args.grad, row, channel) : Values<Tile>{};
      Values<Tile> grad_shift, grad_gate;
      OX_UNROLL
      for (int i = 0; i < kUnits; ++i) {
        grad_shift.at[i] = state.at[i].value;
        grad_gate.at[i] = state.at[kUnits + i].value;
      }
      Tile::store(args.out.template row<T>(row) + channel, times(grad_shift, grad));
      if (args.grad_gate.data) {
        Tile::store(args.grad_gate.template row<T>(row) + channel, times(grad_gate, grad));
      }
    } else {
      Tile::store(args.out.template row<T>(row) + channel, state.result());
    }
  }

 private:
  static OX_INLINE Values<Tile> load(const Matrix& matrix, Index row, int64_t channel) {
    return Tile::load(matrix.template row<T>(row) + channel);
  }

  static OX_INLINE Values<Tile> times(Values<Tile> a, const Values<Tile>& b) {
    OX_UNROLL
    for (int i = 0; i < kUnits; ++i) a.at[i] *= b.at[i];
    return a;
  }
};

template <class Tile, class Math, bool Smooth, class Run>
void with_film_job(const FilmArgs& args, Run run) {
  switch (args.pass) {
    case Pass::kForward: return run(FilmJob<Tile, Math, Smooth, Pass::kForward>{args});
    case Pass::kByTarget: return run(FilmJob<Tile, Math, Smooth, Pass::kByTarget>{args});
    default: return run(FilmJob<Tile, Math, Smooth, Pass::kBySource>{args});
  }
}

}  // namespace ox
