// A group of lanes walks each head of each row. A first launch walks the pieces of heavy rows (see
// common/pieces.h), which their rows then merge in order.
#include "common/neighbours.h"
#include "common/pieces.h"
#include "cuda/attention.cuh"
#include "cuda/kernels.h"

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
using PlanFor = EdgePlan<typename Owner<Walk>::State>;

template <class Walk>
__global__ void __launch_bounds__(kBlock) walk_edges(const Walk walk, const PlanFor<Walk> plan) {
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
  typename Owner<Walk>::State sums;
  for (Index step = 0; __ballot_sync(kWholeWarp, step < steps); ++step) {
    bool active = step < steps;
    Neighbour neighbour{};
    End<typename Walk::Stored> far{};
    S own_bias = 0;
    if (active) {
      neighbour =
          neighbour_at(csr, plan.loops, row, step < entries.size() ? entries.begin + step : kLoop);
      active = !neighbour.is_replaced;
      far = walk.far_end(neighbour.node, owner.head());
      if (bias.data) own_bias = bias.row<S>(neighbour.edge)[owner.head()];
    }
    const S grad =
        owner.visit(sums, active, far, own_bias, walk.keep(neighbour.edge, 0, owner.head()));
    if (Walk::kPass == Pass::kByTarget && grad_bias.data && active && owner.is_first_lane()) {
      grad_bias.row<S>(neighbour.edge)[owner.head()] = grad;
    }
  }

  if (!is_real) return;
  if (plan.is_pieces) {
    plan.pieces[thread] = sums;
    return;
  }
  const Span slots = is_heavy(whole) ? slots_of(whole) : Span{};
  for (Index slot = slots.begin; slot < slots.end; ++slot)
    sums.merge(plan.pieces[slot * lanes + lane]);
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
