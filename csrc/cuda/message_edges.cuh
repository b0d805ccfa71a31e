// The results of `messages` that belong to no node. A block takes a part of the edges, in batches,
// and a stripe of their channels at a time. It leaves the stripe in shared memory, where its
// threads take sums over the channels, and sums over the edges for the block's own partial gradient
// of each map.
#pragma once

#include "cuda/message_lane.cuh"
#include "cuda/row_group.cuh"

namespace ox::cuda {
namespace {

struct EdgePlan : LaneGroups {
  Index part_size = 0;
  void *value_partials = nullptr, *gate_partials = nullptr;  // [parts, map rows, width]

  explicit EdgePlan(int64_t row_tiles) : LaneGroups(row_tiles, kWarp) {}

  OX_INLINE Index batch_size() const { return lane_groups() * kLaneEdges; }
  // One more than a stripe, so that a column's elements lie in different banks.
  OX_INLINE Index row_stride(int tile_width) const { return (tile_width << lane_bits) + 1; }
};

// One stripe of one batch. The whole block must call each of its functions.
template <class Tile>
struct SharedStripe {
  using S = typename Tile::Scalar;

  const MessagesArgs& args;
  S* const rows;
  const Index* const edges;
  const Index stride, count;
  const Span channels;

  // `own` is where this lane's first tile goes, or null.
  __device__ __forceinline__ void fill(S* own, const Pack<Values<Tile>, kLaneEdges>& tiles) const {
    __syncthreads();
    OX_UNROLL
    for (int i = 0; i < kLaneEdges; ++i) {
      OX_UNROLL
      for (int u = 0; u < Tile::kUnits; ++u) {
        if (own) own[i * stride + u] = tiles.at[i].at[u];
      }
    }
    __syncthreads();
  }

  __device__ __forceinline__ void add_to_heads(const Matrix& to) const {
    const Index width = static_cast<Index>(args.width) / static_cast<Index>(args.heads);
    const Index first = channels.begin / width, heads = (channels.end - 1) / width + 1 - first;
    for (Index item = threadIdx.x; item < count * heads; item += kBlock) {
      const Index i = item % count, head = first + item / count, begin = head * width;
      S* const result = to.row<S>(edges[i]) + head;
      S sum = begin < channels.begin ? *result : 0;
      for (Index c = max(begin, channels.begin); c < min(begin + width, channels.end); ++c) {
        sum += rows[i * stride + c - channels.begin];
      }
      *result = sum;
    }
  }

  __device__ __forceinline__ void add_to_features(const TermArgs& term, const Matrix& to,
                                                  bool is_first) const {
    const Index i = threadIdx.x % min<Index>(count, kBlock), step = max<Index>(kBlock / count, 1);
    const Index first = threadIdx.x / count;
    for (Index edge = i; edge < count && first < step; edge += kBlock) {
      for (Index k = first; k < term.features; k += step) {
        const S* const map = term.in.map.row<S>(k) + channels.begin;
        S* const result = to.row<S>(edges[edge]) + k;
        S sum = is_first && channels.begin == 0 ? 0 : *result;
        for (Index c = 0; c < channels.size(); ++c) sum += rows[edge * stride + c] * map[c];
        *result = sum;
      }
    }
  }

  // A thread has one channel, of every `step`-th row of the map.
  __device__ __forceinline__ void add_to_map(const TermArgs& term, S* partial) const {
    const Index c = threadIdx.x % channels.size(), first = threadIdx.x / channels.size();
    const Index step = kBlock / channels.size();
    if (first >= step) return;
    partial += channels.begin + c;
    if (term.edge_kind == EdgeKind::kMapped) {
      for (Index k = first; k < term.features; k += step) {
        S sum = 0;
        for (Index i = 0; i < count; ++i) {
          sum += term.in.edge.row<S>(edges[i])[k] * rows[i * stride + c];
        }
        partial[k * args.width] += sum;
      }
      return;
    }
    for (Index i = 0; i < count; ++i) {
      OX_NO_UNROLL
      for (Index k = 0; k < term.features; ++k) {
        const Index row = term.table_row(edges[i], k);
        if (row % step == first) partial[row * args.width] += rows[i * stride + c];
      }
    }
  }
};

// Returns this block's partial gradient of a term's map, set to zero.
template <class S>
__device__ __forceinline__ S* cleared_partial(void* partials, const TermArgs& term, int64_t width) {
  if (!partials) return nullptr;
  const int64_t size = term.map_rows * width;
  S* const own = static_cast<S*>(partials) + blockIdx.x * size;
  for (int64_t i = threadIdx.x; i < size; i += kBlock) own[i] = 0;
  return own;
}

template <class Tile, bool Backward>
__global__ void __launch_bounds__(kBlock, 1)
    for_each_edge(const MessagesArgs args, const EdgePlan plan) {
  using S = typename Tile::Scalar;
  using Lane = MessageLane<Tile>;
  OX_SHARED_ARRAY(S, rows);
  const Csr& csr = args.by_target;
  const Index stride = plan.row_stride(Tile::kWidth), first = plan.lane_group() * kLaneEdges;
  const Index offset = (threadIdx.x & ((1 << plan.lane_bits) - 1)) * Tile::kWidth;
  Index* const edge_numbers = reinterpret_cast<Index*>(rows + plan.batch_size() * stride);
  S* const value_partial = cleared_partial<S>(plan.value_partials, args.value, args.width);
  S* const gate_partial = cleared_partial<S>(plan.gate_partials, args.gate, args.width);

  const Index begin = blockIdx.x * plan.part_size, end = min(begin + plan.part_size, csr.entries);
  Index row = warp_row_of(csr, begin);
  for (Index batch = begin; batch < end; batch += plan.batch_size()) {
    const Index count = min(plan.batch_size(), end - batch);
    typename Lane::Edges edges;
    __syncthreads();
    OX_UNROLL
    for (int i = 0; i < kLaneEdges; ++i) {
      const Index entry = batch + min(first + i, count - 1);
      row = csr.row_of(entry, row);
      edges.at[i] = {csr.column(entry), row, csr.edge_id(entry)};
      if (offset == 0) edge_numbers[first + i] = edges.at[i].edge;
    }
    for (Index start = 0; start < args.width; start += stride - 1) {
      const Span channels{start, min(start + stride - 1, static_cast<Index>(args.width))};
      const SharedStripe<Tile> stripe{args, rows, edge_numbers, stride, count, channels};
      const bool active = offset < channels.size();
      const Lane lane{args, start + (active ? offset : 0)};
      S* const own = active ? rows + first * stride + offset : nullptr;
      const auto terms = lane.terms(edges);
      const auto store = [&](const Matrix& to, Dtype dtype, const auto& tiles) {
        OX_UNROLL
        for (int i = 0; i < kLaneEdges; ++i) {
          if (active && first + i < count) lane.store(to, dtype, edges.at[i].edge, tiles.at[i]);
        }
      };

      Pack<Values<Tile>, kLaneEdges> of_value, of_gate, of_weight;
      if constexpr (!Backward) {
        OX_UNROLL
        for (int i = 0; i < kLaneEdges; ++i) {
          OX_UNROLL
          for (int u = 0; u < Tile::kUnits; ++u) {
            of_value.at[i].at[u] = terms.gate.at[i].value.at[u] * terms.value.at[i].value.at[u];
          }
        }
        if (args.heads) {
          stripe.fill(own, of_value);
          stripe.add_to_heads(args.out);
        } else {
          store(args.out, args.out_dtype, of_value);
        }
      } else {
        OX_UNROLL
        for (int i = 0; i < kLaneEdges; ++i) {
          const auto of = lane.gradients(edges.at[i], terms.gate.at[i], terms.value.at[i]);
          of_value.at[i] = of.value;
          of_gate.at[i] = of.gate;
          of_weight.at[i] = of.weight;
          const bool is_shared = args.shares_edge && args.value.edge_kind == EdgeKind::kWide;
          if (is_shared) Lane::add(of_value.at[i], of.gate);
        }
        const auto add_term = [&](const TermArgs& term, const auto& tiles, const Matrix& of_edge,
                                  bool is_first, S* partial) {
          if (term.edge_kind == EdgeKind::kWide) {
            if (term.grad.edge.data) store(term.grad.edge, term.edge_dtype, tiles);
          } else if (of_edge.data || partial) {
            stripe.fill(own, tiles);
            if (of_edge.data) stripe.add_to_features(term, of_edge, is_first);
            if (partial) stripe.add_to_map(term, partial);
          }
        };
        const Matrix of_gate_edge = args.shares_edge ? args.value.grad.edge : args.gate.grad.edge;
        add_term(args.value, of_value, args.value.grad.edge, true, value_partial);
        add_term(args.gate, of_gate, of_gate_edge, !args.shares_edge, gate_partial);
        if (args.grad_weight.data) {
          stripe.fill(own, of_weight);
          stripe.add_to_heads(args.grad_weight);
        }
      }
    }
  }
}

}  // namespace
}  // namespace ox::cuda
