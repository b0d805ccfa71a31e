#include "cpu/kernels.h"

namespace ox::cpu::OX_ISA {

extern const Kernels kKernels{aggregate, aggregate_others, edge_dot};

}  // namespace ox::cpu::OX_ISA
