// Runs a kernel one block at a time. Each thread runs alone until it reaches a barrier or a warp
// exchange, so code that relies on any other ordering reads stale or poisoned memory.
#include <cuda_runtime.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>

#include "fiber.h"

namespace simulator {
namespace {

constexpr unsigned kWarp = 32;

enum class Status { kReady, kAtBarrier, kAtExchange, kDone };

struct Thread {
  Fiber fiber;
  Status status = Status::kReady;  // Anything but kDone between launches means a fresh start.
  int line = 0;
  uint64_t offered = 0;
};

std::vector<Thread> threads;
uint64_t exchanged[1024];
const std::function<void()>* current_kernel;
const char* fault;

void pause(Status status, int line) {
  Thread& self = threads[threadIdx.x];
  self.status = status;
  self.line = line;
  self.fiber.yield();
}

void thread_main() {
  threads[threadIdx.x].fiber.begin();
  for (;;) {
    (*current_kernel)();
    pause(Status::kDone, 0);
  }
}

std::vector<unsigned> turns(unsigned count) {
  static std::mt19937 random(0);
  std::vector<unsigned> sequence(count);
  std::iota(sequence.begin(), sequence.end(), 0);
  if (order == Order::kReverse) std::reverse(sequence.begin(), sequence.end());
  if (order == Order::kRandom) std::shuffle(sequence.begin(), sequence.end(), random);
  return sequence;
}

bool all_wait(unsigned first, unsigned count, Status status) {
  return std::all_of(&threads[first], &threads[first] + count, [&](const Thread& thread) {
    return thread.status == status && thread.line == threads[first].line;
  });
}

// Runs one warp up to its next barrier, so that warps get as far apart as hardware lets them.
void run_warp(unsigned first, const std::vector<unsigned>& lanes) {
  for (;;) {
    for (const unsigned lane : lanes) {
      threadIdx.x = first + lane;
      if (threads[threadIdx.x].status == Status::kReady) threads[threadIdx.x].fiber.resume();
    }
    if (!all_wait(first, kWarp, Status::kAtExchange)) return;
    for (unsigned i = first; i < first + kWarp; ++i) {
      exchanged[i] = threads[i].offered;
      threads[i].status = Status::kReady;
    }
  }
}

void run_block(unsigned size) {
  do {
    for (unsigned i = 0; i < size; ++i) threads[i].status = Status::kReady;
    const auto lanes = turns(kWarp);
    for (const unsigned warp : turns(size / kWarp)) run_warp(warp * kWarp, lanes);
  } while (all_wait(0, size, Status::kAtBarrier));

  for (unsigned i = 0; i < size; ++i) {
    if (threads[i].status == Status::kAtBarrier && !fault) fault = "divergent barrier";
    if (threads[i].status == Status::kAtExchange) fault = "divergent warp exchange";
  }
}

}  // namespace

void wait_for_block(int line) { pause(Status::kAtBarrier, line); }

const uint64_t* exchange_in_warp(unsigned mask, uint64_t value, int line) {
  if (mask != 0xffffffff) fault = "only whole-warp exchanges are simulated";
  threads[threadIdx.x].offered = value;
  pause(Status::kAtExchange, line);
  return exchanged + threadIdx.x / kWarp * kWarp;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  static std::mutex one_device;
  const std::lock_guard lock(one_device);
  const unsigned size = config.blockDim.x;
  fault = nullptr;
  if (config.gridDim.x == 0 || size == 0 || size > 1024 || size % kWarp != 0 ||
      config.dynamicSmemBytes > 48 << 10) {
    last_fault = "invalid launch configuration";
    return cudaErrorLaunchFailure;
  }

  if (threads.size() != size) threads = std::vector<Thread>(size);
  for (Thread& thread : threads) {
    if (thread.status != Status::kDone) thread.fiber.restart(thread_main);
  }
  const auto shared = std::make_unique<char[]>(config.dynamicSmemBytes);
  shared_memory = shared.get();
  current_kernel = &kernel;
  for (const unsigned block : turns(config.gridDim.x)) {
    blockIdx.x = block;
    memset(shared_memory, 0xff, config.dynamicSmemBytes);  // NaN in every floating type
    run_block(size);
    if (fault) {
      last_fault = fault;
      return cudaErrorLaunchFailure;
    }
  }
  return cudaSuccess;
}

}  // namespace simulator
