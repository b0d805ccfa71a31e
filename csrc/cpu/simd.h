// SIMD vectors of the instruction set being compiled, and conversions from and to storage types.
#pragma once

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "common/dtype.h"
#include "common/portable.h"

namespace ox::cpu::OX_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int N>
struct VectorOf {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
};

template <class T, int N>
using Vector = typename VectorOf<T, N>::Type;

template <class V>
OX_INLINE V read(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
OX_INLINE void write(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Moves N adjacent elements between memory and a vector of their accumulator type.
template <class T, int N>
struct Codec {
  static OX_INLINE Vector<T, N> load(const T* from) { return read<Vector<T, N>>(from); }
  static OX_INLINE void store(T* to, Vector<T, N> value) { write(to, value); }
};

template <int N>
struct ShortCodec {
  using Floats = Vector<float, N>;
  using Bits = Vector<uint32_t, N>;
  using Shorts = Vector<uint16_t, N>;

  static OX_INLINE Bits widen(const void* from) {
    return __builtin_convertvector(read<Shorts>(from), Bits);
  }
  static OX_INLINE void narrow(void* to, Bits bits) {
    write(to, __builtin_convertvector(bits, Shorts));
  }
};

template <int N>
struct Codec<BFloat16, N> : ShortCodec<N> {
  using typename ShortCodec<N>::Floats;
  using typename ShortCodec<N>::Bits;

  static OX_INLINE Floats load(const BFloat16* from) { return (Floats)(Codec::widen(from) << 16); }

  static OX_INLINE void store(BFloat16* to, Floats value) {
    const Bits bits = (Bits)value;
    const Bits nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    Codec::narrow(to, value == value ? nearest_even : Bits{} + 0x7fc0);
  }
};

template <int N>
struct Codec<Float16, N> : ShortCodec<N> {
  using typename ShortCodec<N>::Floats;
  using typename ShortCodec<N>::Bits;
  static constexpr uint32_t kExponentShift = (127 - 15) << 23;

  static OX_INLINE Floats load(const Float16* from) {
    const Bits bits = Codec::widen(from);
    const Bits magnitude = bits & 0x7fff;
    const Floats subnormal =
        __builtin_convertvector((Vector<int32_t, N>)magnitude, Floats) * 0x1p-24f;
    Bits result = (magnitude << 13) + kExponentShift;
    result = magnitude < 0x0400 ? (Bits)subnormal : result;
    result = magnitude >= 0x7c00 ? result + kExponentShift : result;
    return (Floats)(result | ((bits ^ magnitude) << 16));
  }

  static OX_INLINE void store(Float16* to, Floats value) {
    const Bits magnitude = (Bits)value & 0x7fffffff;
    // Floats next to 0.5 lie 2^-24 apart, as fp16 subnormals do, so the addition rounds for us.
    const Bits subnormal = (Bits)((Floats)magnitude + 0.5f) - 0x3f000000;
    Bits result = (magnitude - kExponentShift + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    result = magnitude < 0x38800000 ? subnormal : result;         // under 2^-14
    result = magnitude >= 0x47800000 ? Bits{} + 0x7c00 : result;  // from 2^16: infinity
    result = magnitude > 0x7f800000 ? Bits{} + 0x7e00 : result;   // NaN
    Codec::narrow(to, result | (((Bits)value ^ magnitude) >> 16));
  }
};

#ifdef __F16C__
template <>
struct Codec<Float16, 8> {
  static OX_INLINE Vector<float, 8> load(const Float16* from) {
    return _mm256_cvtph_ps(read<__m128i>(from));
  }
  static OX_INLINE void store(Float16* to, Vector<float, 8> value) {
    write(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
};
#endif

#ifdef __AVX512F__
template <>
struct Codec<Float16, 16> {
  static OX_INLINE Vector<float, 16> load(const Float16* from) {
    return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
  }
  static OX_INLINE void store(Float16* to, Vector<float, 16> value) {
    write(to, _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
  }
};
#endif

// Adds halves until `Count` lanes are left.
template <int Count, class T, int N>
OX_INLINE Vector<T, Count> folded(Vector<T, N> value) {
  if constexpr (N == Count) {
    return value;
  } else {
    using Half = Vector<T, N / 2>;
    const char* bytes = reinterpret_cast<const char*>(&value);
    return folded<Count, T, N / 2>(read<Half>(bytes) + read<Half>(bytes + sizeof(Half)));
  }
}

template <class T, int N>
OX_INLINE T sum_of_lanes(Vector<T, N> value) {
  return folded<1, T, N>(value)[0];
}

}  // namespace ox::cpu::OX_ISA
