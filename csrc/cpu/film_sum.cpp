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
__attribute__((noinline)) void sum_pairs(const Job& shared, Span neighbours, Span rows,
                                         int64_t tile) {
  using State = typename Job::State;
  const Job job = shared;  // A private copy, which no store can alias.
  const FilmArgs& args = job.args;
  const int64_t channel = tile_start<typename Job::Tile>(tile, args.width);
  State totals[kBlockRows];
  for (Index i = 0; i < rows.size(); ++i) totals[i].reset();
  for (Index begin = neighbours.begin; begin < neighbours.end; begin += kRun) {
    const Index end = min(begin + kRun, neighbours.end);
    for (Index position = rows.begin; position < rows.end; ++position) {
      const Index node = args.rows.perm.column(position),
                  skipped = args.self_pairs ? end : position;
      State sums;
      sums.reset();
      for (Index entry = begin; entry < end; ++entry) {
        if (entry != skipped) sums.add(job.message(job.operands(node, entry), channel));
      }
      totals[position - rows.begin].merge(sums);
    }
  }
  for (Index i = 0; i < rows.size(); ++i) {
    job.finish(args.rows.perm.column(rows.begin + i), neighbours.size() - !args.self_pairs, tile,
               totals[i]);
  }
}

template <class Job>
void run(const Job& job, Context& context) {
  const FilmArgs& args = job.args;
  if (!args.over_pairs) return reduce_rows(job, args.csr, context);
  // As this pass sees them: its rows are the targets.
  const AllPairs pairs{{args.csr, {}}, args.rows, args.self_pairs};
  validate(pairs);
  const auto plan = [&](GraphSpans graph) {
    const Index rows = graph.targets.size();
    const int64_t count = min(kBlockRows, rows) * (graph.sources.size() + int64_t{1});
    return Items{ceil_div(rows, kBlockRows), count * args.width};
  };
  GraphItems(pairs, context).run(plan, [&](GraphSpans graph, int64_t first, int64_t last) {
    for (int64_t item = first; item < last; ++item) {
      const Index begin = graph.targets.begin + static_cast<Index>(item) * kBlockRows;
      for (int64_t tile = 0; tile < tile_count<typename Job::Tile>(args.width); ++tile) {
        sum_pairs(job, graph.sources, {begin, min(begin + kBlockRows, graph.targets.end)}, tile);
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
