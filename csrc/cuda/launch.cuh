// The one place that starts kernels and names shared memory. The simulator's stand-in for
// cuda_runtime.h takes over both.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>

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

template <class... Params>
void launch(const Context& context, void (*kernel)(Params...), int64_t blocks, size_t shared_bytes,
            const Params&... params) {
  if (blocks > 0x7fffffff) throw std::length_error("the input needs more than 2^31 CUDA blocks");
  const DeviceGuard guard(context.device);
  cudaLaunchConfig_t config{};
  config.gridDim.x = static_cast<unsigned>(blocks);
  config.blockDim.x = kBlock;
  config.gridDim.y = config.gridDim.z = config.blockDim.y = config.blockDim.z = 1;
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  check(cudaLaunchKernelEx(&config, kernel, params...));
}

}  // namespace ox::cuda
