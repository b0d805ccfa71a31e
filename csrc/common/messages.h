// The arithmetic of `messages`, for one channel of one edge. U is a scalar or a SIMD vector, and
// `Math` is as in common/activations.h.
//
// The backward pass finds a maximum's ties by making each message again. So a backend must round
// a term in the same way in every pass.
#pragma once

#include "common/activations.h"

namespace ox {

template <Activation Kind, class Math, class U, class S>
OX_INLINE Activated<U> activated_term(U z, S slope) {
  if constexpr (Kind == Activation::kIdentity) {
    return {z, U{} + 1};
  } else if constexpr (Kind == Activation::kSoftplus) {
    return softplus<S>(z, Math::exp(-magnitude(z)));
  } else {
    return activated<Kind, Math>(z, slope);
  }
}

// Stands for a value of an enum that is known at compile time.
template <auto Value>
struct Constant {
  static constexpr auto kValue = Value;
};

// A mean and kNone differ from a sum only before and after the arithmetic here.
template <class Body>
OX_INLINE void with_combine(Combine kind, Body body) {
  switch (kind) {
    case Combine::kMax: return body(Constant<Combine::kMax>{});
    case Combine::kMin: return body(Constant<Combine::kMin>{});
    case Combine::kNormalized: return body(Constant<Combine::kNormalized>{});
    case Combine::kSoftmax: return body(Constant<Combine::kSoftmax>{});
    default: return body(Constant<Combine::kSum>{});
  }
}

// How many fields of a Combined a reduction uses.
OX_INLINE constexpr int fields_of(Combine kind) {
  if (kind == Combine::kSum || kind == Combine::kMean || kind == Combine::kNone) return 1;
  return kind == Combine::kSoftmax ? 3 : 2;
}

// Some of a target's messages, combined.
template <class U>
struct Combined {
  U result;  // their sum or extreme
  U total;   // the number of ties, or the sum of the gates. Once finished, its reciprocal
  U peak;    // the highest score of a softmax, to which the other fields are relative
};

template <class U>
struct MessageGradients {
  U weight, gate, value;
};

template <Combine Kind, class Math, class U, class S>
struct Combiner {
  static constexpr bool kIsExtreme = Kind == Combine::kMax || Kind == Combine::kMin;

  static OX_INLINE Combined<U> empty() {
    if constexpr (Kind == Combine::kMax) return {minus_infinity<U>(), U{}, U{}};
    if constexpr (Kind == Combine::kMin) return {-minus_infinity<U>(), U{}, U{}};
    // A finite peak lets a score of minus infinity weigh nothing, and make no NaN.
    return {U{}, U{}, U{} - static_cast<S>(sizeof(S) == 4 ? __FLT_MAX__ : __DBL_MAX__)};
  }

  static OX_INLINE Combined<U> message(U weight, U gate, U value) {
    if constexpr (Kind == Combine::kSoftmax) return {weight * value, U{} + 1, gate};
    return {weight * gate * value, kIsExtreme ? U{} + 1 : gate, U{}};
  }

  static OX_INLINE Combined<U> merged(const Combined<U>& a, const Combined<U>& b) {
    if constexpr (kIsExtreme) {
      const auto is_beyond = Kind == Combine::kMax ? b.result > a.result : b.result < a.result;
      const U ties = b.result == a.result ? a.total + b.total : a.total;
      const U best = is_beyond ? b.result : a.result;
      return {b.result != b.result ? b.result : best, is_beyond ? b.total : ties, U{}};
    } else if constexpr (Kind == Combine::kSoftmax) {
      const U rise = b.peak - a.peak, lower = Math::exp(-magnitude(rise)), one = U{} + 1;
      const U of_a = rise > 0 ? lower : one, of_b = rise > 0 ? one : lower;
      return {a.result * of_a + b.result * of_b, a.total * of_a + b.total * of_b,
              rise > 0 ? b.peak : a.peak};
    } else {
      return {a.result + b.result, a.total + b.total, U{}};
    }
  }

  // For all of a target's messages, if it has any. `divisor` is 1 but for a mean.
  static OX_INLINE Combined<U> finished(const Combined<U>& all, S divisor, S eps) {
    if constexpr (Kind == Combine::kSum) return {all.result / divisor, U{}, U{}};
    const U total = all.total + eps;
    const U scale = total == 0 ? U{} : 1 / total;
    if constexpr (kIsExtreme) return {all.result, scale, U{}};
    return {total == 0 ? all.result * 0 : all.result / total, scale, all.peak};
  }

  // `grad` is that of the target's result, and `all` is what `finished` returned.
  static OX_INLINE MessageGradients<U> gradients(U weight, U gate, U value, U grad,
                                                 const Combined<U>& all) {
    if constexpr (Kind != Combine::kSum) grad *= all.total;
    if constexpr (kIsExtreme) grad = message(weight, gate, value).result == all.result ? grad : U{};
    if constexpr (Kind == Combine::kSoftmax) {
      grad *= Math::exp(gate - all.peak);
      return {grad * value, grad * (weight * value - all.result), grad * weight};
    }
    const U through_gate =
        Kind == Combine::kNormalized ? weight * value - all.result : weight * value;
    return {grad * gate * value, grad * through_gate, grad * weight * gate};
  }
};

OX_INLINE bool wants_edge_gradients(const MessagesArgs& args) {
  return args.value.grad.edge.data || args.value.grad.map.data || args.gate.grad.edge.data ||
         args.gate.grad.map.data || args.grad_weight.data;
}

// The most partial sums to keep of the maps' gradients: together they stay far smaller than a
// message for each edge would be, or else small outright.
OX_INLINE int64_t most_map_partials(const MessagesArgs& args) {
  const int64_t rows = int64_t{args.value.grad.map.data ? args.value.map_rows : 0} +
                       (args.gate.grad.map.data ? args.gate.map_rows : 0);
  if (rows == 0) return kMaxCount;
  const int64_t affordable = max<int64_t>(args.by_target.entries / 8, (1 << 18) / args.width);
  return max<int64_t>(affordable / rows, 1);
}

}  // namespace ox
