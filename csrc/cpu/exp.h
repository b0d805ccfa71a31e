#pragma once

#include "cpu/simd.h"

namespace ox::cpu::OX_ISA {

// e^x in each lane, for x up to about zero, within 2 units in the last place. Results that would be
// subnormal are zero, and NaN stays NaN. With x = n ln 2 + r, it is 2^n times a polynomial in r.
template <class V>
OX_INLINE V exp_of(V x) {
  constexpr int kLanes = sizeof(V) / sizeof(x[0]);
  if constexpr (sizeof(x[0]) == 4) {
    // Adding this rounds to an integer, and leaves that plus the exponent's bias in the low bits.
    constexpr float kRounder = 0x1.8p23f + 127;
    const V rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
    const V r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
    // The minimax fit on |r| <= ln 2 / 2 that gives exactly 1 at 0.
    V sum = r * 0.00829031473f + 0.04189793f;
    sum = sum * r + 0.166676362f;
    sum = sum * r + 0.499991495f;
    sum = sum * r + 0.999999707f;
    sum = sum * r + 1.0f;
    return x < -87.0f ? V{} : sum * (V)((Vector<uint32_t, kLanes>)rounded << 23);
  } else {
    constexpr double kRounder = 0x1.8p52 + 1023;
    const V rounded = x * 1.4426950408889634 + kRounder, n = rounded - kRounder;
    const V r = (x - n * 0.693145751953125) - n * 1.4286068203094173e-6;
    V sum = V{} + 1;
    OX_UNROLL
    for (int power = 13; power > 0; --power) sum = sum * (r * (1.0 / power)) + 1;
    return x < -708.0 ? V{} : sum * (V)((Vector<uint64_t, kLanes>)rounded << 52);
  }
}

struct Exp {
  template <class V>
  OX_INLINE V operator()(V x) const {
    return exp_of(x);
  }
};

// See common/activations.h.
struct Math {
  template <class V>
  static OX_INLINE V exp(V x) {
    return exp_of(x);
  }

  // Uses the Taylor series near zero, where subtracting 1 would lose digits.
  template <class V>
  static OX_INLINE V expm1(V x) {
    using S = std::remove_reference_t<decltype(+x[0])>;
    V sum = V{} + 1;
    OX_UNROLL
    for (int power = sizeof(S) == 4 ? 7 : 13; power > 1; --power)
      sum = sum * x * (S{1} / power) + 1;
    return x > S{-0.375} ? x * sum : exp_of(x) - 1;
  }

  template <class V>
  static OX_INLINE V erfc(V x) {
    if constexpr (sizeof(x[0]) == 4) {
      // The minimax fit of erfc(x) e^(x^2) on [0, 9.5], with a relative error of 4e-7.
      const float fit[] = {0.0528892937f, -0.299177087f, 0.507046456f, -0.195968532f,
                           0.304845804f,  0.174916127f,  0.230010712f, 0.225436844f};
      const V t = 1 / (1 + 0.4f * x);
      V sum{};
      OX_UNROLL
      for (const float coefficient : fit) sum = (sum + coefficient) * t;
      return sum * exp_of(-x * x);
    } else {
      for (unsigned lane = 0; lane < sizeof(V) / 8; ++lane) x[lane] = __builtin_erfc(x[lane]);
      return x;
    }
  }
};

}  // namespace ox::cpu::OX_ISA
