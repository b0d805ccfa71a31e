#include "common/self_loops.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/validate.h"

namespace ox::cpu::OX_ISA {
namespace {

// An item costs about as much as adding this many elements.
constexpr int64_t kWorkPerItem = 8;

struct Atomics {
  static void decrement(Index* count) { __atomic_fetch_sub(count, 1, __ATOMIC_RELAXED); }

  static void raise(Index* maximum, Index value) {
    Index seen = 0;
    while (seen < value && !__atomic_compare_exchange_n(maximum, &seen, value, true,
                                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
  }
};

using Job = SelfLoops<Atomics>;

template <void (Job::*kRound)(Index) const>
void run_round(const Job& shared, Index items, int threads) {
  parallel_spans(items, kWorkPerItem, threads, [&](Span some) {
    const Job job = shared;  // A private copy, which no store can alias.
    for (Index item = some.begin; item < some.end; ++item) (job.*kRound)(item);
  });
}

}  // namespace

void add_self_loops(const SelfLoopsArgs& args, Context& context) {
  Job job{args, nullptr};
  validate(args.by_target);
  validate(args.by_source);
  if (max(largest(args.source, job.edges()), largest(args.target, job.edges())) >= job.nodes()) {
    reject_graph("a node index is out of range");
  }
  job.degrees = static_cast<Index*>(context.scratch(job.nodes() * sizeof(Index)));
  run_round<&Job::add_loop>(job, job.nodes(), context.threads);
  run_round<&Job::move_edge>(job, job.edges(), context.threads);
  run_round<&Job::weigh>(job, job.edges() + job.nodes(), context.threads);
}

}  // namespace ox::cpu::OX_ISA
