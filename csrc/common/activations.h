// Elementwise activations and their derivatives, as torch defines them. U is a scalar or a SIMD
// vector. `Math` supplies exp and expm1 for arguments up to zero, and erfc from zero on.
#pragma once

#include "common/kernels.h"
#include "common/pack.h"

namespace ox {

template <class U>
struct Activated {
  U value, derivative;
};

template <class U>
OX_INLINE U magnitude(U z) {
  return z < 0 ? -z : z;
}

template <class U>
OX_INLINE Activated<U> sigmoid(U z, U exp_of_minus_magnitude) {
  const U larger = 1 / (1 + exp_of_minus_magnitude), smaller = exp_of_minus_magnitude * larger;
  return {z > 0 ? larger : smaller, larger * smaller};
}

// log(1 + x) for x in [0, 1], as the series of 2 atanh(x / (2 + x)).
template <class S, class U>
OX_INLINE U log_of_one_plus(U x) {
  const U ratio = x / (2 + x), square = ratio * ratio;
  // Two chains of half the length, which the processor runs side by side.
  constexpr int kLast = sizeof(S) == 4 ? 13 : 29;
  const U fourth = square * square;
  U even = U{} + S{2} / kLast, odd = U{} + S{2} / (kLast + 2);
  OX_UNROLL
  for (int power = kLast - 4; power > 0; power -= 4) {
    even = even * fourth + S{2} / power;
    odd = odd * fourth + S{2} / (power + 2);
  }
  return (even + odd * square) * ratio;
}

// Like torch's, it is the identity above 20.
template <class S, class U>
OX_INLINE Activated<U> softplus(U z, U exp_of_minus_magnitude) {
  const U small = z > 20 ? U{} : exp_of_minus_magnitude;
  return {(z > 0 ? z : U{}) + log_of_one_plus<S>(small), sigmoid(z, small).value};
}

template <Activation Kind, class Math, class U, class S>
OX_INLINE Activated<U> activated(U z, S slope) {
  const U zero{}, one = zero + 1;
  if constexpr (Kind == Activation::kRelu) {
    return {z <= 0 ? zero : z, z <= 0 ? zero : one};
  } else if constexpr (Kind == Activation::kLeakyRelu) {
    return {z > 0 ? z : z * slope, z > 0 ? one : zero + slope};
  } else if constexpr (Kind == Activation::kElu) {
    const U low = z > 0 ? zero : z;
    return {z > 0 ? z : Math::expm1(low), Math::exp(low)};
  } else if constexpr (Kind == Activation::kGelu) {
    const U tail = S{0.5} * Math::erfc(magnitude(z) * static_cast<S>(0.70710678118654752));
    const U below = z > 0 ? 1 - tail : tail;
    const U density = Math::exp(S{-0.5} * z * z) * static_cast<S>(0.39894228040143268);
    return {z * below, below + z * density};
  } else if constexpr (Kind == Activation::kTanh) {
    const U drop = Math::expm1(-2 * magnitude(z)), size = -drop / (2 + drop);
    return {z < 0 ? -size : size, 1 - size * size};
  } else {
    const Activated<U> gate = sigmoid(z, Math::exp(-magnitude(z)));
    if constexpr (Kind == Activation::kSigmoid) return gate;
    if constexpr (Kind == Activation::kSoftplus) return {zero, gate.value};
    return {z * gate.value, gate.value + z * gate.derivative};
  }
}

template <Activation Kind, class Math, bool Derivative, class U, int N, class S>
OX_INLINE Pack<U, N> activate_each(Pack<U, N> z, S slope) {
  OX_UNROLL
  for (int i = 0; i < N; ++i) {
    const Activated<U> both = activated<Kind, Math>(z.at[i], slope);
    z.at[i] = Derivative ? both.derivative : both.value;
  }
  return z;
}

OX_INLINE bool is_smooth(Activation kind) { return kind > Activation::kLeakyRelu; }

// Applies an activation, or its derivative, chosen at run time. The smooth ones share their
// compiled kernels. ReLU and LeakyReLU have their own, which need few registers.
template <bool Smooth, class Math, bool Derivative, class U, int N, class S>
OX_INLINE Pack<U, N> activate(Activation kind, const Pack<U, N>& z, S slope) {
  using A = Activation;
  if constexpr (Smooth) {
    if (Derivative && kind == A::kSoftplus)
      return activate_each<A::kSoftplus, Math, true>(z, slope);
    switch (kind) {
      case A::kElu: return activate_each<A::kElu, Math, Derivative>(z, slope);
      case A::kGelu: return activate_each<A::kGelu, Math, Derivative>(z, slope);
      case A::kSilu: return activate_each<A::kSilu, Math, Derivative>(z, slope);
      case A::kTanh: return activate_each<A::kTanh, Math, Derivative>(z, slope);
      default: return activate_each<A::kSigmoid, Math, Derivative>(z, slope);
    }
  } else {
    if (kind == A::kRelu) return activate_each<A::kRelu, Math, Derivative>(z, slope);
    return activate_each<A::kLeakyRelu, Math, Derivative>(z, slope);
  }
}

}  // namespace ox
