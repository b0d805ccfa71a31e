// Shares the rows among threads by their edges. The pieces of a heavy row (see common/pieces.h) run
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
};

template <class T>
Outputs<T> outputs_of(const AttendEdgesArgs& args, Pass pass) {
  const int64_t channels = args.heads * args.width;
  const int64_t scored = args.score == Score::kGat ? args.heads : channels;
  if (pass == Pass::kForward) return {args.out, args.stats, channels, 2 * args.heads};
  if (pass == Pass::kBySource) return {args.grad_key, args.grad_value, scored, channels};
  return {args.grad_query, {}, scored, 0};
}

// Each part is a finished softmax, which counts by its share of the whole normaliser.
template <class T>
void merge_softmaxes(const AttendEdgesArgs& args, Results<T> to, const Outputs<T>& pieces,
                     Span slots) {
  const int64_t heads = args.heads, width = args.width;
  for (int64_t head = 0; head < heads; ++head) {
    T top = to.second[head];
    for (Index slot = slots.begin; slot < slots.end; ++slot) {
      top = greater(top, pieces.of(slot).second[head]);
    }
    const auto mass = [&](const T* stats) {
      return __builtin_exp(double{stats[head]} - shift_for(top)) *
             reciprocal_or_zero<double>(stats[heads + head]);
    };
    double total = mass(to.second);
    for (Index slot = slots.begin; slot < slots.end; ++slot) total += mass(pieces.of(slot).second);
    const double inverse = reciprocal_or_zero(total);
    const auto weigh = [&](Results<T> part) {
      const T share = mass(part.second) * inverse;
      for (int64_t at = head * width; at < (head + 1) * width; ++at) part.first[at] *= share;
    };
    weigh(to);
    for (Index slot = slots.begin; slot < slots.end; ++slot) weigh(pieces.of(slot));
    to.second[head] = top;
    to.second[heads + head] = inverse;
  }
  add_rows(to.first, heads * width, pieces.first, slots);
}

template <class T>
void merge_pieces(const AttendEdgesArgs& args, const Csr& csr, Pass pass, const Outputs<T>& pieces,
                  int threads) {
  const Outputs<T> outputs = outputs_of<T>(args, pass);
  parallel_spans(slot_count(csr), 16 * args.heads * args.width, threads, [&](Span some) {
    each_piece(csr, some, [&](Index row, Span entries, Index slot) {
      const Span slots = slots_of(entries);
      if (slot != slots.begin) return;
      if (pass == Pass::kForward) return merge_softmaxes(args, outputs.of(row), pieces, slots);
      add_rows(outputs.of(row).first, outputs.first_width, pieces.first, slots);
      add_rows(outputs.of(row).second, outputs.second_width, pieces.second, slots);
    });
  });
}

template <class Score, class T, int L, Pass kPass>
void run_pass(const AttendEdgesArgs& args, Backward backward, Context& context) {
  const Csr& csr = kPass == Pass::kBySource ? args.by_source : args.by_target;
  const Index slots = validate(csr) > kPiece ? slot_count(csr) : 0;
  const Outputs<T> outputs = outputs_of<T>(args, kPass);
  Outputs<T> pieces{};
  if (slots > 0) {
    const int64_t stride = outputs.first_width + outputs.second_width;
    T* const data = static_cast<T*>(context.scratch(slots * stride * sizeof(T)));
    pieces = {{data, stride}, {data + outputs.first_width, stride}, 0, 0};
  }
  const int64_t work = int64_t{csr.entries + csr.rows} * args.heads * (args.width + 16);
  const int threads = threads_for(work, context.threads);
  // Each task sums its share of the weight's gradient, so their number must not follow the threads.
  constexpr bool kSumsWeight = Score::kWeighted && kPass == Pass::kByTarget;
  const int64_t tasks =
      kSumsWeight ? lesser<int64_t>(ceil_div(work, kParallelWork), csr.rows) : tasks_for(threads);
  const int64_t channels = args.heads * args.width;
  const Matrix shares{kSumsWeight ? context.scratch(tasks * channels * sizeof(T)) : nullptr,
                      channels};
  parallel_for(tasks, threads, [&](int64_t task) {
    Backward own = backward;
    if (kSumsWeight)
      own.grad_weight = __builtin_memset(shares.row<T>(task), 0, channels * sizeof(T));
    EdgeBatch<Score, T, L, kPass> batch(args, csr, own);
    const Span rows = share_of_rows(csr, task, tasks);
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Span entries = csr.span(row);
      if (batch.add(row, is_heavy(entries) ? remainder_of(entries) : entries, true,
                    outputs.of(row)))
        batch.run();
    }
    each_piece(csr, share(slots, task, tasks), [&](Index row, Span entries, Index slot) {
      if (batch.add(row, piece_in(entries, slot), false, pieces.of(slot))) batch.run();
    });
    batch.run();
  });
  if (slots > 0) merge_pieces(args, csr, kPass, pieces, threads);
  if (kSumsWeight) sum_rows(static_cast<T*>(args.grad_weight), channels, shares, tasks);
}

template <class Score, class T, int L>
void run_passes(const AttendEdgesArgs& args, Context& context) {
  if (!args.backward) return run_pass<Score, T, L, Pass::kForward>(args, {}, context);
  Backward backward{find_means<T>(args, context), args.grad_bias, nullptr};
  if (!backward.grad_raw.data) {
    const size_t edges = args.by_target.entries + size_t{args.loops};
    backward.grad_raw = {context.scratch(edges * args.heads * sizeof(T)), args.heads};
  }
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
