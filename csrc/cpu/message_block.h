// A few edges on their way through `messages`. Each step takes all of them before the next begins,
// and leaves its rows in the first-level cache. So each step is a tight loop that is compiled once,
// whichever steps a call needs, and short rows cost no more than long ones.
#pragma once

#include "common/messages.h"
#include "cpu/chunks.h"
#include "cpu/exp.h"

namespace ox::cpu::OX_ISA {
namespace {

constexpr int kBlockEdges = 2 * kProductRows;

struct BlockEdges {
  int count = 0;
  Index source[kBlockEdges], target[kBlockEdges], edge[kBlockEdges];
  Index slot[kBlockEdges];       // the row that takes each edge's part of a sum
  int32_t resumes[kBlockEdges];  // -1 if earlier edges have gone into that row, or else 0
};

template <class Body>
OX_INLINE void with_short_type(Dtype dtype, Body body) {
  dtype == Dtype::kFloat16 ? body(Float16{}) : body(BFloat16{});
}

// Moves rows between a block and arrays that have a row for each edge.
template <class S>
struct EdgeRows {
  static constexpr int kLanes = kLanesOf<S>;

  OX_STEP static void gather(const BlockEdges& edges, Padded<S> to, Matrix from, Dtype dtype,
                             int64_t width) {
    const int count = edges.count;
    if (size_of(dtype) > 2) {
      return for_each_chunk<S>(width, [&](auto chunk) {
        for (int i = 0; i < count; ++i)
          chunk.put(to.row(i), chunk.load(from.row<S>(edges.edge[i])));
      });
    }
    if constexpr (sizeof(S) == 4) {
      with_short_type(dtype, [&](auto stored) {
        using T = decltype(stored);
        for (int i = 0; i < count; ++i) {
          for (int64_t c = 0; c < width; c += kLanes) {
            write(to.row(i) + c, widen(from.row<T>(edges.edge[i]) + c, width - c));
          }
        }
      });
    }
  }

  OX_STEP static void scatter(const BlockEdges& edges, Matrix to, Dtype dtype, Padded<S> from,
                              int64_t width) {
    const int count = edges.count;
    if (size_of(dtype) > 2) {
      return for_each_chunk<S>(width, [&](auto chunk) {
        for (int i = 0; i < count; ++i)
          chunk.store(to.row<S>(edges.edge[i]), chunk.get(from.row(i)));
      });
    }
    if constexpr (sizeof(S) == 4) {
      with_short_type(dtype, [&](auto stored) {
        using T = decltype(stored);
        for (int i = 0; i < count; ++i) {
          for (int64_t c = 0; c < width; c += kLanes) {
            narrow(to.row<T>(edges.edge[i]) + c, read<Register<S>>(from.row(i) + c), width - c);
          }
        }
      });
    }
  }

  // Copies each head's value to its channels. It writes up to a vector past the last row.
  OX_STEP static void spread(const BlockEdges& edges, Padded<S> to, Matrix from, int64_t heads,
                             int64_t width) {
    const int64_t channels = width / heads;
    for (int i = 0, count = edges.count; i < count; ++i) {
      const S* const values = from.row<S>(edges.edge[i]);
      S* head = to.row(i);
      for (int64_t h = 0; h < heads; ++h, head += channels) {
        const Register<S> value = values[h] - Register<S>{};
        write(head, value);
        for (int64_t c = kLanes; c < channels; c += kLanes) write(head + c, value);
      }
    }
  }

  OX_STEP static void sum_heads(const BlockEdges& edges, Matrix to, Padded<S> from, int64_t heads,
                                int64_t width) {
    const int64_t channels = width / heads, whole = (channels - 1) / kLanes * kLanes;
    for (int i = 0, count = edges.count; i < count; ++i) {
      S* const sums = to.row<S>(edges.edge[i]);
      const S* head = from.row(i);
      for (int64_t h = 0; h < heads; ++h, head += channels) {
        Register<S> sum = read_first(head + whole, channels - whole);
        for (int64_t c = 0; c < whole; c += kLanes) sum += read<Register<S>>(head + c);
        sums[h] = sum_of_lanes<S, kLanes>(sum);
      }
    }
  }

 private:
  template <class T>
  static OX_INLINE Register<S> widen(const T* from, int64_t left) {
    if (left >= kLanes) return Codec<T, kLanes>::load(from);
    T last[kLanes] = {};
    __builtin_memcpy(last, from, left * sizeof(T));
    return Codec<T, kLanes>::load(last);
  }

  template <class T>
  static OX_INLINE void narrow(T* to, Register<S> values, int64_t left) {
    if (left >= kLanes) return Codec<T, kLanes>::store(to, values);
    T last[kLanes];
    Codec<T, kLanes>::store(last, values);
    __builtin_memcpy(to, last, left * sizeof(T));
  }
};

// One term of a block's messages.
template <class S>
struct BlockTerm {
  static constexpr int kLanes = kLanesOf<S>;

  const TermArgs* args;
  int64_t width;
  Padded<S> map, transposed_map;  // copies that all threads share
  Padded<S> features, grad_features;
  Padded<S> values;       // Going backward, the gradient before the activation takes their place.
  Padded<S> derivatives;  // null for the identity

  // `has_features` if another term has gathered them.
  OX_INLINE void evaluate(const BlockEdges& edges, bool has_features) const {
    const TermArgs& term = *args;
    if (term.edge_kind == EdgeKind::kWide) {
      EdgeRows<S>::gather(edges, values, term.in.edge, term.edge_dtype, width);
    } else if (term.edge_kind == EdgeKind::kMapped) {
      if (!has_features) {
        EdgeRows<S>::gather(edges, features, term.in.edge, term.edge_dtype, term.features);
      }
      multiply<false, S>(values, {features.data, features.stride, 1}, map, edges.count,
                         term.features, width);
    } else if (term.edge_kind == EdgeKind::kTable) {
      look_up(edges);
    }
    using A = Activation;
    if (term.activation == A::kRelu) return add_ends<A::kRelu>(edges);
    if (term.in.source.data || term.in.target.data || term.edge_kind == EdgeKind::kAbsent) {
      add_ends<A::kIdentity>(edges);
    }
    switch (term.activation) {
      case A::kLeakyRelu: return activate<A::kLeakyRelu>(edges.count);
      case A::kElu: return activate<A::kElu>(edges.count);
      case A::kGelu: return activate<A::kGelu>(edges.count);
      case A::kSilu: return activate<A::kSilu>(edges.count);
      case A::kTanh: return activate<A::kTanh>(edges.count);
      case A::kSigmoid: return activate<A::kSigmoid>(edges.count);
      case A::kSoftplus: return activate<A::kSoftplus>(edges.count);
      default: return;
    }
  }

  // Adds the block's part of the gradient of the map.
  OX_STEP void add_map_gradient(const BlockEdges& edges, Padded<S> to) const {
    const TermArgs term = *args;
    if (term.edge_kind == EdgeKind::kMapped) {
      return multiply<true, S>(to, {features.data, 1, features.stride}, values, term.features,
                               edges.count, width);
    }
    for_each_chunk<S>(width, [&, from = values, count = edges.count](auto chunk) {
      for (int i = 0; i < count; ++i) {
        for (Index k = 0; k < term.features; ++k) {
          S* const row = to.row(term.table_row(edges.edge[i], k));
          auto sum = chunk.get(row);
          chunk.add(sum, chunk.get(from.row(i)));
          chunk.put(row, sum);
        }
      }
    });
  }

  // Returns the gradient of the edges' features. It may overwrite `values`.
  OX_INLINE Padded<S> edge_gradient(int count, const BlockTerm* sharer) const {
    if (args->edge_kind == EdgeKind::kMapped) {
      multiply<false, S>(grad_features, {values.data, values.stride, 1}, transposed_map, count,
                         width, args->features);
      if (sharer) {
        multiply<true, S>(grad_features, {sharer->values.data, values.stride, 1},
                          sharer->transposed_map, count, width, args->features);
      }
      return grad_features;
    }
    for (int64_t i = 0; sharer && i < count * values.stride; i += kLanes) {
      write(values.data + i,
            read<Register<S>>(values.data + i) + read<Register<S>>(sharer->values.data + i));
    }
    return values;
  }

 private:
  OX_STEP void look_up(const BlockEdges& edges) const {
    const TermArgs term = *args;
    for_each_chunk<S>(width, [&, to = values, count = edges.count](auto chunk) {
      for (int i = 0; i < count; ++i) {
        auto sum = chunk.filled(0);
        for (Index k = 0; k < term.features; ++k) {
          chunk.add(sum, chunk.load(term.in.map.row<S>(term.table_row(edges.edge[i], k))));
        }
        chunk.put(to.row(i), sum);
      }
    });
  }

  template <Activation Kind>
  OX_STEP void add_ends(const BlockEdges& edges) const {
    const Matrix source = args->in.source, target = args->in.target;
    const bool has_edge = args->edge_kind != EdgeKind::kAbsent;
    const Padded<S> to = values, slopes = derivatives;
    for_each_chunk<S>(width, [&, count = edges.count](auto chunk) {
      for (int i = 0; i < count; ++i) {
        auto z = has_edge ? chunk.get(to.row(i)) : chunk.filled(0), derivative = z;
        if (source.data) chunk.add(z, chunk.load(source.row<S>(edges.source[i])));
        if (target.data) chunk.add(z, chunk.load(target.row<S>(edges.target[i])));
        OX_UNROLL
        for (int u = 0; u < chunk.kUnits; ++u) {
          const auto both = activated_term<Kind, Math>(z.at[u], S{0});
          z.at[u] = both.value;
          derivative.at[u] = both.derivative;
        }
        chunk.put(to.row(i), z);
        if (Kind != Activation::kIdentity && slopes.data) chunk.put(slopes.row(i), derivative);
      }
    });
  }

  // Every pass runs this one copy, and so rounds alike.
  template <Activation Kind>
  OX_STEP void activate(int count) const {
    const S slope = static_cast<S>(args->slope);
    S *const to = values.data, *const slopes = derivatives.data;
    const int64_t size = count * values.stride;
    // The exponential has a loop of its own, since short chains of arithmetic overlap better.
    constexpr bool kIsStaged = Kind == Activation::kSigmoid || Kind == Activation::kSoftplus;
    for (int64_t i = 0; kIsStaged && i < size; i += kLanes) {
      write(slopes + i, exp_of(-magnitude(read<Register<S>>(to + i))));
    }
    for (int64_t i = 0; i < size; i += kLanes) {
      const Register<S> z = read<Register<S>>(to + i), small = read<Register<S>>(slopes + i);
      const auto both = Kind == Activation::kSigmoid    ? sigmoid(z, small)
                        : Kind == Activation::kSoftplus ? softplus<S>(z, small)
                                                        : activated_term<Kind, Math>(z, slope);
      write(to + i, both.value);
      write(slopes + i, both.derivative);
    }
  }
};

}  // namespace
}  // namespace ox::cpu::OX_ISA
