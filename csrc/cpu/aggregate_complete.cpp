#include "common/aggregate_complete.h"

#include "cpu/kernels.h"
#include "cpu/reduce_rows.h"
#include "cpu/tile.h"

namespace ox::cpu::OX_ISA {
namespace {

template <class Job>
struct KeepingTotals : Job {
  using Tile = typename Job::Tile;
  using State = typename Job::State;

  State* totals;  // [graphs, tiles]

  OX_INLINE State& total(Index graph, int64_t tile) const {
    return totals[graph * tile_count<Tile>(this->args.width) + tile];
  }

  OX_INLINE void finish(Index graph, Index, int64_t tile, const State& state) const {
    total(graph, tile) = state;
  }

  OX_INLINE void give(Index node, int64_t tile) const {
    const AggregateCompleteArgs& args = this->args;
    const Index graph = args.batch.column(node);
    const int64_t channel = tile_start<Tile>(tile, args.width);
    const State all = total(graph, tile);
    Tile::store(args.out.template row<typename Job::T>(node) + channel,
                this->result(node, args.members.span(graph).size(), channel, all));
  }
};

template <class Job>
void leave_each_node_out(const Job& plain, Context& context) {
  using State = typename Job::State;
  const AggregateCompleteArgs& args = plain.args;
  const int64_t tiles = tile_count<typename Job::Tile>(args.width);
  void* const totals = context.scratch(args.members.rows * tiles * sizeof(State));
  const KeepingTotals<Job> job{plain, static_cast<State*>(totals)};
  reduce_rows(job, args.members, context);
  parallel_spans(args.batch.rows, args.width, context.threads, [&](Span nodes) {
    const auto own = job;
    for (Index node = nodes.begin; node < nodes.end; ++node) {
      for (int64_t tile = 0; tile < tiles; ++tile) own.give(node, tile);
    }
  });
}

void pool_and_broadcast(const AggregateCompleteArgs& args, Context& context) {
  const Matrix pooled{context.scratch(args.members.rows * args.width * size_of(args.dtype)),
                      args.width};
  const auto run = [&](Reduce reduce, const Csr& csr, const Matrix& from, const Matrix& to) {
    aggregate({args.dtype, reduce, args.width, csr, from, to, nullptr, false, nullptr, {}},
              context);
  };
  run(args.reduce, args.members, args.x, pooled);
  run(Reduce::kSum, args.batch, pooled, args.out);
}

}  // namespace

void aggregate_complete(const AggregateCompleteArgs& args, Context& context) {
  if (args.self_pairs) return pool_and_broadcast(args, context);
  validate(args.batch);
  // Up to three running values for each channel: wider tiles would not stay in registers.
  with_tile<4 * kVectorBytes>(args.dtype, args.width, [&](auto tile) {
    with_complete_job<decltype(tile), false>(
        args, [&](const auto& job) { leave_each_node_out(job, context); });
  });
}

}  // namespace ox::cpu::OX_ISA
