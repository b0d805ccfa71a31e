#pragma once

#include <string>

#include "common/kernels.h"

namespace ox::cuda {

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
void sort_keys(const SortKeysArgs& args, Context& context);

inline constexpr Kernels kKernels{
    aggregate,        aggregate_complete, edge_dot,      film_sum,      messages,
    attend_edges,     attend_pairs,       attend_radial, attend_sorted, nullptr,
    add_self_loops,   check_batch,        sort_keys,     nullptr,       nullptr,
    summarize_groups, spread_groups};

// The CUDA runtime that was linked, such as "13.0".
std::string runtime_version();

// How many kernels this thread has launched.
int64_t launch_count();

// In a dry run the launchers plan and count, but never call the driver. So tests can count launches
// on a machine without a GPU.
void set_dry_run(bool is_on);

}  // namespace ox::cuda
