// The radial bias: a uniform cubic B-spline of the distance between two nodes. Distances are in
// units of the knots' spacing, and stop at the last knot. Between knots i and i + 1, the spline
// reads the coefficients i to i + 3. U is a scalar or a SIMD vector, of S.
#pragma once

#include "common/pack.h"

namespace ox {

constexpr int kAxes = 3, kWindow = 4;

// The spline between two knots, as a polynomial of the fraction of the way.
template <class U, class S>
struct Cubic {
  U constant, linear, square, cube;

  // Equal coefficients give exact zeros, so the slope is zero at distance 0 and past the cutoff.
  explicit OX_INLINE Cubic(const Pack<U, kWindow>& window) {
    const U down = window.at[0] - window.at[1], up = window.at[2] - window.at[1];
    linear = (window.at[2] - window.at[0]) * S{0.5};
    square = (down + up) * S{0.5};
    cube = (window.at[3] - window.at[0]) * (S{1} / 6) - up * S{0.5};
    constant = window.at[1] + square * (S{1} / 3);
  }

  OX_INLINE U value(U t) const { return constant + t * (linear + t * (square + t * cube)); }
  OX_INLINE U slope(U t) const { return linear + t * (2 * square + 3 * t * cube); }
};

// Returns the gradients of a window's coefficients, given that of the value at fraction `t`.
template <class S, class U>
OX_INLINE Pack<U, kWindow> window_gradients(U grad, U t) {
  const U sixth = grad * (S{1} / 6), rest = 1 - t;
  return {{sixth * rest * rest * rest, sixth * (4 + t * t * (3 * t - 6)),
           sixth * (4 + rest * rest * (3 * rest - 6)), sixth * t * t * t}};
}

}  // namespace ox
