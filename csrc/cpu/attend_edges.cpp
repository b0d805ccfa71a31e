// Shares the rows among threads by their edges. The splits of a heavy row (see common/splits.h) run
// as rows of their own, and are then merged into the result of its remainder.
#include "cpu/edge_batch.h"
#include "cpu/kernels.h"
#include "cpu/validate.h"
#include "cpu/widened.h"

namespace ox::cpu::OX_ISA {
namespace {

template <class T>
struct Outputs {
  Matrix first, second;
  int64_t first_width, second_width;

  Results<T> of(Index row) const { return {first.row<T>(row), second.row<T>(row)}; }

  // Results with one value for each head are always stored as usual.
  bool should_stream(const AttendEdgesArgs& args, Pass pass, Index rows) const {
    const auto fits = [&](Matrix out) { return OX_ISA::should_stream<T>(out, rows, args.width); };
    const bool first_is_wide = pass == Pass::kForward || args.score != Score::kGat;
    return (!first_is_wide || fits(first)) && (pass != Pass::kBySource || fits(second));
  }
};

template <class T>
Outputs<T> outputs_of(const AttendEdgesArgs& args, Pass pass) {
  const int64_t channels = args.heads * args.width;
  const int64_t query_key_width = args.score == Score::kGat ? args.heads : channels;
  if (pass == Pass::kForward) return {args.out, args.stats, channels, 2 * args.heads};
  if (pass == Pass::kBySource) return {args.grad_key, args.grad_value, query_key_width, channels};
  return {args.grad_query, {}, query_key_width, 0};
}

// Merges the splits of a row into `to`. Each is a finished softmax, which is weighted by its
// fraction of the whole row_sum.
template <class T>
void merge_softmaxes(const AttendEdgesArgs& args, Results<T> to, const Outputs<T>& partials,
                     Span splits) {
  const int64_t heads = args.heads, width = args.width;
  for (int64_t head = 0; head < heads; ++head) {
    T row_max = to.second[head];
    for (Index split = splits.begin; split < splits.end; ++split) {
      row_max = max(row_max, partials.of(split).second[head]);
    }
    const auto rescaled_sum = [&](const T* stats) {
      return __builtin_exp(double{stats[head]} - shift_for(row_max)) *
             reciprocal_or_zero<double>(stats[heads + head]);
    };
    double row_sum = rescaled_sum(to.second);
    for (Index split = splits.begin; split < splits.end; ++split)
      row_sum += rescaled_sum(partials.of(split).second);
    const double inv_sum = reciprocal_or_zero(row_sum);
    const auto reweight = [&](Results<T> part) {
      const T factor = rescaled_sum(part.second) * inv_sum;
      for (int64_t at = head * width; at < (head + 1) * width; ++at) part.first[at] *= factor;
    };
    reweight(to);
    for (Index split = splits.begin; split < splits.end; ++split) reweight(partials.of(split));
    to.second[head] = row_max;
    to.second[heads + head] = inv_sum;
  }
  add_rows(to.first, heads * width, partials.first, splits);
}

template <class T>
void merge_splits(const AttendEdgesArgs& args, const Csr& csr, Pass pass,
                  const Outputs<T>& partials, int threads) {
  const Outputs<T> outputs = outputs_of<T>(args, pass);
  parallel_spans(split_count(csr), 16 * args.heads * args.width, threads, [&](Span some) {
    for_each_split(csr, some, [&](Index row, Span entries, Index split) {
      const Span splits = splits_of(entries);
      if (split != splits.begin) return;
      if (pass == Pass::kForward) return merge_softmaxes(args, outputs.of(row), partials, splits);
      add_rows(outputs.of(row).first, outputs.first_width, partials.first, splits);
      add_rows(outputs.of(row).second, outputs.second_width, partials.second, splits);
    });
  });
}

template <class Score, class T, int L, Pass kPass>
void run_pass(const AttendEdgesArgs& args, Backward backward, Context& context) {
  const Csr& csr = kPass == Pass::kBySource ? args.by_source : args.by_target;
  const Index splits = validate(csr) > kSplitSize ? split_count(csr) : 0;
  const Outputs<T> outputs = outputs_of<T>(args, kPass);
  Outputs<T> partials{};
  if (splits > 0) {
    // In whole lines, since these may be streamed too.
    constexpr int64_t kLine = kLineBytes / sizeof(T);
    const int64_t second = ceil_div(outputs.first_width, kLine) * kLine;
    const int64_t stride = second + ceil_div(outputs.second_width, kLine) * kLine;
    T* const data = static_cast<T*>(context.scratch(splits * stride * sizeof(T)));
    partials = {{data, stride}, {data + second, stride}, 0, 0};
  }
  const int64_t work = int64_t{csr.entries + csr.rows} * args.heads * (args.width + 16);
  const int threads = threads_for(work, context.threads);
  // Each task has a partial sum of grad_weight or grad_map, so their number must not depend on the
  // threads.
  constexpr bool kSumsWeight = Score::kWeighted && kPass == Pass::kByTarget;
  const EdgeVectors& vectors = args.vectors;
  const bool sums_map = kPass == Pass::kBySource && vectors.grad_map.data;
  int64_t tasks = kSumsWeight || sums_map ? min<int64_t>(ceil_div(work, kParallelWork), csr.rows)
                                          : tasks_for(threads);
  if (sums_map) tasks = min<int64_t>(tasks, vectors.most_partial_maps(csr.entries + args.loops));
  const int64_t channels = args.heads * args.width;
  const Matrix grad_weight_partials{
      kSumsWeight ? context.scratch(tasks * channels * sizeof(T)) : nullptr, channels};
  const EdgeVectorPass<T> shared(args, kPass, threads, sums_map ? tasks : 0, context);
  const bool streams = outputs.should_stream(args, kPass, csr.rows);
  parallel_for(tasks, threads, [&](int64_t task) {
    Backward own = backward;
    if (kSumsWeight)
      own.grad_weight =
          __builtin_memset(grad_weight_partials.row<T>(task), 0, channels * sizeof(T));
    const SourceCopies<T> copies(shared, task);
    const bool is_copied = vectors.kind != EdgeVectors::Kind::kNone;
    EdgeBatch<Score, T, L, kPass> batch(is_copied ? copies.args() : args, csr, own,
                                        is_copied ? &copies : nullptr, streams);
    const Span rows = share_of_rows(csr, task, tasks);
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Span entries = csr.span(row);
      if (batch.add(row, is_heavy(entries) ? remainder_of(entries) : entries, true,
                    outputs.of(row)))
        batch.run();
    }
    for_each_split(csr, share(splits, task, tasks), [&](Index row, Span entries, Index split) {
      if (batch.add(row, split_entries(entries, split), false, partials.of(split))) batch.run();
    });
    batch.run();
    finish_streaming();
  });
  if (splits > 0) merge_splits(args, csr, kPass, partials, threads);
  if (kSumsWeight)
    sum_rows(static_cast<T*>(args.grad_weight), channels, grad_weight_partials, tasks);
  if (sums_map)
    sum_rows(vectors.grad_map.row<T>(0), vectors.map_rows * channels, shared.partial_maps, tasks);
}

template <class Score, class T, int L>
void run_passes(const AttendEdgesArgs& args, Context& context) {
  if (!args.backward) return run_pass<Score, T, L, Pass::kForward>(args, {}, context);
  const size_t edges = args.by_target.entries + size_t{args.loops};
  Backward backward{{}, args.grad_bias, nullptr};
  // With few edges to a target, computing its delta for each costs less than a pass over memory.
  if (args.grad_lse.data || 2 * edges > 7 * size_t{args.targets})
    backward.deltas = compute_deltas<T>(args, context);
  if (!backward.grad_raw.data)
    backward.grad_raw = {context.scratch(edges * args.heads * sizeof(T)), args.heads};
  run_pass<Score, T, L, Pass::kBySource>(args, backward, context);
  run_pass<Score, T, L, Pass::kByTarget>(args, backward, context);
}

}  // namespace

void attend_edges(const AttendEdgesArgs& given, Context& context) {
  with_widened(given, context, [&](const AttendEdgesArgs& args, auto scalar) {
    using T = decltype(scalar);
    with_score(args.score, [&](auto score) {
      with_lanes<T>(args.width, [&](auto lanes) {
        run_passes<decltype(score), T, decltype(lanes)::value>(args, context);
      });
    });
  });
}

}  // namespace ox::cpu::OX_ISA
