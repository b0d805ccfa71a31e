#include "common/edge_dot.h"

#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "cpu/validate.h"

namespace ox::cpu::OX_ISA {
namespace {

// Sums as many whole tiles as fit from `channel` on, and moves `channel` past them.
template <int Bytes, class T>
OX_INLINE Accumulator<T> sum_tiles(const EdgeDot<T>& dot, int64_t& channel, int64_t width) {
  using Part = Tile<T, Bytes>;
  if (channel + Part::kWidth > width) return 0;
  typename Part::Unit sum{};
  for (; channel + Part::kWidth <= width; channel += Part::kWidth) {
    sum += dot.template partial<Part>(channel);
  }
  return sum_of_lanes<Accumulator<T>, Part::kLanes>(sum);
}

template <class T>
void dot_entries(const EdgeDotArgs args, Span entries) {
  for (Index entry = entries.begin, row = 0; entry < entries.end; ++entry) {
    const Index ahead = min(entry + kEntriesAhead, entries.end - 1);
    for (int64_t at = 0; at < min<int64_t>(args.width, 512 / sizeof(T)); at += 64 / sizeof(T)) {
      __builtin_prefetch(args.at_sources.row<T>(args.csr.index[ahead]) + at);
    }
    prefetch_edge<Accumulator<T>>(args.out, args.csr, ahead);
    row = args.csr.row_of(entry, row);
    const auto dot = EdgeDot<T>::of(args, row, entry);
    int64_t channel = 0;
    auto sum = sum_tiles<2 * kVectorBytes>(dot, channel, args.width);
    sum += sum_tiles<16>(dot, channel, args.width);
    sum += sum_tiles<4>(dot, channel, args.width);
    EdgeDot<T>::finish(args, row, entry, sum);
  }
}

}  // namespace

void edge_dot(const EdgeDotArgs& args, Context& context) {
  validate(args.csr);
  with_float_type(args.dtype, [&](auto stored) {
    parallel_spans(args.csr.entries, args.width, context.threads,
                   [&](Span entries) { dot_entries<decltype(stored)>(args, entries); });
  });
}

}  // namespace ox::cpu::OX_ISA
