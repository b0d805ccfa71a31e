#include "common/check_batch.h"

#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace ox::cpu::OX_ISA {

void check_batch(const CheckBatchArgs& shared, Context& context) {
  const int threads = threads_for(4 * int64_t{shared.edges}, context.threads);
  parallel_for(shared.parts, threads, [&](int64_t part) {
    const CheckBatchArgs args = shared;  // A private copy, which no store can alias.
    const Span edges = share(args.edges, part, args.parts);
    Index worst = kWithinGraph;
    for (Index edge = edges.begin; edge < edges.end; ++edge) {
      worst = max(worst, judge_edge(args, edge));
    }
    args.verdicts[part] = worst;
  });
}

}  // namespace ox::cpu::OX_ISA
