#include "cpu/kernels.h"

namespace ox::cpu::OX_ISA {

extern const Kernels kKernels{aggregate,    aggregate_others, edge_dot,   attend_edges,
                              attend_pairs, attend_sorted,    sort_events};

}  // namespace ox::cpu::OX_ISA
