// Shares work among threads when each graph of a batch has some number of items of equal cost.
#pragma once

#include "common/kernels.h"
#include "cpu/parallel.h"

namespace ox::cpu::OX_ISA {
namespace {

struct Items {
  int64_t count, cost;  // the cost of each, in elements
};

class GraphItems {
 public:
  GraphItems(const Csr& perm, Context& context)
      : members_(perm),
        threads_(context.threads),
        costs_(static_cast<int64_t*>(context.scratch((perm.rows + size_t{1}) * sizeof(int64_t)))) {}

  // `plan(graph)` gives a graph's Items, and `body(graph, first, last)` runs some. A graph is its
  // span in `perm`.
  __attribute__((noinline)) void run(FunctionRef<Items(Span)> plan,
                                     FunctionRef<void(Span, int64_t, int64_t)> body) const {
    costs_[0] = 0;
    for (Index graph = 0; graph < members_.rows; ++graph) {
      const Items items = plan(members_.span(graph));
      costs_[graph + 1] = costs_[graph] + items.count * items.cost;
    }
    const int64_t total = costs_[members_.rows];
    const int threads = threads_for(total, threads_);
    const int64_t tasks = tasks_for(threads), quota = ceil_div(total, tasks);
    parallel_for(tasks, threads, [&](int64_t task) {
      // A task runs the items that start within its quota.
      const int64_t begin = task * quota, end = min(begin + quota, total);
      for (Index graph = graph_at(begin); graph < members_.rows && costs_[graph] < end; ++graph) {
        if (costs_[graph] == costs_[graph + 1]) continue;
        const Items items = plan(members_.span(graph));
        const int64_t first =
            begin > costs_[graph] ? ceil_div(begin - costs_[graph], items.cost) : 0;
        const int64_t last =
            end < costs_[graph + 1] ? ceil_div(end - costs_[graph], items.cost) : items.count;
        if (first < last) body(members_.span(graph), first, last);
      }
    });
  }

 private:
  Index graph_at(int64_t cost) const {
    Index low = 0, high = members_.rows;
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

  Csr members_;
  int threads_;
  int64_t* costs_;
};

}  // namespace
}  // namespace ox::cpu::OX_ISA
