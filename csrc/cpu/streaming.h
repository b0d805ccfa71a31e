// Non-temporal stores, for results too large to stay in the cache. An ordinary store first reads
// the line that it is about to overwrite, and then evicts an input to keep it.
#pragma once

#include "common/views.h"
#include "cpu/tile.h"

namespace ox::cpu::OX_ISA {

constexpr int64_t kLineBytes = 64;
constexpr int64_t kStreamedBytes = 8 << 20;

#ifdef __AVX2__
constexpr bool kCanStream = true;
#else
constexpr bool kCanStream = false;
#endif

// Whether to stream a result. It is written in runs of `run` elements, which must fill whole lines.
template <class T>
OX_INLINE bool should_stream(const Matrix& out, Index rows, int64_t run) {
  const int64_t row_bytes = out.stride * sizeof(T);
  const auto offsets = reinterpret_cast<uintptr_t>(out.data) | row_bytes | run * sizeof(T);
  return kCanStream && offsets % kLineBytes == 0 && rows * row_bytes >= kStreamedBytes;
}

// `to` is aligned to the vector's size.
template <class V>
OX_INLINE void write_streaming(void* to, V value) {
#ifdef __AVX512F__
  if constexpr (sizeof(V) == 64) return _mm512_stream_ps(static_cast<float*>(to), (__m512)value);
#endif
#ifdef __AVX2__
  if constexpr (sizeof(V) == 32) return _mm256_stream_ps(static_cast<float*>(to), (__m256)value);
#endif
  write(to, value);
}

// Makes this thread's streamed stores visible to the others.
OX_INLINE void finish_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

template <int Bytes>
struct StreamedTile : Tile<float, Bytes> {
  using Base = Tile<float, Bytes>;

  static OX_INLINE void store(float* to, const Pack<typename Base::Unit, Base::kUnits>& values) {
    to = opaque(to);
    OX_UNROLL
    for (int i = 0; i < Base::kUnits; ++i) write_streaming(to + i * Base::kLanes, values.at[i]);
  }
};

template <class Tile>
constexpr bool kIsStreamed = false;
template <int Bytes>
constexpr bool kIsStreamed<StreamedTile<Bytes>> = true;

}  // namespace ox::cpu::OX_ISA
