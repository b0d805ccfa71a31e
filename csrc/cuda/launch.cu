#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace ox::cuda {

std::string runtime_version() {
  return std::to_string(CUDART_VERSION / 1000) + "." + std::to_string(CUDART_VERSION % 1000 / 10);
}

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so it must not fail the next call too.
  std::string message = std::string("CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion) {
    message += ". oversquash-ext was built with CUDA " + runtime_version() +
               " (CUDA 13 needs driver 580 or newer). Update the driver, or reinstall with an "
               "older nvcc or with OVERSQUASH_CUDA=OFF";
  } else if (status == cudaErrorNoKernelImageForDevice) {
    message += ". Reinstall oversquash-ext with CUDAARCHS=native to build for this card";
  }
  throw std::runtime_error(message);
}

DeviceGuard::DeviceGuard(int device) : device_(device) {
  check(cudaGetDevice(&previous_));
  if (previous_ != device_) check(cudaSetDevice(device_));
}

DeviceGuard::~DeviceGuard() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

}  // namespace ox::cuda
