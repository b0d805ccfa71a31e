// One pass of attention over edges or over all pairs: what it reads at each end of a pair, and what
// it sums.
#pragma once

#include "common/dropout.h"
#include "common/scores.h"
#include "common/softmax.h"
#include "cuda/head.cuh"
#include "cuda/sum_rows.cuh"

namespace ox::cuda {

// One head of the node at one end of a pair: a source's (key, value), or a target's (query, grad)
// and softmax statistics.
template <class T>
struct Endpoint {
  const T *query_or_key, *value_or_grad;
  Accumulator<T> score;                    // replaces `query_or_key` where that has one channel
  Accumulator<T> row_max, inv_sum, delta;  // of a target, going backward: see common/softmax.h
  Index node;
};

// The state of an online softmax over the scores s[j] seen so far. The output is acc / row_sum.
template <class T>
struct alignas(16) SoftmaxState {
  using S = Accumulator<T>;
  Slice<T> acc;  // sum of exp(s[j] - row_max) * keep[j] * value[j]
  S row_max;     // max of s[j]
  S row_sum;     // sum of exp(s[j] - row_max)

  __device__ __forceinline__ void reset() { *this = {{}, minus_infinity<S>(), 0}; }

  __device__ __forceinline__ void update_max(S score) {
    if (!(score > row_max)) return;
    const S rescale = exp(row_max - score);
    acc = scaled(acc, rescale);
    row_sum *= rescale;
    row_max = score;
  }

  __device__ __forceinline__ void merge(const SoftmaxState& other) {
    update_max(other.row_max);
    const S rescale = exp(other.row_max - shift_for(row_max));
    add_scaled(acc, rescale, other.acc);
    row_sum += rescale * other.row_sum;
  }
};

// The state of a backward pass: `first` and `second` sum (grad_query, grad_weight) by target, and
// (grad_key, grad_value) by source. A part that the score does not have shrinks to one value.
template <class S, int First, int Second>
struct alignas(16) GradientSums {
  Pack<S, First> first;
  Pack<S, Second> second;

  __device__ __forceinline__ void reset() { *this = {}; }

  __device__ __forceinline__ void merge(const GradientSums& other) {
    add_scaled(first, S{1}, other.first);
    add_scaled(second, S{1}, other.second);
  }
};

// The arguments and types of one pass. Only a `Striped` one pays for heads of several stripes.
template <class ScoreType, class T, Pass kPassOf, bool Striped>
struct AttentionPass {
  using Score = ScoreType;
  using Stored = T;
  using S = Accumulator<T>;
  static constexpr Pass kPass = kPassOf;
  static constexpr bool kForward = kPass == Pass::kForward, kRowIsTarget = kPass != Pass::kBySource;
  static constexpr bool kStriped = Striped;
  // Heads of one stripe, summed in float32: the kernels that are tuned for occupancy.
  static constexpr bool kHighOccupancy = !Striped && sizeof(S) == 4 && !Score::kHasEdgeVectors;
  using State =
      std::conditional_t<kForward, SoftmaxState<T>,
                         GradientSums<S, Score::kOneChannel ? 1 : kHeadMultiple,
                                      kRowIsTarget && !Score::kWeighted ? 1 : kHeadMultiple>>;

  AttentionArgs args;
  HeadLayout layout;
  Dropout<S> dropout;
  S scale, slope;
  S* deltas;  // [targets, heads]: the pass by target writes it, and the pass by source reads it
  Matrix grad_weight_partials;  // each target's part of grad_weight
  // An absent grad_lse is zero times inv_sum. With a branch, GATv2's pass by target would spill.
  Matrix grad_lse;
  S grad_lse_factor;
  Matrix weights{};  // prob * keep of each edge: the pass by target writes it, if it is not null

  AttentionPass(const AttentionArgs& given, S* scratch = nullptr, Matrix partials = {})
      : args(given),
        layout(given.width),
        dropout(given),
        scale(static_cast<S>(given.scale)),
        slope(static_cast<S>(given.slope)),
        deltas(scratch),
        grad_weight_partials(partials),
        grad_lse(given.grad_lse.data
                     ? given.grad_lse
                     : Matrix{given.stats.row<S>(0) + given.heads, given.stats.stride}),
        grad_lse_factor(given.grad_lse.data ? 1 : 0) {}

  static const NodeSet& rows_of(const AllPairs& pairs) {
    return kRowIsTarget ? pairs.targets : pairs.sources;
  }
  static const NodeSet& neighbours_of(const AllPairs& pairs) {
    return kRowIsTarget ? pairs.sources : pairs.targets;
  }

  // Returns the lane groups that a node needs: one for each stripe of each head.
  OX_INLINE Index parts() const { return static_cast<Index>(args.heads) * layout.stripes; }

  template <class U = T>
  __device__ U* head_of(const Matrix& matrix, Index node, Index head) const {
    return matrix.row<U>(node) + head * args.width;
  }

  template <bool IsTarget>
  __device__ __forceinline__ Endpoint<T> endpoint(Index node, Index head) const {
    Endpoint<T> endpoint{};
    endpoint.node = node;
    const Matrix& query_or_key = IsTarget ? args.query : args.key;
    if constexpr (Score::kOneChannel) {
      endpoint.score = query_or_key.row<S>(node)[head];
    } else {
      endpoint.query_or_key = head_of(query_or_key, node, head);
    }
    if constexpr (!IsTarget) {
      endpoint.value_or_grad = head_of(args.value, node, head);
    } else if constexpr (!kForward) {
      endpoint.value_or_grad = head_of(args.grad, node, head);
      endpoint.row_max = args.stats.row<S>(node)[head];
      endpoint.inv_sum = args.stats.row<S>(node)[args.heads + head];
      if (!kRowIsTarget) endpoint.delta = deltas[node * args.heads + head];
    }
    return endpoint;
  }

  __device__ __forceinline__ Endpoint<T> neighbour(Index node, Index head) const {
    return endpoint<!kRowIsTarget>(node, head);
  }

  __device__ __forceinline__ S keep(Index first, Index second, Index head) const {
    return !dropout.seed ? 1 : dropout.keeps(first, second, head) ? dropout.factor : 0;
  }
};

template <class Score, class T, bool Striped, class Body>
void for_each_typed_pass(const AttentionArgs& args, Context& context, Body body) {
  using S = Accumulator<T>;
  if (!args.backward) return body(AttentionPass<Score, T, Pass::kForward, Striped>(args));
  S* const deltas = static_cast<S*>(context.scratch(args.targets * args.heads * sizeof(S)));
  Matrix partials{nullptr, args.heads * args.width};
  if (Score::kWeighted) partials.data = context.scratch(args.targets * partials.stride * sizeof(S));
  body(AttentionPass<Score, T, Pass::kByTarget, Striped>(args, deltas, partials));
  if (Score::kWeighted) {
    sum_rows(static_cast<S*>(args.grad_weight), partials.stride, partials.row<S>(0), args.targets,
             context);
  }
  body(AttentionPass<Score, T, Pass::kBySource, Striped>(args, deltas));
}

// Calls `body` with the forward pass, or with the two backward ones in order.
template <class Body>
void for_each_pass(const AttentionArgs& args, Context& context, Body body) {
  with_float_type(args.dtype, [&](auto stored) {
    with_score(args.score, [&](auto score) {
      using T = decltype(stored);
      using Score = decltype(score);
      if (args.width > kStripe) return for_each_typed_pass<Score, T, true>(args, context, body);
      for_each_typed_pass<Score, T, false>(args, context, body);
    });
  });
}

}  // namespace ox::cuda
