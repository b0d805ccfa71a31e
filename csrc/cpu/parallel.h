#pragma once

#include <cstdint>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "common/views.h"

namespace ox::cpu {
namespace {

// A borrowed callable. Code that only hands out work takes one, and so is compiled once, not once
// for every type and tile.
template <class Signature>
class FunctionRef;

template <class Result, class... Params>
class FunctionRef<Result(Params...)> {
 public:
  template <class Function>
  FunctionRef(const Function& function)
      : function_(&function), call_([](const void* own, Params... params) -> Result {
          return (*static_cast<const Function*>(own))(params...);
        }) {}

  Result operator()(Params... params) const { return call_(function_, params...); }

 private:
  const void* function_;
  Result (*call_)(const void*, Params...);
};

// Below this many elements, waking other threads costs more than it saves.
constexpr int64_t kParallelWork = 1 << 17;
constexpr int64_t kTasksPerThread = 8;

// Returns all threads or one, since OpenMP tears down pool threads that a smaller team leaves out.
inline int threads_for(int64_t work, int available) { return work < kParallelWork ? 1 : available; }

inline int64_t tasks_for(int threads) { return threads > 1 ? threads * kTasksPerThread : 1; }

// Returns part `part` of [0, total) cut into `parts`.
inline Span share(Index total, int64_t part, int64_t parts) {
  return {static_cast<Index>(total * part / parts), static_cast<Index>(total * (part + 1) / parts)};
}

// Counts the tasks taken from one thread's share: from the front by itself, and from the back by
// idle threads.
struct alignas(64) TaskCounters {
  int64_t taken, stolen;
};

// Calls `body(task)` for each task, with work stealing. `body` must not throw. Threads start on the
// same shares as in torch's own loops, so rows are likely to be in the cache of the core that reads
// them.
OX_COMPILED_ONCE void parallel_for(int64_t tasks, [[maybe_unused]] int threads,
                                   FunctionRef<void(int64_t)> body) {
#ifdef _OPENMP
  if (threads > 1 && tasks > 1) {
    auto* const counters = static_cast<TaskCounters*>(
        __builtin_alloca_with_align(threads * sizeof(TaskCounters), 8 * alignof(TaskCounters)));
    __builtin_memset(counters, 0, threads * sizeof(TaskCounters));
    const auto next = [](int64_t& count) {
      return __atomic_fetch_add(&count, 1, __ATOMIC_RELAXED);
    };
#pragma omp parallel num_threads(threads)
    for (int step = 0; step < threads; ++step) {
      const int owner = (omp_get_thread_num() + step) % threads;
      const Span own = share(tasks, owner, threads);
      for (int64_t front = own.begin; next(counters[owner].taken) < own.size(); ++front) {
        body(step == 0 ? front : own.end - 1 - next(counters[owner].stolen));
      }
    }
    return;
  }
#endif
  for (int64_t task = 0; task < tasks; ++task) body(task);
}

// Returns this thread's index within a `parallel_for` on `threads` threads.
inline int thread_number([[maybe_unused]] int threads) {
#ifdef _OPENMP
  return omp_get_thread_num() % threads;  // A serial loop may itself be inside another team.
#else
  return 0;
#endif
}

// Returns the first row at which `cost` is reached, when a row costs one for each entry that it
// reads and one for the result that it writes.
inline Index first_row_from(const Csr& csr, Index cost) {
  Index low = 0, high = csr.rows;
  while (low < high) {
    const Index middle = (low + high) / 2;
    if (csr.offset(middle) + middle < cost) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// Returns part `part` of the rows, cut into `parts` of similar cost.
OX_COMPILED_ONCE Span share_of_rows(const Csr& csr, int64_t part, int64_t parts) {
  const Span costs = share(csr.entries + csr.rows, part, parts);
  return {first_row_from(csr, costs.begin), first_row_from(csr, costs.end)};
}

// Calls `body` on spans that cover [0, count), each item being `work_per_item` elements of work.
OX_COMPILED_ONCE void parallel_spans(Index count, int64_t work_per_item, int available,
                                     FunctionRef<void(Span)> body) {
  const int threads = threads_for(count * work_per_item, available);
  const int64_t tasks = tasks_for(threads);
  parallel_for(tasks, threads, [&](int64_t task) { body(share(count, task, tasks)); });
}

}  // namespace
}  // namespace ox::cpu
