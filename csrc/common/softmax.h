// The arithmetic of a softmax that the attention kernels share. U is a scalar or a SIMD vector.
#pragma once

#include "common/kernels.h"

namespace ox {

// What to subtract from scores whose highest is `top`. Zero if all are masked, so they weigh zero.
template <class U>
OX_INLINE U shift_for(U top) {
  return top == minus_infinity<U>() ? U{} : top;
}

template <class U>
OX_INLINE U reciprocal_or_zero(U total) {
  return total == 0 ? U{} : 1 / total;
}

// The gradient of a pair's score before `activate`. `keep` is its dropout factor, `along` is
// grad . value[source], and `mean` is grad . out[target].
template <class Score, class U, class S>
OX_INLINE U raw_gradient(U raw, U probability, U keep, U along, U mean, S slope) {
  return probability * (keep * along - mean) * Score::activate_gradient(raw, slope);
}

}  // namespace ox
