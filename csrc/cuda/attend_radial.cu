// Dot attention over all pairs with a radial bias. Nodes, heads and row groups are laid out as in
// attend_pairs.cu. A warp's lane groups mostly read the same neighbour, straight from global
// memory.
#include "common/spline.h"
#include "cuda/kernels.h"
#include "cuda/row_group.cuh"
#include "cuda/row_worker.cuh"

namespace ox::cuda {
namespace {

constexpr Index kRunNodes = 128;  // Adding by runs keeps rounding small in a large graph.

struct RadialPlan {
  NodeSet rows;
  Csr neighbours;  // their `perm`
  bool self_pairs;
  int row_bits;  // log2 of the nodes that a block takes
  Index row_group_size, knots;
  Matrix row_pos, neighbour_pos, spline, grad_pos;
  // A row for each rank of each target, with its part of grad_spline. Only one thread adds to a
  // head of a row, so no sum is atomic.
  Matrix partials;
};

template <class State, class S>
struct RadialSums {
  State attention;
  Pack<S, kAxes> grad_pos;

  __device__ __forceinline__ void reset() {
    attention.reset();
    grad_pos = {};
  }

  __device__ __forceinline__ void merge(const RadialSums& other) {
    attention.merge(other.attention);
    add_scaled(grad_pos, S{1}, other.grad_pos);
  }
};

// Where a pair lies on the spline. Either end finds the same bits, so every pass has the same
// score.
template <class S>
struct Separation {
  Pack<S, kAxes> offset;
  S distance, fraction;
  Index knot;

  __device__ __forceinline__ Separation(const Pack<S, kAxes>& own, const S* other, S density,
                                        Index knots) {
    S squared = 0;
    OX_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      offset.at[axis] = (own.at[axis] - other[axis]) * density;
      squared = fma(offset.at[axis], offset.at[axis], squared);
    }
    const S last = static_cast<S>(knots);
    distance = min<S>(sqrt(squared), last);
    // NaN takes the last knot, and stays in the fraction.
    knot = distance < last ? static_cast<Index>(distance) : knots;
    fraction = distance - static_cast<S>(knot);
  }
};

template <class S, int N>
__device__ __forceinline__ Pack<S, N> load_values(const S* from) {
  Pack<S, N> values;
  OX_UNROLL
  for (int i = 0; i < N; ++i) values.at[i] = from[i];
  return values;
}

template <class AttentionPass>
using SumsOf = RadialSums<typename AttentionPass::State, typename AttentionPass::S>;

template <class AttentionPass>
__global__ void __launch_bounds__(kBlock, AttentionPass::kHighOccupancy ? 3 : 1)
    attend_radial_kernel(const AttentionPass pass, const RadialPlan plan,
                         const typename AttentionPass::S density) {
  using S = typename AttentionPass::S;
  const Index block_rows = 1 << plan.row_bits, lane_group = threadIdx.x >> pass.layout.lane_bits;
  const Index position = blockIdx.x / pass.parts() * block_rows + (lane_group & (block_rows - 1));
  const Index rank = lane_group >> plan.row_bits;
  const bool is_real = position < plan.rows.perm.entries;
  const Index node = plan.rows.perm.column(min(position, plan.rows.perm.entries - 1));
  const Span graph = is_real ? plan.neighbours.span(plan.rows.batch.column(node)) : Span{};
  const RowWorker<AttentionPass> worker(pass, node, blockIdx.x % pass.parts());
  const auto own = load_values<S, kAxes>(plan.row_pos.row<S>(node));
  const S* const spline = plan.spline.row<S>(worker.head());

  const bool sums_spline =
      AttentionPass::kPass == Pass::kByTarget && is_real && worker.is_first_lane();
  S* grad_spline = nullptr;
  S grad_far = 0;  // Most pairs may lie past the last knot, and share its window.
  if (sums_spline) {
    const int64_t coefficients = plan.knots + kWindow;
    grad_spline =
        plan.partials.row<S>(position * plan.row_group_size + rank) + worker.head() * coefficients;
    for (int64_t i = 0; i < coefficients; ++i) grad_spline[i] = 0;
  }
  const auto add_to_spline = [&](Index knot, S grad, S fraction) {
    const Pack<S, kWindow> parts = window_gradients<S>(grad, fraction);
    Pack<S, kWindow> window = load_values<S, kWindow>(grad_spline + knot);
    add_scaled(window, S{1}, parts);
    OX_UNROLL
    for (int i = 0; i < kWindow; ++i) grad_spline[knot + i] = window.at[i];
  };

  OX_SHARED_ARRAY(SumsOf<AttentionPass>, totals);
  totals[threadIdx.x].reset();
  for (Index at = graph.begin + rank; __any_sync(kWholeWarp, at < graph.end);) {
    SumsOf<AttentionPass> sums;
    sums.reset();
    for (Index left = kRunNodes; left > 0 && __any_sync(kWholeWarp, at < graph.end); --left) {
      const Index other = at < graph.end ? plan.neighbours.column(at) : 0;
      const Separation<S> apart(own, plan.neighbour_pos.row<S>(other), density, plan.knots);
      const Cubic<S, S> cubic(load_values<S, kWindow>(spline + apart.knot));
      const S pull = apart.distance == 0 ? 0 : cubic.slope(apart.fraction) / apart.distance;
      Pack<Pair<S>, 1> pairs{};
      Pair<S>& pair = pairs.at[0];
      pair.neighbour = pass.neighbour(other, worker.head());
      pair.bias = cubic.value(apart.fraction);
      pair.keep = AttentionPass::kRowIsTarget ? pass.keep(node, other, worker.head())
                                              : pass.keep(other, node, worker.head());
      pair.active = at < graph.end && (plan.self_pairs || other != node);
      const S grad = worker.visit(sums.attention, pairs).at[0];
      if (at < graph.end) at += plan.row_group_size;
      if (AttentionPass::kForward || !pair.active) continue;

      add_scaled(sums.grad_pos, grad * pull, apart.offset);
      if (apart.knot == plan.knots) {
        grad_far += grad;
      } else if (sums_spline) {
        add_to_spline(apart.knot, grad, apart.fraction);
      }
    }
    totals[threadIdx.x].merge(sums);
  }
  if (sums_spline) add_to_spline(plan.knots, grad_far, 0);

  SumsOf<AttentionPass> total = totals[threadIdx.x];
  reduce_row_group(total, rank, plan.row_group_size, pass.layout.lane_bits + plan.row_bits);
  if (!is_real || rank > 0) return;
  worker.finish(total.attention);
  if (AttentionPass::kForward || !worker.is_first_lane()) return;
  S* const grad_pos = plan.grad_pos.row<S>(node) + worker.head() * kAxes;
  OX_UNROLL
  for (int axis = 0; axis < kAxes; ++axis) grad_pos[axis] = total.grad_pos.at[axis] * density;
}

template <class AttentionPass>
void run(const AttentionPass& pass, const AttendRadialArgs& args, Context& context) {
  using S = typename AttentionPass::S;
  const int lane_bits = pass.layout.lane_bits, lane_groups = kBlock >> lane_bits;
  constexpr bool kRowIsTarget = AttentionPass::kRowIsTarget;
  const NodeSet& rows = AttentionPass::rows_of(args.pairs);
  const Csr& neighbours = AttentionPass::neighbours_of(args.pairs).perm;
  const int row_group_bits = row_group_bits_for_pairs(
      rows.perm, neighbours, int64_t{pass.parts()} << lane_bits, kBlock / kWarp);
  const int64_t ranks = int64_t{args.targets} << row_group_bits;
  Matrix partials{nullptr, args.heads * (args.knots + kWindow)};
  if (AttentionPass::kPass == Pass::kByTarget)
    partials.data = context.scratch(ranks * partials.stride * sizeof(S));
  const RadialPlan plan{rows,
                        neighbours,
                        args.pairs.self_pairs,
                        ceil_log2(lane_groups, kBlock) - row_group_bits,
                        Index{1} << row_group_bits,
                        args.knots,
                        kRowIsTarget ? args.target_pos : args.source_pos,
                        kRowIsTarget ? args.source_pos : args.target_pos,
                        args.spline,
                        kRowIsTarget ? args.grad_target_pos : args.grad_source_pos,
                        partials};
  launch(context, attend_radial_kernel<AttentionPass>,
         ceil_div<int64_t>(rows.perm.entries, lane_groups >> row_group_bits) * pass.parts(),
         kBlock * sizeof(SumsOf<AttentionPass>), pass, plan, static_cast<S>(args.density));
  if (AttentionPass::kPass == Pass::kByTarget)
    sum_rows(static_cast<S*>(args.grad_spline), partials.stride, partials.row<S>(0), ranks,
             context);
}

template <class T>
void run_passes(const AttendRadialArgs& args, Context& context) {
  const auto body = [&](const auto& pass) { run(pass, args, context); };
  if (args.width > kStripe) return for_each_typed_pass<DotScore, T, true>(args, context, body);
  for_each_typed_pass<DotScore, T, false>(args, context, body);
}

}  // namespace

void attend_radial(const AttendRadialArgs& args, Context& context) {
  if (args.dtype == Dtype::kFloat64) return run_passes<double>(args, context);
  run_passes<float>(args, context);
}

}  // namespace ox::cuda
