// Cuts rows of any width into chunks that fit in registers, and multiplies small matrices by them.
#pragma once

#include "common/pack.h"
#include "cpu/simd.h"
#include "cpu/tile.h"

// Marks a loop over chunks. Its lambda is inlined, or each store would force it to read its
// captures again.
#define OX_STEP [[maybe_unused]] __attribute__((noinline, flatten))

namespace ox::cpu::OX_ISA {

template <class S>
constexpr int kLanesOf = kVectorBytes / sizeof(S);

template <class S>
using Register = Vector<S, kLanesOf<S>>;

// Rows of our own, each padded to whole vectors.
template <class S>
struct Padded {
  S* data;
  int64_t stride;

  OX_INLINE S* row(int64_t i) const { return data + i * stride; }
};

// Reads the first `lanes` elements, and zeros after them.
template <class S>
OX_INLINE Register<S> read_first(const S* from, int lanes) {
#ifdef __AVX512F__
  if constexpr (sizeof(S) == 4) return _mm512_maskz_loadu_ps((1u << lanes) - 1, from);
  if constexpr (sizeof(S) == 8) return _mm512_maskz_loadu_pd((1u << lanes) - 1, from);
#else
  if (lanes == kLanesOf<S>) return read<Register<S>>(from);
#ifdef __AVX2__
  const Vector<int32_t, 8> words{0, 1, 2, 3, 4, 5, 6, 7};
  const auto mask = (__m256i)(words < lanes * static_cast<int>(sizeof(S) / 4));
  return (Register<S>)_mm256_maskload_ps(reinterpret_cast<const float*>(from), mask);
#else
  Register<S> values{};
  OX_UNROLL
  for (int i = 0; i < kLanesOf<S> - 1; ++i) values[i] = i < lanes ? from[i] : 0;
  return values;
#endif
#endif
}

template <class S>
OX_INLINE void write_first(S* to, Register<S> values, int lanes) {
#ifdef __AVX512F__
  if constexpr (sizeof(S) == 4) _mm512_mask_storeu_ps(to, (1u << lanes) - 1, values);
  if constexpr (sizeof(S) == 8) _mm512_mask_storeu_pd(to, (1u << lanes) - 1, values);
#else
  if (lanes == kLanesOf<S>) return write(to, values);
  OX_UNROLL
  for (int i = 0; i < kLanesOf<S> - 1; ++i) {
    if (i < lanes) to[i] = values[i];
  }
#endif
}

// `Units` vectors of a row, from channel `begin`. A single vector may reach past the row's end.
template <class S, int Units>
struct Chunk {
  static constexpr int kUnits = Units, kLanes = kLanesOf<S>;
  using Values = Pack<Register<S>, Units>;

  int64_t begin;
  int lanes;  // of a single vector, that lie within the row

  // `get` and `put` are for padded rows, and `load` and `store` for any.
  OX_INLINE Values get(const S* row) const {
    row = opaque(row + begin);
    Values values;
    OX_UNROLL
    for (int i = 0; i < Units; ++i) values.at[i] = read<Register<S>>(row + i * kLanes);
    return values;
  }

  OX_INLINE void put(S* row, const Values& values) const {
    row = opaque(row + begin);
    OX_UNROLL
    for (int i = 0; i < Units; ++i) write(row + i * kLanes, values.at[i]);
  }

  OX_INLINE Values load(const S* row) const {
    if constexpr (Units == 1) return {{read_first(row + begin, lanes)}};
    return get(row);
  }

  OX_INLINE void store(S* row, const Values& values) const {
    Units == 1 ? write_first(row + begin, values.at[0], lanes) : put(row, values);
  }

  static OX_INLINE Values filled(S value) {
    Values values;
    OX_UNROLL
    for (int i = 0; i < Units; ++i) values.at[i] = value - Register<S>{};
    return values;
  }

  static OX_INLINE void add(Values& to, const Values& values) {
    OX_UNROLL
    for (int i = 0; i < Units; ++i) to.at[i] += values.at[i];
  }
};

template <class S, class Body>
OX_INLINE void for_each_chunk(int64_t width, Body body) {
  constexpr int kUnits = kVectorBytes == 64 ? 4 : 2, kLanes = kLanesOf<S>;
  int64_t begin = 0;
  for (; begin + kUnits * kLanes <= width; begin += kUnits * kLanes) {
    body(Chunk<S, kUnits>{begin, kLanes});
  }
  for (; begin < width; begin += kLanes) {
    body(Chunk<S, 1>{begin, static_cast<int>(min<int64_t>(kLanes, width - begin))});
  }
}

// `multiply` makes rows in groups of up to this many, so its matrices have room for a multiple.
constexpr int kProductRows = 8;

// A factor whose elements are read one at a time, so that it may be transposed.
template <class S>
struct Strided {
  const S* data;
  int64_t row_stride, column_stride;
};

// Sets `to` [rows, width] to a [rows, depth] times b [depth, width], or with `Adds` adds that.
// Each element is summed in the order of the depth, wherever it lies.
template <bool Adds, class S>
OX_STEP void multiply(Padded<S> to, Strided<S> a, Padded<S> b, int64_t rows, int64_t depth,
                      int64_t width) {
  for_each_chunk<S>(width, [=](auto chunk) {
    constexpr int kUnits = chunk.kUnits, kRows = kUnits == 1 ? kProductRows : kProductRows / 2;
    for (int64_t first = 0; first < rows; first += kRows) {
      typename decltype(chunk)::Values sums[kRows];
      OX_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r] = chunk.filled(0);
      const S* column = a.data + first * a.row_stride;
      for (int64_t step = 0; step < depth; ++step, column += a.column_stride) {
        const auto right = chunk.get(b.row(step));
        OX_UNROLL
        for (int r = 0; r < kRows; ++r) {
          OX_UNROLL
          for (int i = 0; i < kUnits; ++i) sums[r].at[i] += column[r * a.row_stride] * right.at[i];
        }
      }
      OX_UNROLL
      for (int r = 0; r < kRows; ++r) {
        if (Adds) chunk.add(sums[r], chunk.get(to.row(first + r)));
        chunk.put(to.row(first + r), sums[r]);
      }
    }
  });
}

}  // namespace ox::cpu::OX_ISA
