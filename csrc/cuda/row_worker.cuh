// The arithmetic of one row of an attention pass. A lane group holds one stripe of one head of the
// row's node, and visits each of that node's neighbours.
#pragma once

#include "cuda/attention_pass.cuh"
#include "cuda/edge_vectors.cuh"

namespace ox::cuda {

// A neighbour, with its pair's bias and dropout factor. An inactive pair adds nothing, but its
// neighbour is still read.
template <class T>
struct Pair {
  Endpoint<T> neighbour;
  Accumulator<T> bias, keep;
  bool active;
  Index edge = 0;  // for its vector
};

// Adds a row's pairs to a State, and writes the row's results. The whole warp must construct it and
// call `visit` together, since lane groups shuffle.
template <class AttentionPass>
class RowWorker {
  using Score = typename AttentionPass::Score;
  using T = typename AttentionPass::Stored;
  using S = typename AttentionPass::S;
  static constexpr bool kForward = AttentionPass::kForward,
                        kRowIsTarget = AttentionPass::kRowIsTarget;

 public:
  using State = typename AttentionPass::State;

  __device__ __forceinline__ RowWorker(const AttentionPass& pass, Index node, Index part)
      : pass_(pass),
        head_(AttentionPass::kStriped ? part / pass.layout.stripes : part),
        stripe_(AttentionPass::kStriped ? part % pass.layout.stripes : 0),
        own_(pass.template endpoint<kRowIsTarget>(node, head_)) {
    if constexpr (!Score::kOneChannel) query_or_key_ = load(own_.query_or_key, stripe_);
    if constexpr (!kForward) value_or_grad_ = load(own_.value_or_grad, stripe_);
    weight_ = weight(stripe_);
    if constexpr (AttentionPass::kPass == Pass::kByTarget) {
      const T* const out = pass.head_of(pass.args.out, node, head_);
      own_.delta =
          lane_group_sum(partial_dot(out, load(out, stripe_), NoVector{}), pass.layout.lanes()) -
          pass.grad_lse_factor * pass.grad_lse.template row<S>(node)[head_];
    }
  }

  __device__ Index head() const { return head_; }
  __device__ bool is_first_lane() const { return stripe_ == 0 && pass_.layout.lane() == 0; }

  // Adds the active pairs. Their loads, shuffles and exponentials are independent, so they overlap.
  // Going backward, returns the gradients of their biases.
  template <int N>
  __device__ __forceinline__ Pack<S, N> visit(State& state, const Pack<Pair<T>, N>& pairs) const {
    Slice<T> neighbour_query_or_key[N], neighbour_value_or_grad[N];
    KeyVector vectors[N];
    OX_UNROLL
    for (int i = 0; i < N; ++i) {
      if constexpr (!Score::kOneChannel)
        neighbour_query_or_key[i] = load(pairs.at[i].neighbour.query_or_key, stripe_);
      neighbour_value_or_grad[i] = load(pairs.at[i].neighbour.value_or_grad, stripe_);
      if constexpr (Score::kHasEdgeVectors)
        vectors[i] = {pairs.at[i].edge, load_vector(pairs.at[i].edge, stripe_)};
    }
    Pack<S, N> raw, grad_prob, grads{};
    OX_UNROLL
    for (int i = 0; i < N; ++i) {
      const Endpoint<T>& neighbour = pairs.at[i].neighbour;
      raw.at[i] = partial_score(neighbour, neighbour_query_or_key[i], vectors[i]);
      if constexpr (!kForward)
        grad_prob.at[i] =
            partial_dot(neighbour.value_or_grad, neighbour_value_or_grad[i], in_value(vectors[i]));
    }
    if constexpr (!Score::kOneChannel) raw = lane_group_sums(raw, pass_.layout.lanes());
    if constexpr (!kForward) grad_prob = lane_group_sums(grad_prob, pass_.layout.lanes());

    S scores[N], batch_max = minus_infinity<S>();
    OX_UNROLL
    for (int i = 0; i < N; ++i) {
      // One rounding, so that every pass finds the same score.
      raw.at[i] = fma(raw.at[i], pass_.scale, pairs.at[i].bias);
      scores[i] = Score::activate(raw.at[i], pass_.slope);
      if (pairs.at[i].active && scores[i] > batch_max) batch_max = scores[i];
    }
    if constexpr (kForward) state.update_max(batch_max);

    OX_UNROLL
    for (int i = 0; i < N; ++i) {
      const Pair<T>& pair = pairs.at[i];
      if (!pair.active) continue;
      if constexpr (kForward) {
        const S weight = exp(scores[i] - shift_for(state.row_max));
        state.row_sum += weight;
        add_scaled(state.acc, weight * pair.keep,
                   plus(neighbour_value_or_grad[i], in_value(vectors[i]), stripe_));
      } else {
        const Endpoint<T>& target = kRowIsTarget ? own_ : pair.neighbour;
        const S prob = exp(scores[i] - shift_for(target.row_max)) * target.inv_sum;
        grads.at[i] = raw_gradient<Score>(raw.at[i], prob, pair.keep, grad_prob.at[i], target.delta,
                                          pass_.slope);
        if constexpr (!kRowIsTarget)
          add_scaled(state.second, prob * pair.keep, neighbour_value_or_grad[i]);
        add_gradients(state, grads.at[i] * pass_.scale, pair.neighbour, neighbour_query_or_key[i],
                      vectors[i]);
        if constexpr (Score::kHasEdgeVectors && kRowIsTarget) {
          if (pass_.weights.data && is_first_lane())
            pass_.weights.template row<S>(pair.edge)[head_] = prob * pair.keep;
        }
      }
    }
    return grads;
  }

  __device__ __forceinline__ void finish(const State& state) const {
    const AttentionArgs& args = pass_.args;
    const Index node = own_.node;
    if constexpr (kForward) {
      const S inv_sum = reciprocal_or_zero(state.row_sum);
      store(args.out, scaled(state.acc, inv_sum));
      if (is_first_lane()) {
        args.stats.row<S>(node)[head_] = state.row_max;
        args.stats.row<S>(node)[args.heads + head_] = inv_sum;
      }
    } else {
      const Matrix& grad = kRowIsTarget ? args.grad_query : args.grad_key;
      if constexpr (!Score::kOneChannel) {
        store(grad, state.first);
      } else if (is_first_lane()) {
        grad.row<S>(node)[head_] = state.first.at[0];
      }
      if constexpr (!kRowIsTarget) {
        store(args.grad_value, state.second);
      } else if constexpr (Score::kWeighted) {
        pass_.layout.template store_accumulators<T>(
            pass_.template head_of<S>(pass_.grad_weight_partials, node, head_), stripe_,
            state.second);
      }
      if (kRowIsTarget && is_first_lane()) pass_.deltas[node * args.heads + head_] = own_.delta;
    }
  }

 private:
  struct NoVector {};
  struct EdgeVector {
    Index edge;
    Slice<T> held;  // this lane's own stripe
  };
  using KeyVector = std::conditional_t<Score::kHasEdgeVectors, EdgeVector, NoVector>;

  __device__ __forceinline__ Slice<T> load_vector(Index edge, Index stripe) const {
    return edge_vector<T>(pass_.args.vectors, pass_.layout, edge, head_ * pass_.args.width, stripe);
  }

  static __device__ __forceinline__ auto in_value(const KeyVector& vector) {
    if constexpr (Score::kVectorInValue) {
      return vector;
    } else {
      return NoVector{};
    }
  }

  // Adds one stripe of an edge's vector to a slice, if that is the source's.
  template <bool IsSource = true, class Added>
  __device__ __forceinline__ Slice<T> plus(Slice<T> slice, const Added& vector,
                                           Index stripe) const {
    if constexpr (IsSource && std::is_same_v<Added, EdgeVector>) {
      if (stripe == stripe_) {
        add_scaled(slice, S{1}, vector.held);
      } else {
        add_scaled(slice, S{1}, load_vector(vector.edge, stripe));
      }
    }
    return slice;
  }

  __device__ __forceinline__ Slice<T> load(const T* head, Index stripe) const {
    return pass_.layout.load(head, stripe);
  }

  __device__ __forceinline__ Slice<T> held_or_loaded(const Slice<T>& held, const T* head,
                                                     Index stripe) const {
    if (stripe == stripe_) return held;
    return load(head, stripe);
  }

  __device__ __forceinline__ void store(const Matrix& matrix, const Slice<T>& slice) const {
    pass_.layout.store(pass_.head_of(matrix, own_.node, head_), stripe_, slice);
  }

  __device__ __forceinline__ Slice<T> weight(Index stripe) const {
    if (!Score::kWeighted) return {};
    const S* const head = static_cast<const S*>(pass_.args.weight) + head_ * pass_.args.width;
    return pass_.layout.template load_accumulators<T>(head, stripe);
  }

  // Returns this lane's part of a sum over the head. Every stripe's lane group adds up the whole
  // head in one order, so all agree on it.
  template <class Part>
  __device__ __forceinline__ S partial_sum(Part part) const {
    if constexpr (!AttentionPass::kStriped) return part(stripe_);
    S sum = 0;
    for (Index stripe = 0; stripe < pass_.layout.stripes; ++stripe) sum += part(stripe);
    return sum;
  }

  // Returns this lane's part of value_or_grad . head. `held` is its own slice of `head`.
  template <class Added>
  __device__ __forceinline__ S partial_dot(const T* head, const Slice<T>& held,
                                           const Added& vector) const {
    return partial_sum([&](Index stripe) {
      return dot(plus<!kRowIsTarget>(held_or_loaded(value_or_grad_, own_.value_or_grad, stripe),
                                     vector, stripe),
                 plus<kRowIsTarget>(held_or_loaded(held, head, stripe), vector, stripe));
    });
  }

  __device__ __forceinline__ S term(S own, S neighbour, S weight) const {
    return Score::term(kRowIsTarget ? own : neighbour, kRowIsTarget ? neighbour : own, weight,
                       pass_.slope);
  }

  __device__ __forceinline__ S partial_score(const Endpoint<T>& neighbour,
                                             const Slice<T>& neighbour_query_or_key,
                                             const KeyVector& vector) const {
    if constexpr (Score::kOneChannel) {
      return term(own_.score, neighbour.score, 0);
    } else {
      return partial_sum([&](Index stripe) {
        const Slice<T> own = plus<!kRowIsTarget>(
            held_or_loaded(query_or_key_, own_.query_or_key, stripe), vector, stripe);
        const Slice<T> other = plus<kRowIsTarget>(
            held_or_loaded(neighbour_query_or_key, neighbour.query_or_key, stripe), vector, stripe);
        Slice<T> weights = weight_;
        if (stripe != stripe_) weights = weight(stripe);
        S sum = 0;
        OX_UNROLL
        for (int i = 0; i < kHeadMultiple; ++i) sum += term(own.at[i], other.at[i], weights.at[i]);
        return sum;
      });
    }
  }

  __device__ __forceinline__ void add_gradient(State& state, int reg, S grad, S own,
                                               S neighbour) const {
    const auto term = Score::gradient(kRowIsTarget ? own : neighbour,
                                      kRowIsTarget ? neighbour : own, weight_.at[reg], pass_.slope);
    state.first.at[reg] += grad * (kRowIsTarget ? term.query : term.key);
    if constexpr (kRowIsTarget && Score::kWeighted) state.second.at[reg] += grad * term.weight;
  }

  __device__ __forceinline__ void add_gradients(State& state, S grad, const Endpoint<T>& neighbour,
                                                const Slice<T>& neighbour_query_or_key,
                                                const KeyVector& vector) const {
    if constexpr (Score::kOneChannel) {
      add_gradient(state, 0, grad, own_.score, neighbour.score);
    } else {
      const Slice<T> own = plus<!kRowIsTarget>(query_or_key_, vector, stripe_);
      const Slice<T> other = plus<kRowIsTarget>(neighbour_query_or_key, vector, stripe_);
      OX_UNROLL
      for (int i = 0; i < kHeadMultiple; ++i) {
        add_gradient(state, i, grad, own.at[i], other.at[i]);
      }
    }
  }

  const AttentionPass& pass_;
  const Index head_, stripe_;
  Endpoint<T> own_;
  Slice<T> query_or_key_{}, value_or_grad_{}, weight_;
};

}  // namespace ox::cuda
