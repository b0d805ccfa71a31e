// Attention scores. Every kernel computes, for a query q, a key k and a learned weight w,
//
//   score = activate(scale * sum over channels of term(q, k, w) + bias)
//
// A score supplies `term` and its gradient, and may supply `activate` and its gradient. U is a
// scalar or a SIMD vector. Heads are padded with zeros, so term(0, 0, 0) must be 0.
#pragma once

#include "common/kernels.h"

namespace ox {

template <class U>
struct TermGradient {
  U query, key, weight;
};

// LeakyReLU is `z` times this. As in torch, zero takes the sloped side.
template <class U, class S>
OX_INLINE U leaky_factor(U z, S slope) {
  return z > 0 ? U{} + 1 : U{} + slope;
}

struct PlainScore {
  static constexpr bool kOneChannel = false;  // queries and keys have one value for each head
  static constexpr bool kWeighted = false;
  static constexpr bool kVectorInValue = false;   // an edge's vector goes into the value too
  static constexpr bool kHasEdgeVectors = false;  // see cuda/edge_vectors.cuh

  template <class U, class S>
  static OX_INLINE U activate(U raw, S) {
    return raw;
  }

  template <class U, class S>
  static OX_INLINE U activate_gradient(U, S) {
    return U{} + 1;
  }
};

struct DotScore : PlainScore {
  static constexpr bool kVectorInValue = true;

  template <class U, class S>
  static OX_INLINE U term(U q, U k, U, S) {
    return q * k;
  }

  template <class U, class S>
  static OX_INLINE TermGradient<U> gradient(U q, U k, U, S) {
    return {k, q, U{}};
  }
};

struct Gatv2Score : PlainScore {
  static constexpr bool kWeighted = true;

  template <class U, class S>
  static OX_INLINE U term(U q, U k, U w, S slope) {
    const U z = q + k;
    return z * (z > 0 ? w : w * slope);
  }

  template <class U, class S>
  static OX_INLINE TermGradient<U> gradient(U q, U k, U w, S slope) {
    const U z = q + k, inner = z > 0 ? w : w * slope;
    return {inner, inner, z > 0 ? z : z * slope};
  }
};

struct GatScore : PlainScore {
  static constexpr bool kOneChannel = true;

  template <class U, class S>
  static OX_INLINE U term(U q, U k, U, S) {
    return q + k;
  }

  template <class U, class S>
  static OX_INLINE TermGradient<U> gradient(U, U, U, S) {
    return {U{} + 1, U{} + 1, U{}};
  }

  // Minus infinity masks a pair whatever the slope.
  template <class U, class S>
  static OX_INLINE U activate(U raw, S slope) {
    return ((raw > 0) | (raw == minus_infinity<U>())) ? raw : raw * slope;
  }

  template <class U, class S>
  static OX_INLINE U activate_gradient(U raw, S slope) {
    return leaky_factor(raw, slope);
  }
};

template <class Body>
void with_score(Score score, Body body) {
  switch (score) {
    case Score::kGat: return body(GatScore{});
    case Score::kGatv2: return body(Gatv2Score{});
    default: return body(DotScore{});
  }
}

}  // namespace ox
