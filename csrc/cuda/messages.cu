// Sums into nodes go by rows (see cuda/for_each_row.cuh), and all else by edges.
#include "cuda/for_each_row.cuh"
#include "cuda/kernels.h"
#include "cuda/message_edges.cuh"
#include "cuda/sum_rows.cuh"

namespace ox::cuda {
namespace {

constexpr Index kEntriesPerRank = 16;
constexpr int64_t kMostParts = 2048;

struct RowJob {
  MessagesArgs args;
  Csr csr;
  bool by_source;
};

// Calls `add(ends, gate, value)` for each of a rank's entries.
template <class Tile, class Add>
__device__ __forceinline__ void for_each_entry(const RowJob& job, const MessageLane<Tile>& lane,
                                               Index row, Span entries, Index rank, Index step,
                                               Add add) {
  for (Index first = entries.begin + rank; first < entries.end; first += kLaneEdges * step) {
    typename MessageLane<Tile>::Edges edges;
    OX_UNROLL
    for (int i = 0; i < kLaneEdges; ++i) {
      const Index entry = first + i * step < entries.end ? first + i * step : first;
      const Index neighbour = job.csr.column(entry), edge = job.csr.edge_id(entry);
      edges.at[i] = job.by_source ? Ends{row, neighbour, edge} : Ends{neighbour, row, edge};
    }
    const auto terms = lane.terms(edges);
    OX_UNROLL
    for (int i = 0; i < kLaneEdges; ++i) {
      if (first + i * step < entries.end) add(edges.at[i], terms.gate.at[i], terms.value.at[i]);
    }
  }
}

template <class Tile>
struct CombineRowOp {
  using Job = RowJob;
  using S = typename Tile::Scalar;
  static constexpr int kMinBlocks = 2;

  // It carries its own kind, so that one compiled kernel serves every reduction.
  struct State {
    Combined<S> at[Tile::kUnits];
    Combine kind;  // kNone while it is empty

    __device__ __forceinline__ void reset() { *this = {{}, Combine::kNone}; }

    __device__ __forceinline__ void merge(const State& other) {
      if (kind == Combine::kNone) {
        *this = other;
      } else if (other.kind != Combine::kNone) {
        with_combine(kind, [&](auto own) {
          using Rule = Combiner<decltype(own)::kValue, Math, S, S>;
          OX_UNROLL
          for (int u = 0; u < Tile::kUnits; ++u) at[u] = Rule::merged(at[u], other.at[u]);
        });
      }
    }
  };

  const Job& job;
  const Index row;
  const MessageLane<Tile> lane;

  __device__ CombineRowOp(const Job& given, Index own_row, Index tile)
      : job(given), row(own_row), lane{given.args, tile_start<Tile>(tile, given.args.width)} {}

  __device__ __forceinline__ State reduce(Span entries, bool, Index rank, Index step) const {
    State state{{}, job.args.combine};
    with_combine(state.kind, [&](auto kind) {
      OX_UNROLL
      for (auto& one : state.at) one = Combiner<decltype(kind)::kValue, Math, S, S>::empty();
    });
    const auto add = [&](const Ends& ends, const auto& gate, const auto& value) {
      const Values<Tile> weight = lane.weight(ends.edge);
      with_combine(job.args.combine, [&](auto kind) {
        using Rule = Combiner<decltype(kind)::kValue, Math, S, S>;
        OX_UNROLL
        for (int u = 0; u < Tile::kUnits; ++u) {
          const auto message = Rule::message(weight.at[u], gate.value.at[u], value.value.at[u]);
          state.at[u] = Rule::merged(state.at[u], message);
        }
      });
    };
    for_each_entry(job, lane, row, entries, rank, step, add);
    return state;
  }

  __device__ __forceinline__ void finish(Index count, const State& state) const {
    const MessagesArgs& args = job.args;
    const S divisor = args.combine == Combine::kMean ? count : 1;
    Combined<Values<Tile>> all{};
    with_combine(args.combine, [&](auto kind) {
      using Rule = Combiner<decltype(kind)::kValue, Math, S, S>;
      if (count == 0) return;
      OX_UNROLL
      for (int u = 0; u < Tile::kUnits; ++u) {
        const Combined<S> one = Rule::finished(state.at[u], divisor, static_cast<S>(args.eps));
        all.result.at[u] = one.result;
        all.total.at[u] = one.total;
        all.peak.at[u] = one.peak;
      }
    });
    lane.store(args.out, row, all.result);
    if (fields_of(args.combine) > 1) lane.store(args.stats, row, all.result);
    if (fields_of(args.combine) > 1) lane.store(args.stats, row, all.total, args.width);
    if (fields_of(args.combine) > 2) lane.store(args.stats, row, all.peak, 2 * args.width);
  }
};

template <class Tile>
struct GradientRowOp {
  using Job = RowJob;
  using Lane = MessageLane<Tile>;
  static constexpr int kMinBlocks = 2;

  struct alignas(Tile::kAlignment) State {
    Values<Tile> value, gate;

    __device__ __forceinline__ void reset() { *this = {}; }

    __device__ __forceinline__ void merge(const State& other) {
      Lane::add(value, other.value);
      Lane::add(gate, other.gate);
    }
  };

  const Job& job;
  const Index row;
  const Lane lane;

  __device__ GradientRowOp(const Job& given, Index own_row, Index tile)
      : job(given), row(own_row), lane{given.args, tile_start<Tile>(tile, given.args.width)} {}

  __device__ __forceinline__ State reduce(Span entries, bool, Index rank, Index step) const {
    State state{};
    const auto add = [&](const Ends& ends, const auto& gate, const auto& value) {
      const auto of = lane.gradients(ends, gate, value);
      state.merge({of.value, of.gate});
    };
    for_each_entry(job, lane, row, entries, rank, step, add);
    return state;
  }

  __device__ __forceinline__ void finish(Index, const State& state) const {
    const TermArgs::Arrays &value = job.args.value.grad, &gate = job.args.gate.grad;
    const Matrix of_value = job.by_source ? value.source : value.target;
    const Matrix of_gate = job.by_source ? gate.source : gate.target;
    if (of_value.data) lane.store(of_value, row, state.value);
    if (of_gate.data) lane.store(of_gate, row, state.gate);
  }
};

template <template <class> class RowOp, class Tile>
void run_by_rows(const MessagesArgs& args, bool by_source, Context& context) {
  const RowJob job{args, by_source ? args.by_source : args.by_target, by_source};
  const RowPlan plan(job.csr, tile_count<Tile>(args.width), kEntriesPerRank);
  launch_for_each_row<RowOp<Tile>>(job, plan, context);
}

template <class Tile, bool Backward>
void run_by_edges(const MessagesArgs& args, Context& context) {
  using S = typename Tile::Scalar;
  EdgePlan plan(tile_count<Tile>(args.width));
  const int64_t edges = args.by_target.entries,
                batches = ceil_div<int64_t>(edges, plan.batch_size());
  plan.part_size = ceil_div(batches, min(kMostParts, most_map_partials(args))) * plan.batch_size();
  const int64_t parts = ceil_div<int64_t>(edges, plan.part_size);
  const auto partials = [&](const TermArgs& term) {
    const size_t bytes = parts * term.map_rows * args.width * sizeof(S);
    return term.grad.map.data ? context.scratch(bytes) : nullptr;
  };
  plan.value_partials = partials(args.value);
  plan.gate_partials = partials(args.gate);
  const size_t row_bytes = plan.row_stride(Tile::kWidth) * sizeof(S) + sizeof(Index);
  launch(context, for_each_edge<Tile, Backward>, parts, plan.batch_size() * row_bytes, args, plan);
  const auto sum = [&](const TermArgs& term, const void* from) {
    if (!term.grad.map.data) return;
    sum_rows(term.grad.map.row<S>(0), term.map_rows * args.width, static_cast<const S*>(from),
             parts, context);
  };
  sum(args.value, plan.value_partials);
  sum(args.gate, plan.gate_partials);
}

template <class Tile>
void run(const MessagesArgs& args, Context& context) {
  if (!args.backward) {
    if (args.combine == Combine::kNone) return run_by_edges<Tile, false>(args, context);
    return run_by_rows<CombineRowOp, Tile>(args, false, context);
  }
  const TermArgs::Arrays &value = args.value.grad, &gate = args.gate.grad;
  if (value.target.data || gate.target.data) run_by_rows<GradientRowOp, Tile>(args, false, context);
  if (value.source.data || gate.source.data) run_by_rows<GradientRowOp, Tile>(args, true, context);
  if (wants_edge_gradients(args)) run_by_edges<Tile, true>(args, context);
}

// Whether each head, and each row that is read or written by tiles, starts on four elements.
bool fits_wide_tiles(const MessagesArgs& args) {
  uintptr_t bits = args.width / max<int64_t>(args.heads, 1);
  const auto add = [&](const Matrix& rows, Dtype dtype = Dtype::kFloat32) {
    bits |= reinterpret_cast<uintptr_t>(rows.data) / size_of(dtype) | rows.stride;
  };
  for (const TermArgs* term : {&args.value, &args.gate}) {
    for (const TermArgs::Arrays* arrays : {&term->in, &term->grad}) {
      add(arrays->source);
      add(arrays->target);
      add(arrays->map);
      if (term->edge_kind == EdgeKind::kWide) add(arrays->edge, term->edge_dtype);
    }
  }
  add(args.stats);
  if (args.combine != Combine::kNone || args.heads == 0) add(args.out, args.out_dtype);
  return bits % 4 == 0;
}

}  // namespace

void messages(const MessagesArgs& args, Context& context) {
  if (args.dtype == Dtype::kFloat64) return run<Tile<double, false>>(args, context);
  fits_wide_tiles(args) ? run<Tile<float, true>>(args, context)
                        : run<Tile<float, false>>(args, context);
}

}  // namespace ox::cuda
