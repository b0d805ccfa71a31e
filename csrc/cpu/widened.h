// Attention kernels on the CPU add into their outputs, so 16-bit calls run on float32 copies.
#pragma once

#include "common/kernels.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace ox::cpu::OX_ISA {

template <class From, class To>
OX_INLINE void convert_row(To* to, const From* from, int64_t width) {
  for (int64_t at = 0; at < width; at += kHeadMultiple)
    Codec<To, kHeadMultiple>::store(to + at, Codec<From, kHeadMultiple>::load(from + at));
}

template <class From, class To>
void convert_rows(Matrix to, Matrix from, Index rows, int64_t width, const Context& context) {
  parallel_spans(rows, width, context.threads, [=](Span some) {
    for (Index row = some.begin; row < some.end; ++row)
      convert_row(to.row<To>(row), from.row<From>(row), width);
  });
}

template <class T, class Args, class Run>
void run_widened(const Args& args, Context& context, Run run) {
  struct Field {
    Matrix AttentionArgs::* matrix;
    Index rows;
    bool is_used, is_output;
  };
  const bool wide = args.score != Score::kGat, back = args.backward;
  const Field fields[] = {{&Args::query, args.targets, wide, false},
                          {&Args::key, args.sources, wide, false},
                          {&Args::value, args.sources, true, false},
                          {&Args::out, args.targets, true, !back},
                          {&Args::grad, args.targets, back, false},
                          {&Args::grad_query, args.targets, back && wide, true},
                          {&Args::grad_key, args.sources, back && wide, true},
                          {&Args::grad_value, args.sources, back, true}};
  const int64_t width = args.heads * args.width;
  Args copy = args;
  for (const auto& [matrix, rows, is_used, is_output] : fields) {
    if (!is_used) continue;
    copy.*matrix = {context.scratch(rows * width * sizeof(float)), width};
    if (!is_output) convert_rows<T, float>(copy.*matrix, args.*matrix, rows, width, context);
  }
  run(copy, float{});
  for (const auto& [matrix, rows, is_used, is_output] : fields) {
    if (is_used && is_output)
      convert_rows<float, T>(args.*matrix, copy.*matrix, rows, width, context);
  }
}

// Calls `run` with arguments in float or double, and a value of that type.
template <class Args, class Run>
void with_widened(const Args& args, Context& context, Run run) {
  with_float_type(args.dtype, [&](auto stored) {
    if constexpr (std::is_floating_point_v<decltype(stored)>) {
      run(args, stored);
    } else {
      run_widened<decltype(stored)>(args, context, run);
    }
  });
}

}  // namespace ox::cpu::OX_ISA
