#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace ox::cpu {

// Asks for 2 MB pages under a large output that is about to be written in full, as NumPy does for
// its arrays. Faulting in fresh 4 kB pages can take longer than the kernel that fills them.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (address + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // Only advice: may fail.
#endif
}

}  // namespace ox::cpu
