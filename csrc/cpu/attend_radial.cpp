// Dot attention over all pairs with a radial bias, by pairs of blocks.
#include "cpu/block_schedule.h"
#include "cpu/kernels.h"
#include "cpu/radial_blocks.h"

namespace ox::cpu::OX_ISA {
namespace {

template <class T>
void run(const AttendRadialArgs& args, Index largest, Context& context) {
  const BlockSchedule schedule(args, largest, args.width + 32, context);
  const Index nodes = schedule.block_nodes();
  const PerThread<T> workspace(context.threads, RadialBlocks<T>::workspace_size(args, nodes),
                               context);
  const auto blocks = [&] { return RadialBlocks<T>(args, nodes, workspace.mine()); };
  if (!args.backward) return schedule.forward(blocks);

  // Each block of targets sums its part of grad_spline in a row of its own, found by its start.
  Index* const row_at = static_cast<Index*>(context.scratch(args.targets * sizeof(Index)));
  Index rows = 0;
  for (Index graph = 0; graph < args.pairs.graphs(); ++graph) {
    const Span targets = args.pairs.graph(graph).targets;
    for (Index block = 0; targets.size() > 0 && block < block_count(targets); ++block)
      row_at[block_of(targets, block).begin] = rows++;
  }
  const int64_t coefficients = args.knots + kWindow, row_size = args.heads * coefficients;
  const Matrix partials{context.scratch(rows * row_size * sizeof(T)), row_size};
  __builtin_memset(partials.data, 0, rows * row_size * sizeof(T));

  const Matrix deltas = compute_deltas<T>(args, context);
  schedule.backward([&](const BlockPair& pair) {
    T* const grad_spline = pair.targets.size() > 0 ? partials.row<T>(row_at[pair.targets.begin]) +
                                                         pair.head * coefficients
                                                   : nullptr;
    blocks().backward(pair, deltas, grad_spline);
  });
  sum_rows(static_cast<T*>(args.grad_spline), row_size, partials, rows);
}

}  // namespace

void attend_radial(const AttendRadialArgs& args, Context& context) {
  const Index largest = validate(args.pairs);
  if (args.dtype == Dtype::kFloat64) return run<double>(args, largest, context);
  run<float>(args, largest, context);
}

}  // namespace ox::cpu::OX_ISA
