// The gradients of edge features and of their map, after the pass by target. A block takes a tile
// of edges and channels at a time, and puts the gradients of their vectors in shared memory. Each
// thread then sums into entries that no other thread touches, so the order is fixed.
#pragma once

#include "common/neighbours.h"
#include "common/scores.h"
#include "cuda/edge_vectors.cuh"
#include "cuda/sum_rows.cuh"

namespace ox::cuda {
namespace {

constexpr Index kTileEdges = 32, kTileSlices = kBlock / kTileEdges;
constexpr Index kTileChannels = kTileSlices * kHeadMultiple;
constexpr Index kMostGradientBlocks = 1024;

template <class S>
struct GradientTile {
  S grads[kTileEdges][kTileChannels + 1];  // Padded, so that edges lie in different banks.
  Index edges[kTileEdges];
  bool is_used[kTileEdges];
};

struct EdgeGradientJob {
  AttendEdgesArgs args;  // Its `grad_bias` holds the gradient of each raw score.
  Matrix weights;        // prob * keep, [edges + loops, heads]
  Matrix partials;       // each block's part of grad_map
  HeadLayout one_slice{kHeadMultiple};
};

// Returns the gradient of an edge's vector, for the slice that starts at `channel`.
template <class Score, class T>
__device__ __forceinline__ Slice<T> vector_gradient(const EdgeGradientJob& job, Index target,
                                                    Neighbour source, int64_t channel) {
  using S = Accumulator<T>;
  const AttentionArgs& args = job.args;
  const HeadLayout& layout = job.one_slice;
  const Index head = static_cast<Index>(channel) / static_cast<Index>(args.width);
  const S grad = args.grad_bias.row<S>(source.edge)[head] * static_cast<S>(args.scale);
  const Slice<T> query = layout.load(args.query.row<T>(target) + channel, 0);
  Slice<T> key{}, weight{}, result;
  if constexpr (Score::kWeighted) {  // The dot score's gradient does not depend on the key.
    key = layout.load(args.key.row<T>(source.node) + channel, 0);
    add_scaled(key, S{1}, edge_vector<T>(args.vectors, layout, source.edge, channel, 0));
    weight = layout.load_accumulators<T>(static_cast<const S*>(args.weight) + channel, 0);
  }
  OX_UNROLL
  for (int i = 0; i < kHeadMultiple; ++i) {
    result.at[i] =
        grad *
        Score::gradient(query.at[i], key.at[i], weight.at[i], static_cast<S>(args.slope)).key;
  }
  if constexpr (Score::kVectorInValue) {
    add_scaled(result, job.weights.row<S>(source.edge)[head],
               layout.load(args.grad.row<T>(target) + channel, 0));
  }
  return result;
}

// Adds a tile, whose channels start at `first`, to the gradients of the features and of the map.
template <class S>
__device__ __forceinline__ void add_tile(const EdgeGradientJob& job, const GradientTile<S>& tile,
                                         int64_t first, Index count, bool is_first_tile) {
  const EdgeVectors& vectors = job.args.vectors;
  const Index edge = threadIdx.x % kTileEdges, channel = threadIdx.x % kTileChannels;
  if (vectors.grad_features.data && tile.is_used[edge]) {
    for (Index k = threadIdx.x / kTileEdges; k < vectors.columns; k += kBlock / kTileEdges) {
      S& to = vectors.grad_features.row<S>(tile.edges[edge])[k];
      S sum = first == 0 ? 0 : to;
      for (Index c = 0; c < count; ++c)
        sum += tile.grads[edge][c] * vectors.map.row<S>(k)[first + c];
      to = sum;
    }
  }
  if (!job.partials.data || channel >= count) return;
  for (Index k = threadIdx.x / kTileChannels; k < vectors.map_rows; k += kBlock / kTileChannels) {
    S sum = 0;
    for (Index i = 0; i < kTileEdges; ++i) {
      if (!tile.is_used[i]) continue;
      if (vectors.kind == EdgeVectors::Kind::kMapped) {
        sum += vectors.features.row<S>(tile.edges[i])[k] * tile.grads[i][channel];
        continue;
      }
      for (Index column = 0; column < vectors.columns; ++column) {
        if (vectors.features.row<Index>(tile.edges[i])[column] == k) sum += tile.grads[i][channel];
      }
    }
    S& to = job.partials.row<S>(blockIdx.x)[k * vectors.grad_map.stride + first + channel];
    to = is_first_tile ? sum : to + sum;
  }
}

template <class Score, class T>
__global__ void __launch_bounds__(kBlock, 2)
    edge_vector_gradients(const EdgeGradientJob job, const Index blocks) {
  OX_SHARED_ARRAY(GradientTile<Accumulator<T>>, tile);
  const AttendEdgesArgs& args = job.args;
  const Csr& csr = args.by_target;
  const Index total = csr.entries + args.loops, own = threadIdx.x / kTileSlices;
  const Index offset = threadIdx.x % kTileSlices * kHeadMultiple;
  const int64_t channels = args.heads * args.width;
  for (int64_t start = blockIdx.x * kTileEdges; start < total; start += blocks * kTileEdges) {
    const Index entry = static_cast<Index>(min<int64_t>(start + own, total - 1));
    const bool is_loop = entry >= csr.entries;
    const Index target = is_loop ? entry - csr.entries : csr.row_of(entry);
    const Neighbour source = neighbour_at(csr, args.loops, target, is_loop ? kLoop : entry);
    const bool is_used = start + own < total && !source.is_replaced;
    for (int64_t first = 0; first < channels; first += kTileChannels) {
      const bool has_slice = is_used && first + offset < channels;
      Slice<T> grad{};
      if (has_slice) grad = vector_gradient<Score, T>(job, target, source, first + offset);
      if (args.vectors.kind == EdgeVectors::Kind::kGiven) {
        if (has_slice)
          job.one_slice.store(args.vectors.grad_features.row<T>(source.edge) + first + offset, 0,
                              grad);
        continue;
      }
      OX_UNROLL
      for (int i = 0; i < kHeadMultiple; ++i) tile->grads[own][offset + i] = grad.at[i];
      if (offset == 0) {
        tile->edges[own] = source.edge;
        tile->is_used[own] = is_used;
      }
      __syncthreads();
      add_tile(job, *tile, first, static_cast<Index>(min<int64_t>(kTileChannels, channels - first)),
               start < blocks * kTileEdges);
      __syncthreads();
    }
  }
}

template <class Score, class T>
void launch_edge_vector_gradients(const AttendEdgesArgs& args, Matrix weights, Context& context) {
  using S = Accumulator<T>;
  const EdgeVectors& vectors = args.vectors;
  const Index total = args.by_target.entries + args.loops;
  Index blocks = min(ceil_div(total, kTileEdges), kMostGradientBlocks);
  EdgeGradientJob job{args, weights, {nullptr, vectors.map_rows * args.heads * args.width}};
  if (vectors.grad_map.data) {
    blocks = min(blocks, vectors.most_partial_maps(total));
    job.partials.data = context.scratch(blocks * job.partials.stride * sizeof(S));
  }
  launch(context, edge_vector_gradients<Score, T>, blocks, sizeof(GradientTile<S>), job, blocks);
  if (!vectors.grad_map.data) return;
  sum_rows(vectors.grad_map.row<S>(0), job.partials.stride, job.partials.row<S>(0), blocks,
           context);
}

}  // namespace
}  // namespace ox::cuda
