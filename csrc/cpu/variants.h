#pragma once

#include <vector>

#include "common/kernels.h"

namespace ox::cpu {

struct Variant {
  const char* name;
  const Kernels* kernels;
};

// The builds of the kernels that this processor can run, fastest last.
std::vector<Variant> supported_variants();

}  // namespace ox::cpu
