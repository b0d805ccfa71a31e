// What code shared by the CPU and CUDA kernels needs from either compiler.
#pragma once

// Shared code is compiled once per instruction set. Forced inlining leaves no out-of-line copy,
// so the linker cannot hand an AVX-512 version to the baseline build.
#ifdef __CUDACC__
#define OX_INLINE __host__ __device__ __forceinline__
#else
#define OX_INLINE inline __attribute__((always_inline))
#endif

// Keeps out of line the CPU code that runs once a call or a task. A copy in every kernel would only
// slow the build.
#define OX_COMPILED_ONCE [[maybe_unused]] __attribute__((noinline))

#ifdef __CUDA_ARCH__
#define OX_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define OX_UNROLL
#else
#define OX_UNROLL _Pragma("GCC unroll 16")
#endif

namespace ox {

template <class T>
OX_INLINE T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
OX_INLINE T max(T a, T b) {
  return a < b ? b : a;
}

// U is a scalar or a SIMD vector.
template <class U>
OX_INLINE U minus_infinity() {
  return U{} - __builtin_huge_valf();
}

template <class T>
OX_INLINE T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

}  // namespace ox
