#include "common/aggregate_others.h"

#include "cpu/kernels.h"
#include "cpu/reduce_rows.h"
#include "cpu/tile.h"

namespace ox::cpu::OX_ISA {

void aggregate_others(const AggregateOthersArgs& args, Context& context) {
  validate(args.batch);
  // Up to three running values for each channel: wider tiles would not stay in registers.
  with_tile<4 * kVectorBytes>(args.dtype, args.width, [&](auto tile) {
    const int64_t tiles = tile_count<decltype(tile)>(args.width);
    with_others_job<decltype(tile)>(args, context, [&](const auto& job) {
      reduce_rows(job, args.members, context);
      parallel_spans(args.batch.rows, args.width, context.threads, [&](Span nodes) {
        const auto own = job;
        for (Index node = nodes.begin; node < nodes.end; ++node) {
          for (int64_t i = 0; i < tiles; ++i) own.leave_out(node, i);
        }
      });
    });
  });
}

}  // namespace ox::cpu::OX_ISA
