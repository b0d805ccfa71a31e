// The kernels of one instruction set. The build names it in OX_ISA.
#pragma once

#include "common/kernels.h"

namespace ox::cpu::OX_ISA {

void aggregate(const AggregateArgs& args, Context& context);
void aggregate_complete(const AggregateCompleteArgs& args, Context& context);
void summarize_groups(const SummarizeArgs& args, Context& context);
void spread_groups(const SpreadArgs& args, Context& context);
void edge_dot(const EdgeDotArgs& args, Context& context);
void film_sum(const FilmArgs& args, Context& context);
void messages(const MessagesArgs& args, Context& context);
void attend_edges(const AttendEdgesArgs& args, Context& context);
void attend_pairs(const AttendPairsArgs& args, Context& context);
void attend_radial(const AttendRadialArgs& args, Context& context);
void attend_sorted(const AttendPairsArgs& args, Context& context);
void add_self_loops(const SelfLoopsArgs& args, Context& context);
void check_batch(const CheckBatchArgs& args, Context& context);
void norm_relu(const NormReluArgs& args, Context& context);
void sort_events(const AttendPairsArgs& args, Context& context);
void tree_layer(const TreeLayerArgs& args, Context& context);

}  // namespace ox::cpu::OX_ISA
