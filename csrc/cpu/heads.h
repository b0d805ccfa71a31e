// Loops over the heads of a row and the channels of a head.
#pragma once

#include "common/kernels.h"
#include "cpu/parallel.h"
#include "cpu/shuffle.h"

namespace ox::cpu::OX_ISA {

template <int N>
using Count = std::integral_constant<int, N>;

// The lanes of a whole vector, and of the widest one that divides any head.
template <class T>
constexpr int kWide = kVectorBytes / sizeof(T);
template <class T>
constexpr int kNarrow = kWide<T> < kHeadMultiple ? kWide<T> : kHeadMultiple;

#define OX_LAMBDA_INLINE __attribute__((always_inline))

template <int N, class T>
OX_INLINE Vector<T, N> load(const T* from) {
  return read<Vector<T, N>>(from);
}

template <class T, class V>
OX_INLINE void add_to(T* to, V value) {
  write(to, read<V>(to) + value);
}

// Calls `body` with the most lanes that divide `width`.
template <class T, class Body>
void with_lanes(int64_t width, Body body) {
  if (width % kWide<T> == 0) {
    body(Count<kWide<T>>{});
  } else {
    body(Count<kNarrow<T>>{});
  }
}

// Calls `body(count, first)` on runs of heads, one to a lane.
template <class T, class Body>
OX_INLINE void for_each_run_of_heads(int64_t heads, Body body) {
  constexpr int kRun = kWide<T> < 4 ? kWide<T> : 4;
  int64_t head = 0;
  for (; head + kRun <= heads; head += kRun) body(Count<kRun>{}, head);
  for (; head < heads; ++head) body(Count<1>{}, head);
}

// Returns, for a run of heads, each one's sum of `term(offset)`, which covers L channels of a row.
template <int Run, class T, int L, class Term>
OX_INLINE Vector<T, Run> head_sums(int64_t first, int64_t width, Term term) {
  Vector<T, L> sums[Run] = {};
  int64_t channel = 0;
  do {
    OX_UNROLL
    for (int i = 0; i < Run; ++i) sums[i] += term((first + i) * width + channel);
  } while ((channel += L) < width);
  return sums_of_lanes<Run, T, L>(sums);
}

template <int Run, int L, class T>
OX_INLINE Vector<T, Run> head_dots(const T* a, const T* b, int64_t first, int64_t width) {
  return head_sums<Run, T, L>(
      first, width, [&](int64_t at) OX_LAMBDA_INLINE { return load<L>(a + at) * load<L>(b + at); });
}

// Returns delta as [targets, heads]. See common/softmax.h.
template <class T>
Matrix compute_deltas(const AttentionArgs& args, Context& context) {
  const int64_t heads = args.heads, width = args.width;
  const Matrix deltas{context.scratch(args.targets * heads * sizeof(T)), heads};
  const Matrix grad = args.grad, out = args.out, grad_lse = args.grad_lse;
  with_lanes<T>(width, [&](auto lanes) {
    parallel_spans(args.targets, heads * width, context.threads, [=](Span rows) {
      for (Index row = rows.begin; row < rows.end; ++row) {
        for_each_run_of_heads<T>(heads, [&](auto run, int64_t head) OX_LAMBDA_INLINE {
          auto delta = head_dots<run, decltype(lanes)::value>(grad.row<T>(row), out.row<T>(row),
                                                              head, width);
          if (grad_lse.data) delta -= load<run>(grad_lse.row<T>(row) + head);
          write(deltas.row<T>(row) + head, delta);
        });
      }
    });
  });
  return deltas;
}

// Adds some rows of `from` to `to`, in double.
template <class T>
void add_rows(T* to, int64_t width, const Matrix& from, Span rows) {
  constexpr int64_t kRun = 64;
  for (int64_t first = 0; first < width; first += kRun) {
    const int64_t count = min(kRun, width - first);
    double sums[kRun] = {};
    for (Index row = rows.begin; row < rows.end; ++row) {
      for (int64_t at = 0; at < count; ++at) sums[at] += from.row<T>(row)[first + at];
    }
    for (int64_t at = 0; at < count; ++at) to[first + at] += sums[at];
  }
}

template <class T>
void sum_rows(T* to, int64_t width, const Matrix& from, Index rows) {
  __builtin_memset(to, 0, width * sizeof(T));
  add_rows(to, width, from, {0, rows});
}

// Uninitialised memory for each thread, on its own cache lines.
template <class T>
class PerThread {
 public:
  PerThread(int threads, int64_t count, Context& context)
      : threads_(threads),
        stride_(ceil_div<int64_t>(count * sizeof(T), 128) * 128),
        data_(count > 0 ? static_cast<char*>(context.scratch(threads * stride_)) : nullptr) {}

  T* mine() const { return reinterpret_cast<T*>(data_ + thread_number(threads_) * stride_); }

 private:
  int threads_;
  int64_t stride_;
  char* data_;
};

}  // namespace ox::cpu::OX_ISA
