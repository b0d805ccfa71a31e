// GAT over all pairs by sorting, as jobs for either backend's two-sided scan. The derivation is in
// ARCHITECTURE.md#gat-over-all-pairs-by-sorting.
//
// Each graph and head has a list of events: source j at s[j], and target i at -t[i], ascending,
// with sources first among equals. Source j is written j, and target i is written sources + i. The
// events of one kind are the scan's inputs. Those of the other are its queries: each reads the
// weighted sums of the inputs below it and above it. A job has:
//   kTargetsAreInputs                       which kind are the inputs
//   scan_input(node, head)                  returns what an input adds to the sums
//   scan_query(node, head, sums)            given the two sums of scalars, returns a ScanQuery
//   finish(node, head, query, sums, dots)   writes the query's scalar results
// The list is cut into chunks. Sums run in the accumulator type within a chunk, and in double from
// one chunk to the next.
#pragma once

#include "common/scores.h"
#include "common/softmax.h"

namespace ox {

template <class S>
struct Sides {
  S below, above;
};

// What one event adds to the scan: a row and a scalar. Both are weighted by `upward` for the
// queries above the event, and by `downward` for those below it.
template <class T>
struct ScanInput {
  const T* row;
  Accumulator<T> scalar, upward, downward;
};

// What one event does with the sums of rows below and above it:
//   with kWrites   out = factors.below * below + factors.above * above
//   with kDots     dots = {below . dot_with, above . dot_with}, which go to `finish`
template <class T>
struct ScanQuery {
  Sides<Accumulator<T>> factors;
  T* out;
  const T* dot_with;
};

// A node's factors of the softmax weights. A pair weighs the product of its two ends' `high` if its
// score is positive, and that of their `low` otherwise.
template <class U>
struct Factors {
  U high, low;
};

// `max_source` is the highest source score of the node's graph.
template <class U, class S, class Exp>
OX_INLINE Factors<U> factors_of_source(U source, U max_source, S slope, Exp exp) {
  const U gap = source - shift_for(max_source);
  return {exp(gap), exp(GatScore::activate(gap, slope))};
}

// These are not yet normalised.
template <class U, class S, class Exp>
OX_INLINE Factors<U> factors_of_target(U target, U max_source, S slope, Exp exp) {
  const U max_raw = target + shift_for(max_source);
  // One, but zero for a masked target, and NaN where the plain softmax gives it.
  const U unmasked = target == minus_infinity<U>() ? U{} : (target - target) + 1;
  return {unmasked, unmasked * exp((slope - 1) * (max_raw > 0 ? max_raw : U{}))};
}

// Returns where a graph's events lie in a head's list.
OX_INLINE Span events_of(GraphSpans graph) {
  return {graph.sources.begin + graph.targets.begin, graph.sources.end + graph.targets.end};
}

template <class T>
struct SortedJob {
  using Stored = T;
  using S = Accumulator<T>;

  AttendPairsArgs args;

  // Here `stats` holds Factors, as [heads, targets] and then as [heads, sources].
  OX_INLINE int64_t place(Index target, Index head) const {
    return int64_t{head} * args.targets + target;
  }
  OX_INLINE Factors<S>& target_factors(Index node, Index head) const {
    return static_cast<Factors<S>*>(args.stats.data)[place(node, head)];
  }
  OX_INLINE Factors<S>& source_factors(Index node, Index head) const {
    const int64_t first = args.heads * args.targets + int64_t{head} * args.sources;
    return static_cast<Factors<S>*>(args.stats.data)[first + node];
  }
  OX_INLINE T* row(const Matrix& matrix, Index node, Index head) const {
    return matrix.row<T>(node) + head * args.width;
  }

  // Writes the score that `factors_of_target` subtracts from all of a target's, if the caller wants
  // it.
  OX_INLINE void write_max_score(Index node, Index head, S max_source) const {
    if (!args.max_scores.data) return;
    const S max_raw = args.query.row<S>(node)[head] + max_source;
    args.max_scores.row<S>(node)[head] = GatScore::activate(max_raw, static_cast<S>(args.slope));
  }
};

template <class T>
struct SourcesAsInputs : SortedJob<T> {
  static constexpr bool kTargetsAreInputs = false;

  OX_INLINE ScanInput<T> scan_input(Index node, Index head) const {
    const auto& factors = this->source_factors(node, head);
    return {this->row(this->args.value, node, head), 1, factors.low, factors.high};
  }
};

// Computes `out`, and normalises the targets' factors.
template <class T>
struct SortedForward : SourcesAsInputs<T> {
  using S = Accumulator<T>;
  static constexpr bool kWrites = true, kDots = false;

  OX_INLINE ScanQuery<T> scan_query(Index node, Index head, Sides<S> sums) const {
    const auto& own = this->target_factors(node, head);
    const S inv_sum = reciprocal_or_zero(own.low * sums.below + own.high * sums.above);
    return {
        {own.low * inv_sum, own.high * inv_sum}, this->row(this->args.out, node, head), nullptr};
  }

  OX_INLINE void finish(Index node, Index head, const ScanQuery<T>& query, Sides<S>,
                        Sides<S>) const {
    this->target_factors(node, head) = {query.factors.above, query.factors.below};
  }
};

// Computes the gradient of the targets' scores, and `deltas`, as [heads, targets].
template <class T>
struct SortedByTarget : SourcesAsInputs<T> {
  using S = Accumulator<T>;
  static constexpr bool kWrites = false, kDots = true;

  S* deltas;

  OX_INLINE ScanQuery<T> scan_query(Index node, Index head, Sides<S>) const {
    const auto& own = this->target_factors(node, head);
    return {{own.low, own.high}, nullptr, this->row(this->args.grad, node, head)};
  }

  OX_INLINE void finish(Index node, Index head, const ScanQuery<T>& query, Sides<S> sums,
                        Sides<S> dots) const {
    const S low = query.factors.below, high = query.factors.above;
    const Matrix& given = this->args.grad_lse;
    const S grad_lse = given.data ? given.row<S>(node)[head] : 0;
    deltas[this->place(node, head)] = low * dots.below + high * dots.above - grad_lse;
    this->args.grad_query.template row<S>(node)[head] =
        static_cast<S>(1 - this->args.slope) *
            ((low * sums.below) * (high * dots.above) - (high * sums.above) * (low * dots.below)) +
        grad_lse * (high * sums.above + static_cast<S>(this->args.slope) * (low * sums.below));
  }
};

// Computes the gradients of the values and of the sources' scores.
template <class T>
struct SortedBySource : SortedJob<T> {
  using S = Accumulator<T>;
  static constexpr bool kTargetsAreInputs = true, kWrites = true, kDots = true;

  const S* deltas;

  OX_INLINE ScanInput<T> scan_input(Index node, Index head) const {
    const auto& own = this->target_factors(node, head);
    return {this->row(this->args.grad, node, head), deltas[this->place(node, head)], own.high,
            own.low};
  }

  OX_INLINE ScanQuery<T> scan_query(Index node, Index head, Sides<S>) const {
    const auto& own = this->source_factors(node, head);
    return {{own.high, own.low},
            this->row(this->args.grad_value, node, head),
            this->row(this->args.value, node, head)};
  }

  OX_INLINE void finish(Index node, Index head, const ScanQuery<T>& query, Sides<S> sums,
                        Sides<S> dots) const {
    this->args.grad_key.template row<S>(node)[head] =
        query.factors.below * (dots.below - sums.below) +
        static_cast<S>(this->args.slope) * query.factors.above * (dots.above - sums.above);
  }
};

struct Event {
  Index node;
  bool is_input;
};

template <class Job>
OX_INLINE Event event_at(const Job& job, Index head, Index position) {
  const Index sources = job.args.sources, targets = job.args.targets;
  const Index code = job.args.events[int64_t{head} * (sources + targets) + position];
  const bool is_target = code >= sources;
  return {min(code - is_target * sources, (is_target ? targets : sources) - 1),
          is_target == Job::kTargetsAreInputs};
}

// The chunks of one graph's events, and the table that passes sums between them. `graph` is what
// `events_of` returns.
template <Index Size>
struct EventChunks {
  double* table;  // [heads, carry_rows, 2 directions, width + 1]: a row's sums, then the scalars'
  int64_t carry_rows, width;

  explicit OX_INLINE EventChunks(const AttendPairsArgs& args)
      : table(nullptr),
        carry_rows(carry_row_at(args.sources + args.targets) + 1),
        width(args.width) {}

  static OX_INLINE Index count(Span graph) { return ceil_div(graph.size(), Size); }

  static OX_INLINE Span events(Span graph, Index chunk) {
    const Index begin = graph.begin + chunk * Size;
    return {begin, min(begin + Size, graph.end)};
  }

  OX_INLINE size_t bytes(int64_t heads) const {
    return heads * carry_rows * 2 * (width + 1) * sizeof(double);
  }

  // Returns a chunk's sums in the table, for a graph of several chunks. There is a carry row for
  // every half chunk of events, so no two such graphs share one.
  OX_INLINE double* sums(Span graph, Index chunk, Index head, bool downward) const {
    return table +
           ((head * carry_rows + carry_row_at(graph.begin) + chunk) * 2 + downward) * (width + 1);
  }

 private:
  static OX_INLINE int64_t carry_row_at(Index event) { return event / (Size / 2); }
};

}  // namespace ox
