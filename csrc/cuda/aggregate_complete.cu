// A row group reduces a light graph and writes its nodes' results in one go. A heavy graph is split
// where its position in `perm` reaches a multiple of `split_size`. The first launch leaves a
// partial result for each split. In the second, each split merges all of its graph's and writes its
// own nodes.
#include "common/aggregate_complete.h"
#include "cuda/kernels.h"
#include "cuda/row_group.cuh"
#include "cuda/tile.cuh"

namespace ox::cuda {
namespace {

constexpr Index kLightNodes = 512, kMinSplitSize = 128, kMaxSplits = 256;
// Narrow stripes spread a few graphs over many blocks.
constexpr int kLanes = 8;

template <class State>
struct GraphPlan : LaneGroups {
  int row_group_bits;  // log2 of the lane groups that share a light graph
  Index split_size, splits;
  State* partials;  // [splits, tiles]

  __device__ bool is_heavy(Span graph) const { return graph.size() > max(kLightNodes, split_size); }

  __device__ Span splits_of(Span graph) const {
    return {ceil_div(graph.begin, split_size), ceil_div(graph.end, split_size)};
  }

  // Returns the nodes of a split. A graph's first split also takes the nodes before it.
  __device__ Span nodes_of(Span graph, Index split) const {
    const Index at = split * split_size;
    return {at - graph.begin < split_size ? graph.begin : at, min(at + split_size, graph.end)};
  }

  // Returns the heavy graph that `split` belongs to, or an empty span.
  __device__ Span graph_of(const AggregateCompleteArgs& args, Index split) const {
    const Csr& perm = args.perm;
    const Span graph =
        perm.span(perm.rows == 1 ? 0 : args.batch.column(perm.column(split * split_size)));
    return is_heavy(graph) && graph.contains(split * split_size) ? graph : Span{};
  }
};

template <bool SelfPairs, class Job>
__device__ __forceinline__ void write_results(const Job& job, const typename Job::State& all,
                                              Index size, Span nodes, Index skip, Index step,
                                              int64_t tile) {
  using Tile = typename Job::Tile;
  const int64_t channel = tile_start<Tile>(tile, job.args.width);
  Values<Tile> values{};
  if constexpr (SelfPairs) values = job.result(0, size, channel, all);
  for (Index at = nodes.begin + skip; at < nodes.end; at += kLoadsInFlight * step) {
    Index ids[kLoadsInFlight];
    OX_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      ids[i] = job.args.perm.column(min(at + i * step, nodes.end - 1));
    }
    OX_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (at + i * step >= nodes.end) return;
      if constexpr (!SelfPairs) values = job.result(ids[i], size, channel, all);
      Tile::store(job.args.out.template row<typename Job::T>(ids[i]) + channel, values);
    }
  }
}

// Left to choose how many blocks fit on a multiprocessor, the compiler spills to fit more.
template <bool SelfPairs, class Job>
__global__ void __launch_bounds__(kBlock, SelfPairs ? 3 : 2)
    reduce_graphs(const Job job, const GraphPlan<typename Job::State> plan, const bool is_second) {
  const Index item = plan.item();
  const int64_t tile = plan.tile();
  const bool is_split = item < plan.splits, active = tile < plan.tiles;
  const Index row_group_size = is_split ? plan.lane_groups() : 1 << plan.row_group_bits;
  const Index rank = plan.lane_group() & (row_group_size - 1);
  Span graph{}, nodes{};
  if (is_split) {
    graph = plan.graph_of(job.args, item);
    if (graph.size() == 0) return;
    nodes = plan.nodes_of(graph, item);
  } else if (const Index row = plan.row(item - plan.splits, plan.row_group_bits);
             row < job.args.perm.rows) {
    graph = job.args.perm.span(row);
    if (!plan.is_heavy(graph)) nodes = graph;
  }

  typename Job::State state;
  state.reset();
  if (active && is_second) {
    merge_partials(state, plan.partials + tile, plan.tiles, plan.splits_of(graph), rank,
                   row_group_size);
  } else if (active) {
    accumulate(job, state, 0, nodes, rank, row_group_size, tile);
  }
  all_reduce_row_group(state, rank, row_group_size, plan.lane_bits);
  if (!active) return;
  if (is_second || !is_split) {
    write_results<SelfPairs>(job, state, graph.size(), nodes, rank, row_group_size, tile);
  } else if (rank == 0) {
    plan.partials[int64_t{item} * plan.tiles + tile] = state;
  }
}

template <bool SelfPairs, class Job>
void run(const Job& job, Context& context) {
  using State = typename Job::State;
  const Index nodes = job.args.perm.entries, graphs = job.args.perm.rows;
  const LaneGroups layout(tile_count<typename Job::Tile>(job.args.width), kLanes);
  const int row_group_bits = ceil_log2(nodes / graphs / (2 * kLoadsInFlight), layout.lane_groups());
  const Index split_size = max(kMinSplitSize, ceil_div(nodes, kMaxSplits));
  const Index splits = nodes > kLightNodes ? ceil_div(nodes, split_size) : 0;
  GraphPlan<State> plan{layout, row_group_bits, split_size, splits, nullptr};
  if (splits > 0) {
    plan.partials = static_cast<State*>(context.scratch(sizeof(State) * splits * plan.tiles));
  }
  const auto start = [&](int64_t items, bool is_second) {
    launch(context, reduce_graphs<SelfPairs, Job>, items * plan.stripes, kBlock * sizeof(State),
           job, plan, is_second);
  };
  start(splits + plan.blocks_for(graphs, row_group_bits), false);
  if (splits > 0) start(splits, true);
}

}  // namespace

void aggregate_complete(const AggregateCompleteArgs& args, Context& context) {
  with_tile(args.dtype, args.width, {args.x, args.out}, [&](auto tile) {
    using Tile = decltype(tile);
    if (args.self_pairs) {
      with_complete_job<Tile, true>(args, [&](const auto& job) { run<true>(job, context); });
    } else {
      with_complete_job<Tile, false>(args, [&](const auto& job) { run<false>(job, context); });
    }
  });
}

}  // namespace ox::cuda
