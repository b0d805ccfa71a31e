#include "cpu/variants.h"

namespace ox::cpu {

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

std::vector<Variant> supported_variants() {
  std::vector<Variant> variants{{"baseline", &baseline::kKernels}};
#ifdef OX_X86_VARIANTS
  // The features that CMakeLists.txt enables. F16C came before AVX2, and older compilers cannot
  // test for it.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2")) {
    return variants;
  }
  variants.push_back({"avx2", &avx2::kKernels});
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    variants.push_back({"avx512", &avx512::kKernels});
  }
#endif
  return variants;
}

}  // namespace ox::cpu
