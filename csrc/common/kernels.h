// The contract between the bindings and a backend: one CPU instruction set, or CUDA.
#pragma once

#include <cstddef>

#include "common/dtype.h"
#include "common/views.h"

namespace ox {

// Where a call runs, and where its scratch memory comes from.
class Context {
 public:
  int threads = 1;
  int device = 0;
  void* stream = nullptr;

  // Uninitialised, 64-byte aligned memory on the device, valid until the call's work is done.
  virtual void* scratch(size_t bytes) = 0;

 protected:
  ~Context() = default;
};

// kTied sums over only those edges and channels that attained a maximum or minimum.
enum class Reduce { kSum, kMean, kMax, kMin, kTied };

// The inputs and result of an earlier maximum or minimum. Edge s -> t is tied in channel c when
// weight[edge] * x[s, c] == best[t, c].
struct Ties {
  Matrix x, best;
  const void* weight;  // null for ones
};

// out[r] = reduce over the entries e of row r of weight[edge(e)] * x[column(e)]
struct AggregateArgs {
  Dtype dtype;
  Reduce reduce;
  int64_t width;
  Csr csr;
  Matrix x, out;
  const void* weight;  // accumulator type; null for ones
  // When transposed, rows are sources, and a mean divides by each column's own degree.
  bool transposed;
  const Index* column_ptr;  // [columns + 1]; null when those degrees are not needed
  Ties ties;
};

// out[edge(e)] = at_targets[r] . at_sources[column(e)], scaled or masked as `reduce` does
struct EdgeDotArgs {
  Dtype dtype;
  Reduce reduce;
  int64_t width;
  Csr csr;
  Matrix at_targets, at_sources;
  void* out;  // accumulator type
  Ties ties;
};

// out[i] = reduce over the nodes j != i of graph batch[i] of x[j]
struct AggregateOthersArgs {
  Dtype dtype;
  Reduce reduce;
  int64_t width;
  Csr members;  // a row per graph, listing its nodes
  Csr batch;    // a row per node, naming its graph
  Matrix x, out;
};

// Callers guarantee a width above zero and a non-empty output.
struct Kernels {
  void (*aggregate)(const AggregateArgs&, Context&);
  void (*aggregate_others)(const AggregateOthersArgs&, Context&);
  void (*edge_dot)(const EdgeDotArgs&, Context&);
};

}  // namespace ox
