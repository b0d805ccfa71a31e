// The steps of a block (see cpu/message_block.h) that come after its terms.
#pragma once

#include "cpu/message_block.h"

namespace ox::cpu::OX_ISA {
namespace {

// The rows whose product is a block's messages. A null one stands for ones.
template <class S>
struct Factors {
  Padded<S> weight, gate, value;
};

template <class S, class Chunk>
OX_INLINE typename Chunk::Values get_or_ones(Chunk chunk, Padded<S> rows, int i) {
  return rows.data ? chunk.get(rows.row(i)) : chunk.filled(1);
}

template <class S, class Chunk>
OX_INLINE typename Chunk::Values times(typename Chunk::Values values, Chunk chunk, Padded<S> rows,
                                       int i) {
  if (!rows.data) return values;
  const auto factor = chunk.get(rows.row(i));
  OX_UNROLL
  for (int u = 0; u < chunk.kUnits; ++u) values.at[u] *= factor.at[u];
  return values;
}

template <class S>
OX_STEP void multiply_by_gate(Factors<S> factors, int count) {
  for (int64_t i = 0; i < count * factors.value.stride; i += kLanesOf<S>) {
    S* const value = factors.value.data + i;
    write(value, read<Register<S>>(value) * read<Register<S>>(factors.gate.data + i));
  }
}

// A reduction's state is a row of `width` channels for each field of Combined that it uses.
template <Combine Kind, class S>
struct Reduction {
  using V = Register<S>;
  using Rule = Combiner<Kind, Math, V, S>;
  static constexpr int kFields = fields_of(Kind);

  template <class Chunk>
  using States = Pack<Combined<V>, Chunk::kUnits>;

  // Adds each edge's message to its slot of `to`. It stores after every edge, since a branch at the
  // end of each row would cost more.
  OX_STEP static void add(const BlockEdges& edges, Factors<S> factors, Matrix to, int64_t width) {
    for_each_chunk<S>(width, [&edges, factors, to, width, count = edges.count](auto chunk) {
      States<decltype(chunk)> states{};
      if (edges.resumes[0]) states = load(chunk, to.row<S>(edges.slot[0]), width);
      for (int i = 0; i < count; ++i) {
        const auto weight = get_or_ones(chunk, factors.weight, i);
        const auto gate = get_or_ones(chunk, factors.gate, i);
        const auto value = chunk.get(factors.value.row(i));
        const auto resumes = decltype(V{} < V{}){} + edges.resumes[i];
        OX_UNROLL
        for (int u = 0; u < chunk.kUnits; ++u) {
          const Combined<V>&last = states.at[u], none = Rule::empty();
          const Combined<V> earlier{pick(resumes, last.result, none.result),
                                    pick(resumes, last.total, none.total),
                                    pick(resumes, last.peak, none.peak)};
          states.at[u] =
              Rule::merged(earlier, Rule::message(weight.at[u], gate.at[u], value.at[u]));
        }
        store(chunk, to.row<S>(edges.slot[i]), width, states);
      }
    });
  }

  OX_STEP static void merge(S* to, const S* from, int64_t width) {
    for (int64_t c = 0; c < width; c += kLanesOf<S>) {
      const Chunk<S, 1> chunk = vector_at(c, width);
      const auto both = Rule::merged(load(chunk, to, width).at[0], load(chunk, from, width).at[0]);
      store(chunk, to, width, {{both}});
    }
  }

  OX_STEP static void finish(S* out, S* state, int64_t width, S divisor, S eps) {
    for (int64_t c = 0; c < width; c += kLanesOf<S>) {
      const Chunk<S, 1> chunk = vector_at(c, width);
      const Combined<V> all = Rule::finished(load(chunk, state, width).at[0], divisor, eps);
      if (kFields > 1) store(chunk, state, width, {{all}});
      chunk.store(out, {{all.result}});
    }
  }

  // Replaces each factor by its gradient, times the `derivatives`. The weight is replaced only if
  // its gradient is wanted. Without a `grad`, that is the weight.
  OX_STEP static void differentiate(const BlockEdges& edges, Factors<S> factors,
                                    Factors<S> derivatives, const S* shares,
                                    const MessagesArgs& args, bool of_weight) {
    const Matrix grad = args.combine == Combine::kNone ? Matrix{} : args.out, stats = args.stats;
    const bool is_own_score = factors.gate.data == factors.value.data;
    const int64_t width = args.width;
    for_each_chunk<S>(width, [=, &edges, count = edges.count](auto chunk) {
      for (int i = 0; i < count; ++i) {
        auto weight = get_or_ones(chunk, factors.weight, i);
        auto gate = get_or_ones(chunk, factors.gate, i), value = chunk.get(factors.value.row(i));
        auto given = grad.data ? chunk.load(grad.row<S>(edges.target[i])) : chunk.filled(1);
        States<decltype(chunk)> all{};
        if (kFields > 1) all = load(chunk, stats.row<S>(edges.target[i]), width);
        if (kFields == 1 && shares) given = scaled(given, shares[i]);
        OX_UNROLL
        for (int u = 0; u < chunk.kUnits; ++u) {
          const auto of =
              Rule::gradients(weight.at[u], gate.at[u], value.at[u], given.at[u], all.at[u]);
          weight.at[u] = of.weight;
          gate.at[u] = of.gate;
          value.at[u] = of.value;
        }
        if (of_weight) chunk.put(factors.weight.row(i), weight);
        if (Kind == Combine::kSoftmax && is_own_score) {
          chunk.add(value, gate);
        } else if (factors.gate.data) {
          chunk.put(factors.gate.row(i), times(gate, chunk, derivatives.gate, i));
        }
        chunk.put(factors.value.row(i), times(value, chunk, derivatives.value, i));
      }
    });
  }

 private:
  // `mask ? a : b` would compare the mask with zero first.
  template <class Mask>
  static OX_INLINE V pick(Mask mask, V a, V b) {
    return (V)(((Mask)a & mask) | ((Mask)b & ~mask));
  }

  static OX_INLINE Chunk<S, 1> vector_at(int64_t channel, int64_t width) {
    return {channel, static_cast<int>(min<int64_t>(kLanesOf<S>, width - channel))};
  }

  template <class Chunk>
  static OX_INLINE States<Chunk> load(Chunk chunk, const S* row, int64_t width) {
    const auto result = chunk.load(row);
    const auto total = kFields > 1 ? chunk.load(row + width) : result;
    const auto peak = kFields > 2 ? chunk.load(row + 2 * width) : result;
    States<Chunk> states;
    OX_UNROLL
    for (int u = 0; u < chunk.kUnits; ++u) states.at[u] = {result.at[u], total.at[u], peak.at[u]};
    return states;
  }

  template <class Chunk>
  static OX_INLINE void store(Chunk chunk, S* row, int64_t width, const States<Chunk>& states) {
    typename Chunk::Values result, total, peak;
    OX_UNROLL
    for (int u = 0; u < chunk.kUnits; ++u) {
      result.at[u] = states.at[u].result;
      total.at[u] = states.at[u].total;
      peak.at[u] = states.at[u].peak;
    }
    chunk.store(row, result);
    if (kFields > 1) chunk.store(row + width, total);
    if (kFields > 2) chunk.store(row + 2 * width, peak);
  }
};

}  // namespace
}  // namespace ox::cpu::OX_ISA
