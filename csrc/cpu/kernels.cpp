#include "cpu/kernels.h"

namespace ox::cpu::OX_ISA {

extern const Kernels kKernels{
    aggregate,    aggregate_complete, edge_dot,      film_sum,         messages,       attend_edges,
    attend_pairs, attend_radial,      attend_sorted, sort_events,      add_self_loops, check_batch,
    nullptr,      norm_relu,          tree_layer,    summarize_groups, spread_groups};

}  // namespace ox::cpu::OX_ISA
