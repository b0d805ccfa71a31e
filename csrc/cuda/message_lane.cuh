// One lane's tile of channels, of a few edges' messages. See common/messages.h.
#pragma once

#include "common/messages.h"
#include "cuda/math.cuh"
#include "cuda/tile.cuh"
#include "cuda/warp.cuh"

namespace ox::cuda {
namespace {

// Edges that a lane takes together. Their loads overlap, and they share each load of a map.
constexpr int kLaneEdges = 2;

struct Ends {
  Index source, target, edge;
};

// Every pass calls this one copy, and so rounds alike.
template <class S>
__device__ __attribute__((noinline)) Activated<S> smoothly_activated(Activation kind, S z) {
  using A = Activation;
  switch (kind) {
    case A::kElu: return activated_term<A::kElu, Math>(z, S{});
    case A::kGelu: return activated_term<A::kGelu, Math>(z, S{});
    case A::kSilu: return activated_term<A::kSilu, Math>(z, S{});
    case A::kTanh: return activated_term<A::kTanh, Math>(z, S{});
    case A::kSigmoid: return activated_term<A::kSigmoid, Math>(z, S{});
    default: return activated_term<A::kSoftplus, Math>(z, S{});
  }
}

template <class Tile>
struct MessageLane {
  using S = typename Tile::Scalar;
  using V = Values<Tile>;
  using Edges = Pack<Ends, kLaneEdges>;
  static constexpr int kUnits = Tile::kUnits;

  struct Terms {
    Pack<Activated<V>, kLaneEdges> value, gate;
  };

  const MessagesArgs& args;
  const int64_t channel;

  __device__ __forceinline__ Terms terms(const Edges& edges) const {
    Terms both;
    both.value = term(args.value, edges);
    if (args.is_gated) {
      both.gate = term(args.gate, edges);
    } else {
      OX_UNROLL
      for (int i = 0; i < kLaneEdges; ++i) {
        both.gate.at[i] = {is_own_score() ? both.value.at[i].value : filled(1), filled(1)};
      }
    }
    return both;
  }

  __device__ __forceinline__ V weight(Index edge) const {
    return args.weight.data ? by_head(args.weight, edge) : filled(1);
  }

  // Those of the gate and the value are from before their activations.
  __device__ __forceinline__ MessageGradients<V> gradients(const Ends& ends,
                                                           const Activated<V>& gate,
                                                           const Activated<V>& value) const {
    V grad;
    if (args.combine != Combine::kNone) {
      grad = load(args.out, ends.target);
    } else {
      grad = args.heads ? by_head(args.out, ends.edge) : load(args.out, args.out_dtype, ends.edge);
    }
    if (args.combine == Combine::kMean) {
      grad = scaled(grad, S{1} / args.by_target.span(ends.target).size());
    }
    const V weights = weight(ends.edge);
    MessageGradients<V> of;
    with_combine(args.combine, [&](auto kind) {
      constexpr Combine kKind = decltype(kind)::kValue;
      Combined<V> all{};
      if (fields_of(kKind) > 1) all.result = load(args.stats, ends.target);
      if (fields_of(kKind) > 1) all.total = load(args.stats, ends.target, args.width);
      if (fields_of(kKind) > 2) all.peak = load(args.stats, ends.target, 2 * args.width);
      OX_UNROLL
      for (int u = 0; u < kUnits; ++u) {
        const auto one = Combiner<kKind, Math, S, S>::gradients(
            weights.at[u], gate.value.at[u], value.value.at[u], grad.at[u],
            {all.result.at[u], all.total.at[u], all.peak.at[u]});
        const bool adds_gate = kKind == Combine::kSoftmax && !args.is_gated;
        of.weight.at[u] = one.weight;
        of.gate.at[u] = one.gate * gate.derivative.at[u];
        of.value.at[u] = (adds_gate ? one.value + one.gate : one.value) * value.derivative.at[u];
      }
    });
    return of;
  }

  __device__ __forceinline__ void store(const Matrix& rows, Index row, const V& values,
                                        int64_t offset = 0) const {
    Tile::store(rows.row<S>(row) + offset + channel, values);
  }

  __device__ __forceinline__ void store(const Matrix& rows, Dtype dtype, Index row,
                                        const V& values) const {
    if constexpr (sizeof(S) == 4) {
      if (dtype == Dtype::kFloat16) return store_short(rows.row<Float16>(row) + channel, values);
      if (dtype == Dtype::kBFloat16) return store_short(rows.row<BFloat16>(row) + channel, values);
    }
    store(rows, row, values);
  }

  static __device__ __forceinline__ V filled(S value) {
    V values;
    OX_UNROLL
    for (int u = 0; u < kUnits; ++u) values.at[u] = value;
    return values;
  }

  static __device__ __forceinline__ void add(V& to, const V& values) {
    OX_UNROLL
    for (int u = 0; u < kUnits; ++u) to.at[u] += values.at[u];
  }

 private:
  using ShortWord = std::conditional_t<kUnits == 4, uint64_t, uint16_t>;

  __device__ bool is_own_score() const { return args.combine == Combine::kSoftmax; }

  __device__ __forceinline__ V load(const Matrix& rows, Index row, int64_t offset = 0) const {
    return Tile::load(rows.row<S>(row) + offset + channel);
  }

  __device__ __forceinline__ V load(const Matrix& rows, Dtype dtype, Index row) const {
    if constexpr (sizeof(S) == 4) {
      if (dtype == Dtype::kFloat16) return load_short(rows.row<Float16>(row) + channel);
      if (dtype == Dtype::kBFloat16) return load_short(rows.row<BFloat16>(row) + channel);
    }
    return load(rows, row);
  }

  template <class T>
  static __device__ __forceinline__ V load_short(const T* from) {
    const ShortWord word = *reinterpret_cast<const ShortWord*>(from);
    V values;
    OX_UNROLL
    for (int u = 0; u < kUnits; ++u) values.at[u] = widen(T{static_cast<uint16_t>(word >> 16 * u)});
    return values;
  }

  template <class T>
  static __device__ __forceinline__ void store_short(T* to, const V& values) {
    ShortWord word = 0;
    OX_UNROLL
    for (int u = 0; u < kUnits; ++u) word |= ShortWord{narrow<T>(values.at[u]).bits} << 16 * u;
    *reinterpret_cast<ShortWord*>(to) = word;
  }

  // A tile lies within one head.
  __device__ __forceinline__ V by_head(const Matrix& rows, Index edge) const {
    const Index head_width = static_cast<Index>(args.width) / static_cast<Index>(args.heads);
    return filled(rows.row<S>(edge)[static_cast<Index>(channel) / head_width]);
  }

  __device__ __forceinline__ Pack<Activated<V>, kLaneEdges> term(const TermArgs& term,
                                                                 const Edges& edges) const {
    V sums[kLaneEdges] = {};
    if (term.edge_kind == EdgeKind::kMapped) {
      for (Index k = 0; k < term.features; ++k) {
        const V map = load(term.in.map, k);
        OX_UNROLL
        for (int i = 0; i < kLaneEdges; ++i) {
          const S feature = term.in.edge.row<S>(edges.at[i].edge)[k];
          OX_UNROLL
          for (int u = 0; u < kUnits; ++u) sums[i].at[u] = fma(feature, map.at[u], sums[i].at[u]);
        }
      }
    } else if (term.edge_kind == EdgeKind::kTable) {
      OX_NO_UNROLL
      for (Index k = 0; k < term.features; ++k) {
        OX_UNROLL
        for (int i = 0; i < kLaneEdges; ++i) {
          add(sums[i], load(term.in.map, term.table_row(edges.at[i].edge, k)));
        }
      }
    }
    OX_UNROLL
    for (int i = 0; i < kLaneEdges; ++i) {
      const Ends& ends = edges.at[i];
      if (term.edge_kind == EdgeKind::kWide)
        sums[i] = load(term.in.edge, term.edge_dtype, ends.edge);
      if (term.in.source.data) add(sums[i], load(term.in.source, ends.source));
      if (term.in.target.data) add(sums[i], load(term.in.target, ends.target));
    }
    Pack<Activated<V>, kLaneEdges> results;
    OX_UNROLL
    for (int i = 0; i < kLaneEdges; ++i) {
      OX_UNROLL
      for (int u = 0; u < kUnits; ++u) {
        const Activated<S> both = activated(term, sums[i].at[u]);
        results.at[i].value.at[u] = both.value;
        results.at[i].derivative.at[u] = both.derivative;
      }
    }
    return results;
  }

  static __device__ __forceinline__ Activated<S> activated(const TermArgs& term, S z) {
    using A = Activation;
    if (is_smooth(term.activation)) return smoothly_activated(term.activation, z);
    if (term.activation == A::kRelu) return activated_term<A::kRelu, Math>(z, S{});
    const S slope = term.activation == A::kIdentity ? 1 : static_cast<S>(term.slope);
    return activated_term<A::kLeakyRelu, Math>(z, slope);
  }
};

}  // namespace
}  // namespace ox::cuda
