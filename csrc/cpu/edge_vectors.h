// Edge vectors for a list of edges. Each edge gets its own copy of its source's key and value, with
// its vector added, so the attention kernel itself never meets them. The copies stay in the cache.
#pragma once

#include "cpu/edge_list.h"
#include "cpu/small_product.h"
#include "cpu/validate.h"
#include "cpu/widened.h"

namespace ox::cpu::OX_ISA {

// What the tasks of one pass share.
template <class T>
class EdgeVectorPass {
  using Kind = EdgeVectors::Kind;

 public:
  // Without edge vectors it allocates nothing.
  __attribute__((noinline)) EdgeVectorPass(const AttendEdgesArgs& args, Pass pass, int threads,
                                           int64_t partial_count, Context& context)
      : args(args),
        pass(pass),
        channels(args.heads * args.width),
        columns(args.vectors.kind == Kind::kMapped ? padded(args.vectors.columns) : 0),
        capacity(args.vectors.kind == Kind::kNone
                     ? 0
                     : padded(min(kListLimit, args.by_target.entries + args.loops))),
        buffers(threads, capacity * (2 * channels + columns), context) {
    const EdgeVectors& vectors = args.vectors;
    partial_maps.stride = padded(vectors.map_rows) * channels;
    if (partial_count > 0)
      partial_maps.data = context.scratch(partial_count * partial_maps.stride * sizeof(T));
    if (vectors.kind == Kind::kLookedUp) {
      for (Index edge = 0; edge < args.by_target.entries + args.loops; ++edge) {
        if (largest(vectors.features.row<Index>(edge), vectors.columns) >= vectors.map_rows)
          reject_graph("a row of the edges' table is out of range");
      }
    }
    if (pass != Pass::kBySource || vectors.kind != Kind::kMapped || !vectors.grad_features.data)
      return;
    transposed_map = {context.scratch(channels * columns * sizeof(T)), columns};
    for (Index channel = 0; channel < channels; ++channel) {
      for (Index k = 0; k < columns; ++k)
        transposed_map.row<T>(channel)[k] =
            k < vectors.columns ? vectors.map.row<T>(k)[channel] : 0;
    }
  }

  static Index padded(Index count) { return ceil_div<Index>(count, kProductRows) * kProductRows; }

  const AttendEdgesArgs& args;
  const Pass pass;
  const int64_t channels, columns, capacity;
  const PerThread<T> buffers;
  Matrix transposed_map{};
  Matrix partial_maps{};  // each task's part of grad_map
};

// The copies of one task.
template <class T>
class SourceCopies {
  using Kind = EdgeVectors::Kind;
  static constexpr int L = kNarrow<T>;

 public:
  __attribute__((noinline)) SourceCopies(const EdgeVectorPass<T>& shared, Index task)
      : shared_(shared),
        vectors_(shared.args.vectors),
        channels_(shared.channels),
        keys_{shared.buffers.mine(), channels_},
        values_{keys_.row<T>(shared.capacity), channels_},
        features_{values_.row<T>(shared.capacity), shared.columns},
        grad_map_{shared.partial_maps.data ? shared.partial_maps.template row<T>(task) : nullptr,
                  channels_} {
    if (grad_map_.data) __builtin_memset(grad_map_.data, 0, shared.partial_maps.stride * sizeof(T));
  }

  // Returns the call's arguments, with the copies for the keys and values.
  AttendEdgesArgs args() const {
    AttendEdgesArgs args = shared_.args;
    args.key = keys_;
    args.value = values_;
    return args;
  }

  bool needs_gradients() const { return vectors_.grad_features.data || grad_map_.data; }

  // Makes the copies, and then numbers each edge's source by its copy. The next list starts at
  // `next_entry` of `csr`.
  template <class Edge>
  __attribute__((noinline)) void gather(Edge* edges, Index count, const Csr& csr,
                                        Index next_entry) const {
    const Matrix vectors = keys_, features = vectors_.features, packed = features_;
    const Index columns = vectors_.columns;
    if (vectors_.kind == Kind::kGiven) {
      with_stored_type([&](auto stored) OX_LAMBDA_INLINE {
        for (Index i = 0; i < count; ++i)
          convert_row(vectors.row<T>(i), features.row<decltype(stored)>(edges[i].id), channels_);
      });
    } else if (vectors_.kind == Kind::kLookedUp) {
      __builtin_memset(vectors.data, 0, count * channels_ * sizeof(T));
      for (Index i = 0; i < count; ++i) {
        for_each_table_row(edges[i].id, [&](Index row) OX_LAMBDA_INLINE {
          add_row(vectors.row<T>(i), vectors_.map.row<T>(row));
        });
      }
    } else {
      for (Index i = 0; i < count; ++i)
        copy_features(packed.row<T>(i), features.row<T>(edges[i].id), columns);
      multiply<T>({vectors, packed, 1, vectors_.map, count, columns, channels_, false});
    }
    with_lanes<T>(channels_,
                  [&](auto lanes) { add_sources<lanes>(edges, count, csr, next_entry); });
  }

  // Passes on the gradients of the vectors, which have replaced the copies of the values.
  template <class Edge>
  __attribute__((noinline)) void scatter(const Edge* edges, Index count) const {
    const Matrix grads = values_, grad_features = vectors_.grad_features;
    if (vectors_.kind == Kind::kGiven) {
      with_stored_type([&](auto stored) OX_LAMBDA_INLINE {
        for (Index i = 0; i < count; ++i)
          convert_row(grad_features.row<decltype(stored)>(edges[i].id), grads.row<T>(i), channels_);
      });
    } else if (vectors_.kind == Kind::kLookedUp) {
      for (Index i = 0; i < count; ++i) {
        for_each_table_row(edges[i].id, [&](Index row) OX_LAMBDA_INLINE {
          add_row(grad_map_.row<T>(row), grads.row<T>(i));
        });
      }
    } else {
      if (grad_map_.data) {
        multiply<T>({grad_map_,
                     {features_.data, 1},
                     features_.stride,
                     grads,
                     vectors_.columns,
                     count,
                     channels_,
                     true});
      }
      if (!grad_features.data) return;
      multiply<T>(
          {features_, grads, 1, shared_.transposed_map, count, channels_, features_.stride, false});
      for (Index i = 0; i < count; ++i)
        copy_features(grad_features.row<T>(edges[i].id), features_.row<T>(i), vectors_.columns);
    }
  }

 private:
  // Edges come in no order, and the loops over their features are too short to hide a miss. So this
  // one prefetches the features of the next list, and the rows for the gradients of this one.
  template <int N, class Edge>
  OX_INLINE void add_sources(Edge* edges, Index count, const Csr csr, Index next_entry) const {
    const Matrix features = vectors_.features, grad_features = shared_.pass == Pass::kBySource
                                                                   ? vectors_.grad_features
                                                                   : Matrix{};
    const int64_t size = vectors_.kind == Kind::kGiven    ? size_of(shared_.args.dtype)
                         : vectors_.kind == Kind::kMapped ? sizeof(T)
                                                          : sizeof(Index);
    const int64_t bytes = size * (vectors_.kind == Kind::kGiven ? channels_ : vectors_.columns);
    const auto prefetch = [=](const Matrix& matrix, Index edge) OX_LAMBDA_INLINE {
      const char* const row = static_cast<char*>(matrix.data) + edge * matrix.stride * size;
      for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(row + at, 0, 2);
    };
    const Matrix key = shared_.args.key, value = shared_.args.value, keys = keys_, values = values_;
    const int64_t channels = channels_;
    const bool has_values = shared_.pass != Pass::kByTarget,
               is_dot = shared_.args.score == Score::kDot;
    Index Edge::* const source = shared_.pass == Pass::kBySource ? &Edge::row : &Edge::column;
    for (Index i = 0; i < count; ++i) {
      if (next_entry + i < csr.entries) prefetch(features, csr.edge_id(next_entry + i));
      if (grad_features.data) prefetch(grad_features, edges[i].id);
      const Index node = edges[i].*source, ahead = edges[i + kLookahead].*source;
      for (int64_t at = 0; at < channels; at += N) {
        const auto vector = load<N>(keys.row<T>(i) + at);
        __builtin_prefetch(key.row<T>(ahead) + at);
        write(keys.row<T>(i) + at, load<N>(key.row<T>(node) + at) + vector);
        if (!has_values) continue;
        __builtin_prefetch(value.row<T>(ahead) + at);
        const auto own = load<N>(value.row<T>(node) + at);
        write(values.row<T>(i) + at, is_dot ? own + vector : own);
      }
      edges[i].*source = i;
    }
    for (Index i = count; i < count + kLookahead; ++i) edges[i].*source = 0;
  }

  template <class Body>
  OX_INLINE void for_each_table_row(Index edge, Body body) const {
    for (Index k = 0; k < vectors_.columns; ++k)
      body(min(vectors_.features.row<Index>(edge)[k], vectors_.map_rows - 1));
  }

  OX_INLINE void add_row(T* to, const T* from) const {
    for (int64_t at = 0; at < channels_; at += L) add_to(to + at, load<L>(from + at));
  }

  static OX_INLINE void copy_features(T* to, const T* from, int64_t count) {
    int64_t at = 0;
    for (; at + L <= count; at += L) write(to + at, load<L>(from + at));
    for (; at < count; ++at) to[at] = from[at];
  }

  // Given vectors keep the caller's dtype, since a widened copy would be as large as they are.
  template <class Body>
  OX_INLINE void with_stored_type(Body body) const {
    with_float_type(shared_.args.dtype, [&](auto stored) OX_LAMBDA_INLINE {
      if constexpr (std::is_same_v<Accumulator<decltype(stored)>, T>) body(stored);
    });
  }

  const EdgeVectorPass<T>& shared_;
  const EdgeVectors vectors_;
  const int64_t channels_;
  const Matrix keys_, values_, features_, grad_map_;
};

}  // namespace ox::cpu::OX_ISA
