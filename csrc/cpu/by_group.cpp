#include "common/by_group.h"

#include "cpu/exp.h"
#include "cpu/kernels.h"
#include "cpu/reduce_rows.h"

namespace ox::cpu::OX_ISA {
namespace {

template <class T, class Body>
void with_tile_of(int64_t width, Body body) {
  if (width >= Tile<T, 2 * kVectorBytes>::kWidth) return body(Tile<T, 2 * kVectorBytes>{});
  width >= Tile<T, 16>::kWidth ? body(Tile<T, 16>{}) : body(Tile<T, 4>{});
}

// Calls `body` with the widest of a few tiles that fits in a row of float32 or float64.
template <class Args, class Body>
void with_short_tile(const Args& args, Body body) {
  if (args.dtype == Dtype::kFloat64) return with_tile_of<double>(args.width, body);
  with_tile_of<float>(args.width, body);
}

template <class Tile>
void spread_items(const SpreadArgs args, Span items) {
  const int64_t tiles = tile_count<Tile>(args.width);
  for (Index item = items.begin; item < items.end; ++item) {
    const Index ahead = min(item + kOutputsAhead, items.end - 1),
                group = args.group_of.column(ahead);
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const int64_t channel = tile_start<Tile>(tile, args.width);
      prefetch_tile<Tile, true>(args.out, ahead, channel);
      prefetch_tile<Tile>(args.first, group, channel);
      if (args.spread != Spread::kToWinner) prefetch_tile<Tile>(args.second, group, channel);
      spread_tile<Tile, Math>(args, item, tile);
    }
  }
}

}  // namespace

void summarize_groups(const SummarizeArgs& args, Context& context) {
  with_short_tile(args, [&](auto tile) {
    with_summary_job<decltype(tile), Math>(
        args, [&](const auto& job) { reduce_rows(job, args.csr, context); });
  });
}

void spread_groups(const SpreadArgs& args, Context& context) {
  validate(args.group_of);
  with_short_tile(args, [&](auto tile) {
    parallel_spans(args.group_of.rows, 2 * args.width, context.threads,
                   [&](Span items) { spread_items<decltype(tile)>(args, items); });
  });
}

}  // namespace ox::cpu::OX_ISA
