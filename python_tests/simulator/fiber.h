// A stack of its own for each simulated thread. x86-64 only.
#pragma once

#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>

#include <cstdint>
#include <vector>

// Pushes the callee-saved registers, stores the stack pointer in *from, and resumes `to`.
// swapcontext would make a system call each time.
extern "C" void simulator_switch(void** from, void* to);
asm(R"(
  .pushsection .text
  .globl simulator_switch
  .hidden simulator_switch
simulator_switch:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
  .popsection
)");

namespace simulator {

class Fiber {
 public:
  // Drops whatever the fiber was doing. `body` must call `begin` first, and never return.
  void restart(void (*body)()) {
    __asan_unpoison_memory_region(stack_.data(), kStackBytes);
    // Six registers, the address that `ret` jumps to, and a word that keeps the ABI's alignment.
    uintptr_t* frame = stack_.data() + stack_.size() - 8;
    frame[6] = reinterpret_cast<uintptr_t>(body);
    frame[7] = 0;
    own_ = frame;
  }

  void resume() {
    __sanitizer_start_switch_fiber(nullptr, stack_.data(), kStackBytes);
    simulator_switch(&caller_, own_);
    __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
  }

  void begin() { __sanitizer_finish_switch_fiber(nullptr, &caller_stack_, &caller_bytes_); }

  void yield() {
    __sanitizer_start_switch_fiber(nullptr, caller_stack_, caller_bytes_);
    simulator_switch(&own_, caller_);
    begin();
  }

 private:
  static constexpr size_t kStackBytes = 128 << 10;

  std::vector<uintptr_t> stack_ = std::vector<uintptr_t>(kStackBytes / sizeof(uintptr_t));
  void *own_ = nullptr, *caller_ = nullptr;
  const void* caller_stack_ = nullptr;
  size_t caller_bytes_ = 0;
};

}  // namespace simulator
