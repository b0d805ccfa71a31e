// Attention dropout. Whether a pair is dropped is a function of the seed, the head and a two-word
// counter, so every pass recomputes it and nothing is stored. The counter is (edge, 0) over edges
// and (target, source) over all pairs. The generator is Threefry-2x32 with 13 rounds (Salmon et
// al., 2011).
#pragma once

#include "common/kernels.h"

namespace ox {

// Returns the first word of the hash. Bits is uint32_t, or a SIMD vector of them.
template <class Bits>
OX_INLINE Bits threefry(Bits a, Bits b, Bits key0, Bits key1) {
  const int rotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  const Bits keys[3] = {key0, key1, key0 ^ key1 ^ 0x1bd11bdau};
  OX_UNROLL
  for (unsigned round = 0; round < 13; ++round) {
    if (round % 4 == 0) {
      a += keys[round / 4 % 3];
      b += keys[(round / 4 + 1) % 3] + round / 4;
    }
    a += b;
    b = ((b << rotations[round % 8]) | (b >> (32 - rotations[round % 8]))) ^ a;
  }
  return a;
}

template <class Scalar>
struct Dropout {
  const Index* seed;  // on the device; null without dropout
  uint32_t threshold;
  Scalar factor;  // for the pairs that are kept

  explicit OX_INLINE Dropout(const AttentionArgs& args)
      : seed(args.seed),
        threshold(static_cast<uint32_t>(min(args.dropout * 4294967296.0, 4294967295.0))),
        factor(static_cast<Scalar>(args.dropout < 1 ? 1 / (1 - args.dropout) : 0)) {}

  template <class Bits>
  OX_INLINE auto keeps(Bits first, Bits second, Bits head) const {
    return threefry<Bits>(first, second, Bits{} + seed[0], head ^ seed[1]) >= threshold;
  }
};

}  // namespace ox
