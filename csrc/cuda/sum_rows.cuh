// Adds up the rows of a matrix in a fixed order, by runs, until one row is left.
#pragma once

#include "cuda/launch.cuh"

namespace ox::cuda {
namespace {

constexpr int64_t kSummedRows = 64;

template <class S>
__global__ void __launch_bounds__(kBlock)
    sum_runs_of_rows(S* const to, const S* const from, const int64_t rows, const int64_t width) {
  const int64_t thread = int64_t{blockIdx.x} * kBlock + threadIdx.x;
  const int64_t first = thread / width * kSummedRows;
  if (first >= rows) return;
  S sum = 0;
  for (int64_t row = first; row < min(first + kSummedRows, rows); ++row) {
    sum += from[row * width + thread % width];
  }
  to[thread] = sum;
}

template <class S>
void sum_rows(S* to, int64_t width, const S* from, int64_t rows, Context& context) {
  const int64_t runs = ceil_div(rows, kSummedRows);
  S* const sums = runs == 1 ? to : static_cast<S*>(context.scratch(runs * width * sizeof(S)));
  launch(context, sum_runs_of_rows<S>, ceil_div<int64_t>(runs * width, kBlock), 0, sums, from, rows,
         width);
  if (runs > 1) sum_rows(to, width, sums, runs, context);
}

}  // namespace
}  // namespace ox::cuda
