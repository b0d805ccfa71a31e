// A group of lanes walks each head of each row. A first launch walks the pieces of heavy rows (see
// common/pieces.h), which their rows then merge in order.
#include "common/neighbours.h"
#include "common/pieces.h"
#include "cuda/kernels.h"
#include "cuda/owner.cuh"
#include "cuda/team.cuh"

namespace ox::cuda {
namespace {

template <class State>
struct EdgePlan {
  Csr csr;
  Index loops;
  bool is_pieces;
  Index items;    // slots or rows
  State* pieces;  // [slots, the lanes of all parts]
};

template <class Walk>
using PlanFor = EdgePlan<typename Walk::State>;

template <class Walk>
__global__ void __launch_bounds__(kBlock, Walk::kLeastBlocks)
    walk_edges(const Walk walk, const PlanFor<Walk> plan) {
  using S = typename Walk::S;
  const Csr& csr = plan.csr;
  const int64_t thread = int64_t{blockIdx.x} * kBlock + threadIdx.x;
  const int64_t lanes = int64_t{walk.parts()} << walk.layout.lane_bits, lane = thread % lanes;
  // Groups past the end shadow the last item, because the whole warp shuffles together.
  bool is_real = thread / lanes < plan.items;
  const Index item = is_real ? static_cast<Index>(thread / lanes) : plan.items - 1;

  const Index row = plan.is_pieces ? csr.row_of(item * kPiece) : item;
  const Span whole = csr.span(row);
  Span entries = is_heavy(whole) ? remainder_of(whole) : whole;
  if (plan.is_pieces) {
    is_real = is_real && owns_slot(whole, item);
    entries = piece_in(whole, item);
  }
  const Index steps = is_real ? entries.size() + (!plan.is_pieces && row < plan.loops) : 0;

  const Owner<Walk> owner(walk, row, static_cast<Index>(lane >> walk.layout.lane_bits));
  const Matrix &bias = walk.args.bias, &grad_bias = walk.args.grad_bias;
  constexpr int kBatch = Walk::template kBatchOf<(Walk::Score::kOneChannel ? 4 : 2)>;
  // Past the end, node 0 stands in.
  const auto neighbours_from = [&](Index first) {
    Pack<Neighbour, kBatch> neighbours{};
    OX_UNROLL
    for (Index i = 0, step = first; i < kBatch; ++i, ++step) {
      const Index entry = step < entries.size() ? entries.begin + step : kLoop;
      if (step < steps) neighbours.at[i] = neighbour_at(csr, plan.loops, row, entry);
    }
    return neighbours;
  };

  typename Walk::State sums;
  auto next = neighbours_from(0);
  for (Index step = 0; __ballot_sync(kWholeWarp, step < steps); step += kBatch) {
    const auto neighbours = next;
    next = neighbours_from(step + kBatch);  // These indices arrive while the rows below do.
    Pack<Pair<typename Walk::Stored>, kBatch> pairs;
    OX_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const Neighbour& neighbour = neighbours.at[i];
      const bool active = step + i < steps && !neighbour.is_replaced;
      pairs.at[i] = {walk.far_end(neighbour.node, owner.head()),
                     active && bias.data ? bias.row<S>(neighbour.edge)[owner.head()] : 0,
                     walk.keep(neighbour.edge, 0, owner.head()), active};
    }
    const auto grads = owner.visit(sums, pairs);
    const bool stores = Walk::kPass == Pass::kByTarget && grad_bias.data && owner.is_first_lane();
    OX_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (stores && pairs.at[i].active) {
        grad_bias.row<S>(neighbours.at[i].edge)[owner.head()] = grads.at[i];
      }
    }
  }

  if (!is_real) return;
  if (plan.is_pieces) {
    plan.pieces[thread] = sums;
    return;
  }
  if (is_heavy(whole)) merge_partials(sums, plan.pieces + lane, lanes, slots_of(whole), 0, 1);
  owner.finish(sums);
}

template <class Walk>
void run(const Walk& walk, const AttendEdgesArgs& args, Context& context) {
  PlanFor<Walk> plan{};
  plan.csr = Walk::kOwnsTarget ? args.by_target : args.by_source;
  plan.loops = args.loops;
  const int64_t lanes = int64_t{walk.parts()} << walk.layout.lane_bits;
  const auto start = [&](bool is_pieces, Index items) {
    plan.is_pieces = is_pieces;
    plan.items = items;
    launch(context, walk_edges<Walk>, ceil_div<int64_t>(items * lanes, kBlock), 0, walk, plan);
  };
  if (const Index slots = slot_count(plan.csr)) {
    plan.pieces =
        static_cast<decltype(plan.pieces)>(context.scratch(slots * lanes * sizeof *plan.pieces));
    start(true, slots);
  }
  start(false, plan.csr.rows);
}

}  // namespace

void attend_edges(const AttendEdgesArgs& args, Context& context) {
  each_walk(args, context, [&](const auto& walk) { run(walk, args, context); });
}

}  // namespace ox::cuda
