// The two-sided scan of common/attend_sorted.h: total each chunk, carry the totals across each
// graph, then scan each chunk into a table in which its queries look up their sums.
#include "common/attend_sorted.h"

#include "cpu/exp.h"
#include "cpu/graph_items.h"
#include "cpu/heads.h"
#include "cpu/kernels.h"
#include "cpu/widened.h"

namespace ox::cpu::OX_ISA {
namespace {

constexpr Index kChunk = 128;
using Chunks = EventChunks<kChunk>;

// One chunk's events, separated into inputs and queries.
template <class Job, int L>
class Chunk {
  using T = typename Job::Stored;
  using Unit = Vector<T, L>;
  using Doubles = Vector<double, L>;

 public:
  static int64_t table_size(int64_t width) { return (kChunk + 1) * 2 * width; }

  Chunk(const Job& job, const Chunks& chunks)
      : job_(job), chunks_(chunks), width_(job.args.width) {}

  OX_INLINE void open(Span graph, Index chunk, Index head) {
    const Span events = Chunks::events(graph, chunk);
    Index inputs = 0, queries = 0;
    for (Index position = events.begin; position < events.end; ++position) {
      const Event event = event_at(job_, head, position);
      input_nodes_[inputs] = event.node;
      query_events_[queries] = {event.node, inputs};
      inputs += event.is_input;
      queries += !event.is_input;
    }
    input_count_ = inputs;
    query_count_ = queries;
    head_ = head;
    for (Index i = 0; i < inputs; ++i) {
      inputs_[i] = job_.scan_input(input_nodes_[i], head);
      prefetch(inputs_[i].row);
    }
    const bool is_alone = Chunks::count(graph) == 1;
    upward_ = is_alone ? nullptr : chunks_.sums(graph, chunk, head, false);
    downward_ = is_alone ? nullptr : chunks_.sums(graph, chunk, head, true);
  }

  OX_INLINE void write_totals() const {
    for (int64_t at = 0; at < width_; at += L) {
      Unit up{}, down{};
      for (Index i = 0; i < input_count_; ++i) {
        const Unit unit = load<L>(inputs_[i].row + at);
        up += inputs_[i].upward * unit;
        down += inputs_[i].downward * unit;
      }
      write(upward_ + at, __builtin_convertvector(up, Doubles));
      write(downward_ + at, __builtin_convertvector(down, Doubles));
    }
    double up = 0, down = 0;
    for (Index i = 0; i < input_count_; ++i) {
      up += inputs_[i].upward * inputs_[i].scalar;
      down += inputs_[i].downward * inputs_[i].scalar;
    }
    upward_[width_] = up;
    downward_[width_] = down;
  }

  // Scans the inputs and answers each query. Row k of `table` gets the sums below and above a query
  // that has k inputs before it.
  OX_INLINE void answer_queries(T* table) {
    const int64_t width = width_;
    const Index count = query_count_;
    if (count == 0) return;
    Sides<T> sums[kChunk + 1];
    scan<1>(&sums[0].below, &sums[0].above, 2, width,
            [](const ScanInput<T>& input) OX_LAMBDA_INLINE { return Vector<T, 1>{input.scalar}; });
    ScanQuery<T> queries[kChunk];
    for (Index i = 0; i < count; ++i) {
      queries[i] =
          job_.scan_query(query_events_[i].node, head_, sums[query_events_[i].inputs_before]);
      if (Job::kWrites) prefetch(queries[i].out);
      if (Job::kDots) prefetch(queries[i].dot_with);
    }
    for (int64_t at = 0; at < width; at += L) {
      scan<L>(table + at, table + width + at, 2 * width, at,
              [at](const ScanInput<T>& input) OX_LAMBDA_INLINE { return load<L>(input.row + at); });
    }
    for (Index i = 0; i < count; ++i) {
      const ScanQuery<T> query = queries[i];
      const T* const row = table + query_events_[i].inputs_before * 2 * width;
      Unit dots[2] = {};
      for (int64_t at = 0; at < width; at += L) {
        const Unit below = load<L>(row + at), above = load<L>(row + width + at);
        if constexpr (Job::kDots) {
          dots[0] += below * load<L>(query.dot_with + at);
          dots[1] += above * load<L>(query.dot_with + at);
        }
        if constexpr (Job::kWrites)
          write(query.out + at, query.factors.below * below + query.factors.above * above);
      }
      const auto dot = sums_of_lanes<2, T, L>(dots);
      job_.finish(query_events_[i].node, head_, query, sums[query_events_[i].inputs_before],
                  {dot[0], dot[1]});
    }
  }

 private:
  // Prefetches the start of a row, since rows come in no order. The hardware fetches the rest.
  OX_INLINE void prefetch(const T* row) const {
    __builtin_prefetch(row);
    if (width_ * sizeof(T) > 64) __builtin_prefetch(row + 64 / sizeof(T));
  }

  // Scans both directions in one loop, so that each hides the other's latency.
  template <int N, class Part>
  OX_INLINE void scan(T* below, T* above, int64_t stride, int64_t at, Part part) const {
    using U = Vector<T, N>;
    const Index count = input_count_;
    U from_below{}, from_above{}, up{}, down{};
    if (upward_) {
      from_below = __builtin_convertvector(load<N>(upward_ + at), U);
      from_above = __builtin_convertvector(load<N>(downward_ + at), U);
    }
    above += count * stride;
    write(below, from_below);
    write(above, from_above);
    for (Index i = 0; i < count; ++i) {
      const ScanInput<T>&low = inputs_[i], &high = inputs_[count - 1 - i];
      up += low.upward * part(low);
      down += high.downward * part(high);
      write(below += stride, from_below + up);
      write(above -= stride, from_above + down);
    }
  }

  struct QueryEvent {
    Index node, inputs_before;
  };

  const Job job_;
  const Chunks chunks_;
  const int64_t width_;
  double *upward_, *downward_;
  Index head_, input_count_, query_count_, input_nodes_[kChunk];
  ScanInput<T> inputs_[kChunk];
  QueryEvent query_events_[kChunk];
};

// Turns each chunk's totals into those of the chunks before it, in one direction.
void carry_totals(const Chunks& chunks, Span graph, Index head, bool downward) {
  constexpr int64_t kRun = 64;
  const Index count = Chunks::count(graph);
  for (int64_t first = 0; first <= chunks.width; first += kRun) {
    double running[kRun] = {};
    for (Index i = 0; i < count; ++i) {
      double* const sums = chunks.sums(graph, downward ? count - 1 - i : i, head, downward) + first;
      for (int64_t at = 0; at < min(kRun, chunks.width + 1 - first); ++at) {
        const double total = sums[at];
        sums[at] = running[at];
        running[at] += total;
      }
    }
  }
}

template <class T, int L>
class Scanner {
 public:
  Scanner(const AttendPairsArgs& args, const GraphItems& items, bool has_long_graphs,
          Context& context)
      : heads_(args.heads),
        items_(items),
        chunks_(args),
        tables_(context.threads, Chunk<SortedForward<T>, L>::table_size(args.width), context) {
    if (has_long_graphs)
      chunks_.table = static_cast<double*>(context.scratch(chunks_.bytes(heads_)));
  }

  template <class Job>
  void run(const Job& job) const {
    if (chunks_.table) {
      for_each_chunk(job, 2, [](auto& chunk, T*) OX_LAMBDA_INLINE { chunk.write_totals(); });
      const auto plan = [&](GraphSpans graph) {
        const Index count = Chunks::count(events_of(graph));
        return Items{count > 1 ? 2 * heads_ : 0, 4 * count * chunks_.width};
      };
      items_.run(plan, [&](GraphSpans graph, int64_t first, int64_t last) {
        for (int64_t item = first; item < last; ++item)
          carry_totals(chunks_, events_of(graph), item / 2, item % 2);
      });
    }
    for_each_chunk(job, 1,
                   [](auto& chunk, T* table) OX_LAMBDA_INLINE { chunk.answer_queries(table); });
  }

 private:
  // Calls `body(chunk, table)` for each chunk of the graphs that have at least `min_chunks`.
  template <class Job, class Body>
  void for_each_chunk(const Job& job, Index min_chunks, Body body) const {
    const auto plan = [&](GraphSpans graph) {
      const Index count = Chunks::count(events_of(graph));
      return Items{count >= min_chunks ? count * heads_ : 0,
                   min(events_of(graph).size(), kChunk) * (chunks_.width + 16)};
    };
    items_.run(plan, [&](GraphSpans graph, int64_t first, int64_t last) {
      Chunk<Job, L> chunk(job, chunks_);
      T* const table = tables_.mine();
      const Index count = Chunks::count(events_of(graph));
      for (int64_t item = first; item < last; ++item) {
        chunk.open(events_of(graph), item % count, item / count);
        body(chunk, table);
      }
    });
  }

  const int64_t heads_;
  const GraphItems& items_;
  Chunks chunks_;
  const PerThread<T> tables_;
};

// Writes the factors of one end of a graph. A node without pairs counts as masked.
template <bool AreTargets, class T>
void write_factors(const SortedJob<T>& job, GraphSpans graph, Index head, T max_source) {
  constexpr int L = kWide<T>;
  constexpr Index kRun = 64;
  const AttendPairsArgs& args = job.args;
  const Csr perm = (AreTargets ? args.pairs.targets : args.pairs.sources).perm;
  const Matrix matrix = AreTargets ? args.query : args.key;
  const Span nodes = AreTargets ? graph.targets : graph.sources;
  const bool has_pairs = graph.targets.size() > 0 && graph.sources.size() > 0;
  const auto highest = max_source - Vector<T, L>{};
  const T slope = args.slope;
  for (Index first = nodes.begin; first < nodes.end; first += kRun) {
    const Index count = min(kRun, nodes.end - first);
    T scores[kRun] = {};
    Factors<Vector<T, L>> found[kRun / L];
    for (Index i = 0; i < count; ++i) {
      const Index node = perm.column(first + i);
      scores[i] = has_pairs ? matrix.row<T>(node)[head] : minus_infinity<T>();
      if (AreTargets) job.write_max_score(node, head, max_source);
    }
    for (Index i = 0; i < count; i += L) {
      found[i / L] = AreTargets ? factors_of_target(load<L>(scores + i), highest, slope, Exp{})
                                : factors_of_source(load<L>(scores + i), highest, slope, Exp{});
    }
    for (Index i = 0; i < count; ++i) {
      const Index node = perm.column(first + i);
      Factors<T>& to = AreTargets ? job.target_factors(node, head) : job.source_factors(node, head);
      to.high = found[i / L].high[i % L];
      to.low = found[i / L].low[i % L];
    }
  }
}

template <class T>
void find_factors(const SortedJob<T> job, GraphSpans graph, Index head) {
  const AttendPairsArgs& args = job.args;
  T max_source = minus_infinity<T>();
  for (Index i = graph.sources.begin; i < graph.sources.end; ++i)
    max_source = max(max_source, args.key.row<T>(args.pairs.sources.perm.column(i))[head]);
  write_factors<false>(job, graph, head, max_source);
  write_factors<true>(job, graph, head, max_source);
}

template <class T, int L>
void run(const AttendPairsArgs& args, Index largest_graph, Context& context) {
  const GraphItems items(args.pairs, context);
  const Scanner<T, L> scanner(args, items, 2 * largest_graph > kChunk, context);
  const SortedJob<T> job{args};
  if (args.backward) {
    T* const deltas = static_cast<T*>(context.scratch(args.heads * args.targets * sizeof(T)));
    scanner.run(SortedByTarget<T>{{job}, deltas});
    scanner.run(SortedBySource<T>{job, deltas});
    return;
  }
  items.run(
      [&](GraphSpans graph) { return Items{args.heads, int64_t{16} * events_of(graph).size()}; },
      [&](GraphSpans graph, int64_t first, int64_t last) {
        for (int64_t head = first; head < last; ++head) find_factors(job, graph, head);
      });
  scanner.run(SortedForward<T>{{job}});
}

}  // namespace

void attend_sorted(const AttendPairsArgs& given, Context& context) {
  const Index largest_graph = validate(given.pairs), events = given.sources + given.targets;
  for (int64_t head = 0; head < given.heads; ++head) {
    if (largest(given.events + head * events, events) >= events)
      reject_graph("an event is out of range");
  }
  with_widened(given, context, [&](const AttendPairsArgs& args, auto scalar) {
    using T = decltype(scalar);
    with_lanes<T>(args.width, [&](auto lanes) {
      run<T, decltype(lanes)::value>(args, largest_graph, context);
    });
  });
}

}  // namespace ox::cpu::OX_ISA
