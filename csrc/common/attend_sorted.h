// GAT over all pairs by sorting, as jobs for either backend's two-sided scan. The derivation is in
// docs/sorted-gat.md.
//
// Each graph and head has a list of events: source j at s[j], and target i at -t[i], ascending,
// with sources first among equals. Source j is written j, and target i is written nodes + i. One
// kind of event gives, and the other takes the weighted sums of the gifts below it and above it. A
// job has:
//   kTargetsGive             which kind gives
//   gift(node, head)
//   claim(node, head, sums)  what to do with the two sums of rows, knowing the two sums of scalars
//   finish(node, head, claim, sums, dots)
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

// Weights for when the taker lies above the giver, and below it.
template <class T>
struct Gift {
  const T* row;
  Accumulator<T> scalar, upward, downward;
};

// With kWrites, out = factors . sums of rows. With kProbes, `dots` are those sums times `probe`.
template <class T>
struct Claim {
  Sides<Accumulator<T>> factors;
  T* out;
  const T* probe;
};

// A pair weighs source_high * target_high if its score is positive, and the two lows otherwise.
template <class U>
struct PairFactors {
  U source_high, source_low, target_high, target_low;
};

// Before normalising. `top` is the graph's highest source score.
template <class U, class S, class Exp>
OX_INLINE PairFactors<U> pair_factors(U source, U target, U top, S slope, Exp exp) {
  const U shift = shift_for(top), gap = source - shift, best = target + shift;
  // One, but zero for a masked target, and NaN where the plain softmax gives it.
  const U live = target == minus_infinity<U>() ? U{} : (target - target) + 1;
  return {exp(gap), exp(GatScore::activate(gap, slope)), live,
          live * exp((slope - 1) * (best > 0 ? best : U{}))};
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
};

template <class T>
struct SourcesGive : SortedJob<T> {
  static constexpr bool kTargetsGive = false;

  OX_INLINE Gift<T> gift(Index node, Index head) const {
    const auto& factors = this->factors(node, head);
    return {this->row(this->args.value, node, head), 1, factors.source_low, factors.source_high};
  }
};

// Finds `out`, and normalises the targets' factors.
template <class T>
struct SortedForward : SourcesGive<T> {
  using S = Accumulator<T>;
  static constexpr bool kWrites = true, kProbes = false;

  OX_INLINE Claim<T> claim(Index node, Index head, Sides<S> sums) const {
    const PairFactors<S>& own = this->factors(node, head);
    const S inverse =
        reciprocal_or_zero(own.target_low * sums.below + own.target_high * sums.above);
    return {{own.target_low * inverse, own.target_high * inverse},
            this->row(this->args.out, node, head),
            nullptr};
  }

  OX_INLINE void finish(Index node, Index head, const Claim<T>& claim, Sides<S>, Sides<S>) const {
    this->factors(node, head).target_low = claim.factors.below;
    this->factors(node, head).target_high = claim.factors.above;
  }
};

// Finds the gradient of the targets' scores, and `means`: grad . out, as [heads, nodes].
template <class T>
struct SortedByTarget : SourcesGive<T> {
  using S = Accumulator<T>;
  static constexpr bool kWrites = false, kProbes = true;

  S* means;

  OX_INLINE Claim<T> claim(Index node, Index head, Sides<S>) const {
    const auto& own = this->factors(node, head);
    return {{own.target_low, own.target_high}, nullptr, this->row(this->args.grad, node, head)};
  }

  OX_INLINE void finish(Index node, Index head, const Claim<T>& claim, Sides<S> sums,
                        Sides<S> dots) const {
    const S low = claim.factors.below, high = claim.factors.above;
    means[this->place(node, head)] = low * dots.below + high * dots.above;
    this->args.grad_query.template row<S>(node)[head] =
        static_cast<S>(1 - this->args.slope) *
        ((low * sums.below) * (high * dots.above) - (high * sums.above) * (low * dots.below));
  }
};

// Finds the gradients of the values and of the sources' scores.
template <class T>
struct SortedBySource : SortedJob<T> {
  using S = Accumulator<T>;
  static constexpr bool kTargetsGive = true, kWrites = true, kProbes = true;

  const S* means;

  OX_INLINE Gift<T> gift(Index node, Index head) const {
    const auto& own = this->factors(node, head);
    return {this->row(this->args.grad, node, head), means[this->place(node, head)], own.target_high,
            own.target_low};
  }

  OX_INLINE Claim<T> claim(Index node, Index head, Sides<S>) const {
    const auto& own = this->factors(node, head);
    return {{own.source_high, own.source_low},
            this->row(this->args.grad_value, node, head),
            this->row(this->args.value, node, head)};
  }

  OX_INLINE void finish(Index node, Index head, const Claim<T>& claim, Sides<S> sums,
                        Sides<S> dots) const {
    this->args.grad_key.template row<S>(node)[head] =
        claim.factors.below * (dots.below - sums.below) +
        static_cast<S>(this->args.slope) * claim.factors.above * (dots.above - sums.above);
  }
};

struct Event {
  Index node;
  bool gives;
};

template <class Job>
OX_INLINE Event event_at(const Job& job, Index head, Index position) {
  const Index nodes = job.args.targets;
  const Index code = job.args.events[int64_t{head} * 2 * nodes + position];
  const bool is_target = code >= nodes;
  return {lesser(code - is_target * nodes, nodes - 1), is_target == Job::kTargetsGive};
}

// The chunks of one graph's events, and the table that passes sums between them. `graph` is a span
// of nodes in the order of `members`.
template <Index Size>
struct EventChunks {
  double* table;  // [heads, slots, 2 directions, width + 1]: a row's sums, then the scalars'
  int64_t slots, width;

  explicit OX_INLINE EventChunks(const AttendPairsArgs& args)
      : table(nullptr), slots(slot_at(args.targets) + 1), width(args.width) {}

  static OX_INLINE Index count(Span graph) { return ceil_div(2 * graph.size(), Size); }

  static OX_INLINE Span events(Span graph, Index chunk) {
    const Index begin = 2 * graph.begin + chunk * Size;
    return {begin, lesser(begin + Size, 2 * graph.end)};
  }

  OX_INLINE size_t bytes(int64_t heads) const {
    return heads * slots * 2 * (width + 1) * sizeof(double);
  }

  // Only for a graph of several chunks. With a slot for every half chunk, those never collide.
  OX_INLINE double* sums(Span graph, Index chunk, Index head, bool downward) const {
    return table + ((head * slots + slot_at(graph.begin) + chunk) * 2 + downward) * (width + 1);
  }

 private:
  static OX_INLINE int64_t slot_at(Index node) { return node / (Size / 4); }
};

}  // namespace ox
