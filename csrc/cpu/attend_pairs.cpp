// Attention over all pairs, by pairs of blocks.
#include "cpu/block_schedule.h"
#include "cpu/kernels.h"
#include "cpu/pair_blocks.h"
#include "cpu/widened.h"

namespace ox::cpu::OX_ISA {
namespace {

template <class Score, class T>
void run(const AttendPairsArgs& args, Index largest, Context& context) {
  const BlockSchedule schedule(args, largest, args.width + 8, context);
  const Index nodes = schedule.block_nodes();
  const PerThread<T> workspace(context.threads, PackedBlocks<T>::workspace_size(nodes, args.width),
                               context);
  const auto blocks = [&] { return PairBlocks<Score, T>(args, nodes, workspace.mine()); };
  if (!args.backward) return schedule.forward(blocks);

  const Matrix deltas = compute_deltas<T>(args, context);
  Matrix partials{nullptr, args.heads * args.width};  // of grad_weight, by target
  if (Score::kWeighted) partials.data = context.scratch(args.targets * partials.stride * sizeof(T));
  schedule.backward([&](const BlockPair& pair) { blocks().backward(pair, deltas, partials); });
  if (Score::kWeighted)
    sum_rows(static_cast<T*>(args.grad_weight), partials.stride, partials, args.targets);
}

}  // namespace

void attend_pairs(const AttendPairsArgs& given, Context& context) {
  const Index largest = validate(given.pairs);
  with_widened(given, context, [&](const AttendPairsArgs& args, auto scalar) {
    with_score(args.score,
               [&](auto score) { run<decltype(score), decltype(scalar)>(args, largest, context); });
  });
}

}  // namespace ox::cpu::OX_ISA
