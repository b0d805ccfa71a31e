// The arithmetic of a softmax that the attention kernels share. For one head of one target, whose
// pairs have the scores s[j]:
//   row_max        max of s[j]
//   row_sum        sum of exp(s[j] - row_max)
//   inv_sum        1 / row_sum, or 0 if all pairs are masked
//   rescale        exp(old row_max - new row_max), which earlier sums are multiplied by
//   prob[j]        exp(s[j] - row_max) * inv_sum
//   keep[j]        the dropout factor: 0 or 1 / (1 - p)
//   out            sum of prob[j] * keep[j] * value[j]
//   grad_prob[j]   grad . value[j], the gradient of prob[j] * keep[j]
//   lse            row_max + log(row_sum), by which softmaxes over parts of a row merge
//   delta          grad . out - grad_lse
// U is a scalar or a SIMD vector.
#pragma once

#include "common/kernels.h"

namespace ox {

// Returns what to subtract from a row's scores: `row_max`, or zero if all are masked, so that they
// weigh zero.
template <class U>
OX_INLINE U shift_for(U row_max) {
  return row_max == minus_infinity<U>() ? U{} : row_max;
}

template <class U>
OX_INLINE U reciprocal_or_zero(U row_sum) {
  return row_sum == 0 ? U{} : 1 / row_sum;
}

// Returns the gradient of a pair's raw score, which is its score before `activate`.
template <class Score, class U, class S>
OX_INLINE U raw_gradient(U raw, U prob, U keep, U grad_prob, U delta, S slope) {
  return prob * (keep * grad_prob - delta) * Score::activate_gradient(raw, slope);
}

}  // namespace ox
