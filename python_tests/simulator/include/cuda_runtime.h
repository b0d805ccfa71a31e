// Stands in for NVIDIA's header, so that g++ compiles the unchanged .cu files. See ../device.cpp.
#pragma once

#include <math.h>
#include <string.h>

#include <cstdint>
#include <functional>

#define CUDART_VERSION 0
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define OX_SHARED_ARRAY(Type, name) Type* const name = static_cast<Type*>(simulator::shared_memory)

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct dim3 {
  unsigned x, y, z;
};

inline dim3 threadIdx, blockIdx;

using cudaStream_t = void*;

enum cudaError_t {
  cudaSuccess,
  cudaErrorInsufficientDriver,
  cudaErrorLaunchFailure,
  cudaErrorNoKernelImageForDevice,
  cudaErrorUnsupportedPtxVersion,
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace simulator {

// The order in which blocks, and the threads of a block, get their turns.
enum class Order { kForward, kReverse, kRandom };
inline Order order = Order::kForward;

inline void* shared_memory = nullptr;
inline const char* last_fault = "";

cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& kernel);
void wait_for_block(int line);
// Returns the values that the 32 lanes of this warp brought.
const uint64_t* exchange_in_warp(unsigned mask, uint64_t value, int line);

template <class T>
T read_lane(unsigned mask, T value, unsigned lane, int line) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  memcpy(&value, exchange_in_warp(mask, bits, line) + lane % 32, sizeof value);
  return value;
}

}  // namespace simulator

inline void __syncthreads(int line = __builtin_LINE()) { simulator::wait_for_block(line); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int line = __builtin_LINE()) {
  return simulator::read_lane(mask, value, threadIdx.x ^ flip, line);
}

// A lane with no partner that far away keeps its own value.
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned step, int line = __builtin_LINE()) {
  const unsigned lane = threadIdx.x % 32;
  return simulator::read_lane(mask, value, lane < step ? lane : lane - step, line);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned step, int line = __builtin_LINE()) {
  const unsigned lane = threadIdx.x % 32;
  return simulator::read_lane(mask, value, lane + step < 32 ? lane + step : lane, line);
}

inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  const uint64_t* votes = simulator::exchange_in_warp(mask, vote, line);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= static_cast<unsigned>(votes[lane]) << lane;
  return ballot;
}

template <class... Params, class... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params...),
                               const Args&... args) {
  return simulator::launch(*config, [&] { kernel(args...); });
}

inline const char* cudaGetErrorString(cudaError_t) { return simulator::last_fault; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}
