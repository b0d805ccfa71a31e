#include "common/film_sum.h"

#include "cpu/exp.h"
#include "cpu/graph_items.h"
#include "cpu/kernels.h"
#include "cpu/reduce_rows.h"

namespace ox::cpu::OX_ISA {

template <class Tile, bool Smooth>
OX_INLINE void look_ahead(const FilmJob<Tile, Math, Smooth, Pass::kBySource>& job, const Csr& csr,
                          Index entry, int64_t channel) {
  prefetch_tile<Tile>(job.args.gate, csr.index[entry], channel);
  prefetch_tile<Tile>(job.args.shift, csr.index[entry], channel);
  prefetch_tile<Tile>(job.args.grad, csr.index[entry], channel);
}

namespace {

// A block of kBlockRows nodes reads each run of kRun neighbours in turn, while it is in the cache.
constexpr Index kBlockRows = 16, kRun = 64;

template <class Job>
__attribute__((noinline)) void sum_pairs(const Job& shared, Span graph, Span rows, int64_t tile) {
  using State = typename Job::State;
  const Job job = shared;  // A private copy, which no store can alias.
  const FilmArgs& args = job.args;
  const int64_t channel = tile_start<typename Job::Tile>(tile, args.width);
  State totals[kBlockRows];
  for (Index i = 0; i < rows.size(); ++i) totals[i].reset();
  for (Index begin = graph.begin; begin < graph.end; begin += kRun) {
    const Index end = min(begin + kRun, graph.end);
    for (Index position = rows.begin; position < rows.end; ++position) {
      const Index node = args.csr.column(position), skipped = args.self_pairs ? end : position;
      State sums;
      sums.reset();
      for (Index entry = begin; entry < end; ++entry) {
        if (entry != skipped) sums.add(job.message(job.operands(node, entry), channel));
      }
      totals[position - rows.begin].merge(sums);
    }
  }
  for (Index i = 0; i < rows.size(); ++i) {
    job.finish(args.csr.column(rows.begin + i), graph.size() - !args.self_pairs, tile, totals[i]);
  }
}

template <class Job>
void run(const Job& job, Context& context) {
  const FilmArgs& args = job.args;
  if (!args.over_pairs) return reduce_rows(job, args.csr, context);
  validate(args.csr);
  const auto plan = [&](Span graph) {
    const int64_t pairs = int64_t{min(kBlockRows, graph.size())} * graph.size();
    return Items{ceil_div(graph.size(), kBlockRows), pairs * args.width};
  };
  GraphItems(args.csr, context).run(plan, [&](Span graph, int64_t first, int64_t last) {
    for (int64_t item = first; item < last; ++item) {
      const Index begin = graph.begin + static_cast<Index>(item) * kBlockRows;
      for (int64_t tile = 0; tile < tile_count<typename Job::Tile>(args.width); ++tile) {
        sum_pairs(job, graph, {begin, min(begin + kBlockRows, graph.end)}, tile);
      }
    }
  });
}

// Runs the job with the widest tile that fits in a row.
template <class T, bool Smooth, int Bytes, int... Narrower>
void run_with(const FilmArgs& args, Context& context) {
  if constexpr (sizeof...(Narrower) > 0) {
    if (args.width < Tile<T, Bytes>::kWidth) return run_with<T, Smooth, Narrower...>(args, context);
  }
  with_film_job<Tile<T, Bytes>, Math, Smooth>(args, [&](const auto& job) { run(job, context); });
}

template <class T>
void run_as(const FilmArgs& args, Context& context) {
  if (is_smooth(args.activation)) return run_with<T, true, kVectorBytes, 4>(args, context);
  run_with<T, false, 2 * kVectorBytes, 16, 4>(args, context);
}

}  // namespace

void film_sum(const FilmArgs& args, Context& context) {
  args.dtype == Dtype::kFloat64 ? run_as<double>(args, context) : run_as<float>(args, context);
}

}  // namespace ox::cpu::OX_ISA
