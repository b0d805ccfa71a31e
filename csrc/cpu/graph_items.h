// Shares work among threads when each graph of a batch has some number of items of equal cost.
#pragma once

#include "common/kernels.h"
#include "cpu/parallel.h"
#include "cpu/validate.h"

namespace ox::cpu::OX_ISA {
namespace {

using cpu::validate;

// Throws unless both sets are well formed. Returns the most nodes that a graph has in either.
inline Index validate(const AllPairs& pairs) {
  const Index targets = validate(pairs.targets.perm);
  return pairs.is_one_set() ? targets : max(targets, validate(pairs.sources.perm));
}

struct Items {
  int64_t count, cost;  // the cost of each, in elements
};

class GraphItems {
 public:
  GraphItems(const AllPairs& pairs, Context& context)
      : pairs_(pairs),
        threads_(context.threads),
        costs_(static_cast<int64_t*>(
            context.scratch((pairs.graphs() + size_t{1}) * sizeof(int64_t)))) {}

  // `plan(graph)` gives a graph's Items, and `body(graph, first, last)` runs some.
  __attribute__((noinline)) void run(FunctionRef<Items(GraphSpans)> plan,
                                     FunctionRef<void(GraphSpans, int64_t, int64_t)> body) const {
    costs_[0] = 0;
    for (Index graph = 0; graph < pairs_.graphs(); ++graph) {
      const Items items = plan(pairs_.graph(graph));
      costs_[graph + 1] = costs_[graph] + items.count * items.cost;
    }
    const int64_t total = costs_[pairs_.graphs()];
    const int threads = threads_for(total, threads_);
    const int64_t tasks = tasks_for(threads), quota = ceil_div(total, tasks);
    parallel_for(tasks, threads, [&](int64_t task) {
      // A task runs the items that start within its quota.
      const int64_t begin = task * quota, end = min(begin + quota, total);
      for (Index graph = graph_at(begin); graph < pairs_.graphs() && costs_[graph] < end; ++graph) {
        if (costs_[graph] == costs_[graph + 1]) continue;
        const Items items = plan(pairs_.graph(graph));
        const int64_t first =
            begin > costs_[graph] ? ceil_div(begin - costs_[graph], items.cost) : 0;
        const int64_t last =
            end < costs_[graph + 1] ? ceil_div(end - costs_[graph], items.cost) : items.count;
        if (first < last) body(pairs_.graph(graph), first, last);
      }
    });
  }

 private:
  Index graph_at(int64_t cost) const {
    Index low = 0, high = pairs_.graphs();
    while (low < high) {
      const Index middle = (low + high) / 2;
      if (costs_[middle + 1] <= cost) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  AllPairs pairs_;
  int threads_;
  int64_t* costs_;
};

}  // namespace
}  // namespace ox::cpu::OX_ISA
