#pragma once

#include <string>

#include "common/kernels.h"

namespace ox::cuda {

void aggregate(const AggregateArgs& args, Context& context);
void aggregate_others(const AggregateOthersArgs& args, Context& context);
void edge_dot(const EdgeDotArgs& args, Context& context);

inline constexpr Kernels kKernels{aggregate, aggregate_others, edge_dot};

// The CUDA runtime that was linked, such as "13.0".
std::string runtime_version();

}  // namespace ox::cuda
