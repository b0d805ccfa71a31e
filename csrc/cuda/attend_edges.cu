// Attention over edges. A lane group takes each head of a row, and longer rows get more of them.
// See cuda/for_each_row.cuh.
#include "common/neighbours.h"
#include "cuda/edge_vector_gradients.cuh"
#include "cuda/for_each_row.cuh"
#include "cuda/kernels.h"
#include "cuda/row_worker.cuh"

namespace ox::cuda {
namespace {

// The entries of a row of mean length that each rank of its row group takes.
constexpr Index kEntriesPerLaneGroup = 8;

template <class AttentionPass>
class AttendRowOp {
  using S = typename AttentionPass::S;
  // As much work in flight as fits, without spills, in the registers that kMinBlocks leaves.
  static constexpr int kBatch =
      AttentionPass::kHighOccupancy && AttentionPass::Score::kOneChannel ? 2 : 1;
  static constexpr bool kPrefetchesIndices =
      AttentionPass::kForward || AttentionPass::Score::kOneChannel;

 public:
  using State = typename AttentionPass::State;
  static constexpr int kMinBlocks = !AttentionPass::kHighOccupancy ? 1
                                    : AttentionPass::kForward      ? 4
                                                                   : 3;

  struct Job {
    AttentionPass pass;
    Csr csr;
    Index loops;
  };

  // Lanes past the last head shadow it, because the whole warp shuffles together.
  __device__ __forceinline__ AttendRowOp(const Job& job, Index row, Index lane)
      : job_(job),
        row_(row),
        worker_(job.pass, row, min(lane >> job.pass.layout.lane_bits, job.pass.parts() - 1)) {}

  __device__ __forceinline__ State reduce(Span entries, bool ends_row, Index rank,
                                          Index row_group_size) const {
    const AttentionPass& pass = job_.pass;
    const Matrix &bias = pass.args.bias, &grad_bias = pass.args.grad_bias;
    const Index head = worker_.head();
    // The row's own loop counts as one more entry.
    const Index end = entries.end + (ends_row && row_ < job_.loops);
    const auto neighbours_from = [&](Index first) {
      Pack<Neighbour, kBatch> neighbours{};  // Past the end, node 0 stands in.
      OX_UNROLL
      for (Index i = 0, entry = first; i < kBatch; ++i, entry += row_group_size) {
        if (entry >= end) continue;
        const Index listed = entry < entries.end ? entry : kLoop;
        neighbours.at[i] = neighbour_at(job_.csr, job_.loops, row_, listed);
      }
      return neighbours;
    };

    State state;
    state.reset();
    Index first = entries.begin + rank;
    auto next = neighbours_from(first);
    for (; __any_sync(kWholeWarp, first < end); first += kBatch * row_group_size) {
      if constexpr (!kPrefetchesIndices) next = neighbours_from(first);
      const auto neighbours = next;
      if constexpr (kPrefetchesIndices) next = neighbours_from(first + kBatch * row_group_size);
      Pack<Pair<typename AttentionPass::Stored>, kBatch> pairs;
      OX_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const Neighbour& neighbour = neighbours.at[i];
        const bool active = first + i * row_group_size < end && !neighbour.is_replaced;
        pairs.at[i] = {pass.neighbour(neighbour.node, head),
                       active && bias.data ? bias.row<S>(neighbour.edge)[head] : 0,
                       pass.keep(neighbour.edge, 0, head), active, neighbour.edge};
      }
      const auto grads = worker_.visit(state, pairs);
      if (AttentionPass::kPass == Pass::kByTarget && grad_bias.data && worker_.is_first_lane()) {
        OX_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          if (pairs.at[i].active) grad_bias.row<S>(neighbours.at[i].edge)[head] = grads.at[i];
        }
      }
    }
    return state;
  }

  __device__ __forceinline__ void finish(Index, const State& state) const { worker_.finish(state); }

 private:
  const Job& job_;
  const Index row_;
  const RowWorker<AttentionPass> worker_;
};

template <class AttentionPass>
void run(const AttentionPass& pass, const AttendEdgesArgs& args, Context& context) {
  const Csr& csr = AttentionPass::kRowIsTarget ? args.by_target : args.by_source;
  const RowPlan plan(csr, int64_t{pass.parts()} << pass.layout.lane_bits, kEntriesPerLaneGroup);
  launch_for_each_row<AttendRowOp<AttentionPass>>({pass, csr, args.loops}, plan, context);
}

template <class Score, class T>
void run_with_vectors(AttendEdgesArgs args, Context& context) {
  const size_t edges = size_t{args.by_target.entries} + args.loops;
  const auto per_edge = [&] {
    return Matrix{context.scratch(edges * args.heads * sizeof(Accumulator<T>)), args.heads};
  };
  const bool needs_gradients = args.vectors.grad_features.data || args.vectors.grad_map.data;
  if (needs_gradients && !args.grad_bias.data) args.grad_bias = per_edge();
  const Matrix weights = needs_gradients && Score::kVectorInValue ? per_edge() : Matrix{};
  const auto body = [&](auto pass) {
    pass.weights = weights;
    run(pass, args, context);
  };
  // In double, the striped kernels serve every width, which shortens the build.
  if (args.width > kStripe) {
    for_each_typed_pass<WithEdgeVectors<Score>, T, true>(args, context, body);
  } else {
    for_each_typed_pass<WithEdgeVectors<Score>, T, sizeof(T) == 8>(args, context, body);
  }
  if (needs_gradients) launch_edge_vector_gradients<Score, T>(args, weights, context);
}

}  // namespace

void attend_edges(const AttendEdgesArgs& args, Context& context) {
  if (args.vectors.kind == EdgeVectors::Kind::kNone) {
    return for_each_pass(args, context, [&](const auto& pass) { run(pass, args, context); });
  }
  with_float_type(args.dtype, [&](auto stored) {
    if (args.score == Score::kDot)
      return run_with_vectors<DotScore, decltype(stored)>(args, context);
    run_with_vectors<Gatv2Score, decltype(stored)>(args, context);
  });
}

}  // namespace ox::cuda
