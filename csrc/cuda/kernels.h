#pragma once

#include <string>

#include "common/kernels.h"

namespace ox::cuda {

void aggregate(const AggregateArgs& args, Context& context);
void aggregate_complete(const AggregateCompleteArgs& args, Context& context);
void edge_dot(const EdgeDotArgs& args, Context& context);
void film_sum(const FilmArgs& args, Context& context);
void attend_edges(const AttendEdgesArgs& args, Context& context);
void attend_pairs(const AttendPairsArgs& args, Context& context);
void attend_sorted(const AttendPairsArgs& args, Context& context);
void survey_keys(const SurveyKeysArgs& args, Context& context);
void place_keys(const PlaceKeysArgs& args, Context& context);

inline constexpr Kernels kKernels{aggregate,    aggregate_complete, edge_dot,      film_sum,
                                  attend_edges, attend_pairs,       attend_sorted, nullptr,
                                  survey_keys,  place_keys,         nullptr};

// The CUDA runtime that was linked, such as "13.0".
std::string runtime_version();

}  // namespace ox::cuda
