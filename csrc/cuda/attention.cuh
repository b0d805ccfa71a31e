// What attention over edges and over all pairs share. A group of lanes owns one stripe of one head
// of a node, and visits the far end of each of that node's pairs.
#pragma once

#include "common/dropout.h"
#include "common/scores.h"
#include "common/softmax.h"
#include "cuda/head.cuh"
#include "cuda/sum_rows.cuh"

namespace ox::cuda {

// One head of a node: a source's (key, value), or a target's (query, grad) and softmax.
template <class T>
struct End {
  const T *scored, *carried;
  Accumulator<T> score, top, inverse, mean;  // `score` replaces `scored` if it has one channel
  Index node;
};

// Running sums for (out), (grad_query, grad_weight) or (grad_key, grad_value).
template <class T, Pass kPass>
struct alignas(16) Sums {
  using S = Accumulator<T>;
  Slice<T> first{}, second{};
  S top = minus_infinity<S>(), total = 0;

  __device__ __forceinline__ void raise_top(S score) {
    if (!(score > top)) return;
    const S fade = exp(top - score);
    first = scaled(first, fade);
    total *= fade;
    top = score;
  }

  __device__ __forceinline__ void merge(const Sums& other) {
    if constexpr (kPass == Pass::kForward) {
      raise_top(other.top);
      const S fade = exp(other.top - shift_for(top));
      add_scaled(first, fade, other.first);
      total += fade * other.total;
    } else {
      add_scaled(first, S{1}, other.first);
      add_scaled(second, S{1}, other.second);
    }
  }
};

template <class ScoreType, class T, Pass kPassOf>
struct Walk {
  using Score = ScoreType;
  using Stored = T;
  using S = Accumulator<T>;
  static constexpr Pass kPass = kPassOf;
  static constexpr bool kForward = kPass == Pass::kForward, kOwnsTarget = kPass != Pass::kBySource;

  AttentionArgs args;
  HeadLayout layout;
  Dropout<S> dropout;
  S scale, slope;
  S* means;  // grad . out as [targets, heads]: the walk by target leaves it for the one by source
  Matrix weight_shares;  // each target's share of the weight's gradient

  Walk(const AttentionArgs& given, S* scratch = nullptr, Matrix shares = {})
      : args(given),
        layout(given.width),
        dropout(given),
        scale(static_cast<S>(given.scale)),
        slope(static_cast<S>(given.slope)),
        means(scratch),
        weight_shares(shares) {}

  // The groups that share a node.
  OX_INLINE Index parts() const { return static_cast<Index>(args.heads) * layout.stripes; }

  template <class U = T>
  __device__ U* head_of(const Matrix& matrix, Index node, Index head) const {
    return matrix.row<U>(node) + head * args.width;
  }

  template <bool IsTarget>
  __device__ __forceinline__ End<T> end(Index node, Index head) const {
    End<T> end{};
    end.node = node;
    const Matrix& scored = IsTarget ? args.query : args.key;
    if constexpr (Score::kOneChannel) {
      end.score = scored.row<S>(node)[head];
    } else {
      end.scored = head_of(scored, node, head);
    }
    if constexpr (!IsTarget) {
      end.carried = head_of(args.value, node, head);
    } else if constexpr (!kForward) {
      end.carried = head_of(args.grad, node, head);
      end.top = args.stats.row<S>(node)[head];
      end.inverse = args.stats.row<S>(node)[args.heads + head];
      if (!kOwnsTarget) end.mean = means[node * args.heads + head];
    }
    return end;
  }

  __device__ __forceinline__ End<T> far_end(Index node, Index head) const {
    return end<!kOwnsTarget>(node, head);
  }

  __device__ __forceinline__ S keep(Index first, Index second, Index head) const {
    return !dropout.seed ? 1 : dropout.keeps(first, second, head) ? dropout.factor : 0;
  }
};

// The whole warp must construct it and call `visit` together, since groups shuffle.
template <class Walk>
class Owner {
  using Score = typename Walk::Score;
  using T = typename Walk::Stored;
  using S = typename Walk::S;
  static constexpr bool kForward = Walk::kForward, kOwnsTarget = Walk::kOwnsTarget;

 public:
  using State = Sums<T, Walk::kPass>;

  __device__ __forceinline__ Owner(const Walk& walk, Index node, Index part)
      : walk_(walk),
        head_(part / walk.layout.stripes),
        stripe_(part % walk.layout.stripes),
        own_(walk.template end<kOwnsTarget>(node, head_)) {
    if constexpr (!Score::kOneChannel) scored_ = load(own_.scored, stripe_);
    if constexpr (!kForward) carried_ = load(own_.carried, stripe_);
    weight_ = weight(stripe_);
    if constexpr (Walk::kPass == Pass::kByTarget) {
      const T* const out = walk.head_of(walk.args.out, node, head_);
      own_.mean = sum_over_head(true, [&](Index stripe) {
        return dot(held_or_loaded(carried_, own_.carried, stripe), load(out, stripe));
      });
    }
  }

  __device__ Index head() const { return head_; }
  __device__ bool is_first_lane() const { return stripe_ == 0 && walk_.layout.lane() == 0; }

  // Adds one pair if `active`. Going backward, returns the gradient of its bias.
  __device__ __forceinline__ S visit(State& sums, bool active, const End<T>& far, S bias,
                                     S keep) const {
    Slice<T> far_scored{}, far_carried{};
    if (active) {
      if constexpr (!Score::kOneChannel) far_scored = load(far.scored, stripe_);
      far_carried = load(far.carried, stripe_);
    }
    // One rounding, so that every pass finds the same score.
    const S raw = fma(sum_of_terms(active, far, far_scored), walk_.scale, bias);
    const S score = Score::activate(raw, walk_.slope);
    if constexpr (kForward) {
      if (active) {
        sums.raise_top(score);
        const S weight = exp(score - shift_for(sums.top));
        sums.total += weight;
        add_scaled(sums.first, weight * keep, far_carried);
      }
      return 0;
    } else {
      const S along = sum_over_head(active, [&](Index stripe) {
        return dot(held_or_loaded(carried_, own_.carried, stripe),
                   held_or_loaded(far_carried, far.carried, stripe));
      });
      if (!active) return 0;
      const End<T>& target = kOwnsTarget ? own_ : far;
      const S share = exp(score - shift_for(target.top)) * target.inverse;
      const S grad = raw_gradient<Score>(raw, share, keep, along, target.mean, walk_.slope);
      if constexpr (!kOwnsTarget) add_scaled(sums.second, share * keep, far_carried);
      if constexpr (Score::kOneChannel) {
        add_gradient(sums, 0, grad * walk_.scale, own_.score, far.score);
      } else {
        OX_UNROLL
        for (int i = 0; i < kHeadMultiple; ++i)
          add_gradient(sums, i, grad * walk_.scale, scored_.at[i], far_scored.at[i]);
      }
      return grad;
    }
  }

  __device__ __forceinline__ void finish(const State& sums) const {
    const AttentionArgs& args = walk_.args;
    const Index node = own_.node;
    if constexpr (kForward) {
      const S inverse = reciprocal_or_zero(sums.total);
      store(args.out, scaled(sums.first, inverse));
      if (is_first_lane()) {
        args.stats.row<S>(node)[head_] = sums.top;
        args.stats.row<S>(node)[args.heads + head_] = inverse;
      }
    } else {
      const Matrix& scored = kOwnsTarget ? args.grad_query : args.grad_key;
      if constexpr (!Score::kOneChannel) {
        store(scored, sums.first);
      } else if (is_first_lane()) {
        scored.row<S>(node)[head_] = sums.first.at[0];
      }
      if constexpr (!kOwnsTarget) {
        store(args.grad_value, sums.second);
      } else if constexpr (Score::kWeighted) {
        walk_.layout.template store_beside<T>(
            walk_.template head_of<S>(walk_.weight_shares, node, head_), stripe_, sums.second);
      }
      if (kOwnsTarget && is_first_lane()) walk_.means[node * args.heads + head_] = own_.mean;
    }
  }

 private:
  __device__ __forceinline__ Slice<T> load(const T* head, Index stripe) const {
    return walk_.layout.load(head, stripe);
  }

  __device__ __forceinline__ Slice<T> held_or_loaded(const Slice<T>& held, const T* head,
                                                     Index stripe) const {
    if (stripe == stripe_) return held;
    return load(head, stripe);
  }

  __device__ __forceinline__ void store(const Matrix& matrix, const Slice<T>& slice) const {
    walk_.layout.store(walk_.head_of(matrix, own_.node, head_), stripe_, slice);
  }

  __device__ __forceinline__ Slice<T> weight(Index stripe) const {
    if (!Score::kWeighted) return {};
    const S* const head = static_cast<const S*>(walk_.args.weight) + head_ * walk_.args.width;
    return walk_.layout.template load_beside<T>(head, stripe);
  }

  // Every stripe's group adds up the whole head in one order, so all agree on it.
  template <class Part>
  __device__ __forceinline__ S sum_over_head(bool active, Part part) const {
    S sum = 0;
    for (Index stripe = 0; active && stripe < walk_.layout.stripes; ++stripe) sum += part(stripe);
    return group_sum(sum, walk_.layout.lanes());
  }

  __device__ __forceinline__ S term(S own, S far, S weight) const {
    return Score::term(kOwnsTarget ? own : far, kOwnsTarget ? far : own, weight, walk_.slope);
  }

  __device__ __forceinline__ S sum_of_terms(bool active, const End<T>& far,
                                            const Slice<T>& far_scored) const {
    if constexpr (Score::kOneChannel) {
      return term(own_.score, far.score, 0);
    } else {
      return sum_over_head(active, [&](Index stripe) {
        const Slice<T> own = held_or_loaded(scored_, own_.scored, stripe);
        const Slice<T> other = held_or_loaded(far_scored, far.scored, stripe);
        Slice<T> weights = weight_;
        if (stripe != stripe_) weights = weight(stripe);
        S sum = 0;
        OX_UNROLL
        for (int i = 0; i < kHeadMultiple; ++i) sum += term(own.at[i], other.at[i], weights.at[i]);
        return sum;
      });
    }
  }

  __device__ __forceinline__ void add_gradient(State& sums, int slot, S grad, S own, S far) const {
    const auto term = Score::gradient(kOwnsTarget ? own : far, kOwnsTarget ? far : own,
                                      weight_.at[slot], walk_.slope);
    sums.first.at[slot] += grad * (kOwnsTarget ? term.query : term.key);
    if (kOwnsTarget && Score::kWeighted) sums.second.at[slot] += grad * term.weight;
  }

  const Walk& walk_;
  const Index head_, stripe_;
  End<T> own_;
  Slice<T> scored_{}, carried_{}, weight_;
};

// Calls `body` with the forward walk, or with the two backward ones in order.
template <class Body>
void each_walk(const AttentionArgs& args, Context& context, Body body) {
  with_float_type(args.dtype, [&](auto stored) {
    with_score(args.score, [&](auto score) {
      using T = decltype(stored);
      using Score = decltype(score);
      using S = Accumulator<T>;
      if (!args.backward) return body(Walk<Score, T, Pass::kForward>(args));
      S* const means = static_cast<S*>(context.scratch(args.targets * args.heads * sizeof(S)));
      Matrix shares{nullptr, args.heads * args.width};
      if (Score::kWeighted) shares.data = context.scratch(args.targets * shares.stride * sizeof(S));
      body(Walk<Score, T, Pass::kByTarget>(args, means, shares));
      if (Score::kWeighted) {
        sum_rows(static_cast<S*>(args.grad_weight), shares.stride, shares.row<S>(0), args.targets,
                 context);
      }
      body(Walk<Score, T, Pass::kBySource>(args, means));
    });
  });
}

}  // namespace ox::cuda
