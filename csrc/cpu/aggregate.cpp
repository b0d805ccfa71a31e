#include "common/aggregate.h"

#include "cpu/kernels.h"
#include "cpu/reduce_rows.h"
#include "cpu/tile.h"

namespace ox::cpu::OX_ISA {

void aggregate(const AggregateArgs& args, Context& context) {
  validate_offsets(args.column_ptr, args.csr.columns, args.csr.entries);
  with_tile(args.dtype, args.width, [&](auto tile) {
    with_aggregate_job<decltype(tile)>(
        args, [&](const auto& job) { reduce_rows(job, args.csr, context); });
  });
}

}  // namespace ox::cpu::OX_ISA
