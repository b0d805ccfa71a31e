// The one place that starts kernels and names shared memory. The simulator's stand-in for
// cuda_runtime.h takes over both.
#pragma once

#include <cuda_runtime.h>

#include "common/kernels.h"

#ifndef OX_SHARED_ARRAY
#define OX_SHARED_ARRAY(Type, name)                              \
  extern __shared__ __align__(16) unsigned char shared_memory[]; \
  Type* const name = reinterpret_cast<Type*>(shared_memory)
#endif

namespace ox::cuda {

constexpr int kWarp = 32;
constexpr int kBlock = 256;
constexpr unsigned kWholeWarp = 0xffffffff;

// Throws, with the remedy where one is known.
void check(cudaError_t status);

// See `set_dry_run` in cuda/kernels.h.
bool is_dry_run();

// Makes a device current, and puts back the one that torch had chosen.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int previous_ = 0;
  int device_;
};

// Counts a launch, and describes it. The blocks of a cooperative one may wait for each other.
cudaLaunchConfig_t next_launch(const Context& context, int64_t blocks, size_t shared_bytes,
                               bool is_cooperative);

template <bool IsCooperative = false, class... Params>
void launch(const Context& context, void (*kernel)(Params...), int64_t blocks, size_t shared_bytes,
            const Params&... params) {
  const cudaLaunchConfig_t config = next_launch(context, blocks, shared_bytes, IsCooperative);
  if (is_dry_run()) return;
  const DeviceGuard guard(context.device);
  check(cudaLaunchKernelEx(&config, kernel, params...));
}

// Returns the most blocks that a cooperative launch may have: those that the card runs at once.
int resident_blocks(const Context& context, const void* kernel, size_t shared_bytes);

}  // namespace ox::cuda
