#include "common/aggregate.h"

#include "cpu/kernels.h"
#include "cpu/reduce_rows.h"
#include "cpu/streaming.h"
#include "cpu/tile.h"

namespace ox::cpu::OX_ISA {

void aggregate(const AggregateArgs& args, Context& context) {
  validate_offsets(args.column_ptr, args.csr.columns, args.csr.entries);
  const auto run = [&](const auto& job) { reduce_rows(job, args.csr, context); };
  using Streamed = StreamedTile<256>;
  if constexpr (kCanStream) {
    if (args.dtype == Dtype::kFloat32 && args.width >= Streamed::kWidth &&
        should_stream<float>(args.out, args.csr.rows, args.width)) {
      return with_aggregate_job<Streamed>(args, run);
    }
  }
  with_tile(args.dtype, args.width,
            [&](auto tile) { with_aggregate_job<decltype(tile)>(args, run); });
}

}  // namespace ox::cpu::OX_ISA
