#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <initializer_list>

#include "common/dtype.h"
#include "common/pack.h"
#include "common/views.h"

namespace ox::cuda {

template <class T>
OX_INLINE Accumulator<T> widen(T value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return __half2float(__ushort_as_half(value.bits));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return __bfloat162float(__ushort_as_bfloat16(value.bits));
  } else {
    return value;
  }
}

template <class T>
OX_INLINE T narrow(Accumulator<T> value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return {__half_as_ushort(__float2half_rn(value))};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
  } else {
    return value;
  }
}

// See common/pack.h. A wide tile is one 16-byte access; a narrow one is a single element.
template <class T, bool Wide>
struct Tile {
  using Stored = T;
  using Scalar = Accumulator<T>;
  using Unit = Scalar;
  static constexpr int kWidth = Wide ? 16 / sizeof(T) : 1;
  static constexpr int kUnits = kWidth;
  static constexpr int kAlignment = Wide ? 16 : sizeof(Unit);
  using Word = std::conditional_t<Wide, uint4, T>;

  static OX_INLINE Pack<Unit, kUnits> load(const T* from) {
    const Word word = *reinterpret_cast<const Word*>(from);
    T stored[kWidth];
    memcpy(stored, &word, sizeof word);
    Pack<Unit, kUnits> values;
    OX_UNROLL
    for (int i = 0; i < kUnits; ++i) values.at[i] = widen(stored[i]);
    return values;
  }

  static OX_INLINE void store(T* to, const Pack<Unit, kUnits>& values) {
    T stored[kWidth];
    OX_UNROLL
    for (int i = 0; i < kUnits; ++i) stored[i] = narrow<T>(values.at[i]);
    Word word;
    memcpy(&word, stored, sizeof word);
    *reinterpret_cast<Word*>(to) = word;
  }
};

// Calls `body` with the wide tile if every row of every matrix starts and ends on 16 bytes.
template <class Body>
void with_tile(Dtype dtype, int64_t width, std::initializer_list<Matrix> matrices, Body body) {
  with_float_type(dtype, [&](auto stored) {
    using T = decltype(stored);
    uintptr_t bits = width * sizeof(T);
    for (const Matrix& matrix : matrices) {
      bits |= reinterpret_cast<uintptr_t>(matrix.data) | matrix.stride * sizeof(T);
    }
    if (bits % 16 == 0) {
      body(Tile<T, true>{});
    } else {
      body(Tile<T, false>{});
    }
  });
}

}  // namespace ox::cuda
