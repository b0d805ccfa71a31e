// GAT over all pairs by sorting, as jobs for either backend's two-sided scan. The derivation is in
// docs/sorted-gat.md.
//
// Each graph and head has a list of events: source j at s[j], and target i at -t[i], ascending,
// with sources first among equals. Source j is written j, and target i is written nodes + i. The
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

// A node's factors of the softmax weights. A pair weighs source_high * target_high if its score is
// positive, and source_low * target_low otherwise.
template <class U>
struct PairFactors {
  U source_high, source_low, target_high, target_low;
};

// Returns a node's factors, not yet normalised. `max_source` is its graph's highest source score.
template <class U, class S, class Exp>
OX_INLINE PairFactors<U> pair_factors(U source, U target, U max_source, S slope, Exp exp) {
  const U shift = shift_for(max_source), gap = source - shift, max_raw = target + shift;
  // One, but zero for a masked target, and NaN where the plain softmax gives it.
  const U unmasked = target == minus_infinity<U>() ? U{} : (target - target) + 1;
  return {exp(gap), exp(GatScore::activate(gap, slope)), unmasked,
          unmasked * exp((slope - 1) * (max_raw > 0 ? max_raw : U{}))};
}

template <class T>
struct SortedJob {
  using Stored = T;
  using S = Accumulator<T>;

  AttendPairsArgs args;

  // Here `stats` holds PairFactors, as [heads, nodes].
  OX_INLINE int64_t place(Index node, Index head) const {
    return int64_t{head} * args.targets + node;
  }
  OX_INLINE PairFactors<S>& factors(Index node, Index head) const {
    return static_cast<PairFactors<S>*>(args.stats.data)[place(node, head)];
  }
  OX_INLINE T* row(const Matrix& matrix, Index node, Index head) const {
    return matrix.row<T>(node) + head * args.width;
  }

  // Writes the score that `pair_factors` subtracts from all of a target's, if the caller wants it.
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
    const auto& factors = this->factors(node, head);
    return {this->row(this->args.value, node, head), 1, factors.source_low, factors.source_high};
  }
};

// Computes `out`, and normalises the targets' factors.
template <class T>
struct SortedForward : SourcesAsInputs<T> {
  using S = Accumulator<T>;
  static constexpr bool kWrites = true, kDots = false;

  OX_INLINE ScanQuery<T> scan_query(Index node, Index head, Sides<S> sums) const {
    const PairFactors<S>& own = this->factors(node, head);
    const S inv_sum =
        reciprocal_or_zero(own.target_low * sums.below + own.target_high * sums.above);
    return {{own.target_low * inv_sum, own.target_high * inv_sum},
            this->row(this->args.out, node, head),
            nullptr};
  }

  OX_INLINE void finish(Index node, Index head, const ScanQuery<T>& query, Sides<S>,
                        Sides<S>) const {
    this->factors(node, head).target_low = query.factors.below;
    this->factors(node, head).target_high = query.factors.above;
  }
};

// Computes the gradient of the targets' scores, and `deltas`, as [heads, nodes].
template <class T>
struct SortedByTarget : SourcesAsInputs<T> {
  using S = Accumulator<T>;
  static constexpr bool kWrites = false, kDots = true;

  S* deltas;

  OX_INLINE ScanQuery<T> scan_query(Index node, Index head, Sides<S>) const {
    const auto& own = this->factors(node, head);
    return {{own.target_low, own.target_high}, nullptr, this->row(this->args.grad, node, head)};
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
    const auto& own = this->factors(node, head);
    return {this->row(this->args.grad, node, head), deltas[this->place(node, head)],
            own.target_high, own.target_low};
  }

  OX_INLINE ScanQuery<T> scan_query(Index node, Index head, Sides<S>) const {
    const auto& own = this->factors(node, head);
    return {{own.source_high, own.source_low},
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
  const Index nodes = job.args.targets;
  const Index code = job.args.events[int64_t{head} * 2 * nodes + position];
  const bool is_target = code >= nodes;
  return {min(code - is_target * nodes, nodes - 1), is_target == Job::kTargetsAreInputs};
}

// The chunks of one graph's events, and the table that passes sums between them. `graph` is a span
// of nodes in the order of `perm`.
template <Index Size>
struct EventChunks {
  double* table;  // [heads, carry_rows, 2 directions, width + 1]: a row's sums, then the scalars'
  int64_t carry_rows, width;

  explicit OX_INLINE EventChunks(const AttendPairsArgs& args)
      : table(nullptr), carry_rows(carry_row_at(args.targets) + 1), width(args.width) {}

  static OX_INLINE Index count(Span graph) { return ceil_div(2 * graph.size(), Size); }

  static OX_INLINE Span events(Span graph, Index chunk) {
    const Index begin = 2 * graph.begin + chunk * Size;
    return {begin, min(begin + Size, 2 * graph.end)};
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
  static OX_INLINE int64_t carry_row_at(Index node) { return node / (Size / 4); }
};

}  // namespace ox
