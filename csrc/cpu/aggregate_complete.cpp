// Streams whole rows, as a copy does: one graph's results are written while the next is read. A
// large graph is split as common/splits.h describes, and all threads read it and then write it.
#include "common/aggregate_complete.h"

#include "common/splits.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "cpu/validate.h"

namespace ox::cpu::OX_ISA {
namespace {

#define OX_NO_UNROLL _Pragma("GCC unroll 1")  // Unrolling tiles gains nothing, and slows the build.

// The running reduction of one graph, over as many tiles as are cheap to keep on the stack.
template <class Job>
class GraphState {
 public:
  using Tile = typename Job::Tile;
  using State = typename Job::State;
  static constexpr int kTiles = Tile::kWidth < 64 ? 4 : 256 / Tile::kWidth;

  // Whether long rows are best read whole, one by one, and left to the processor's prefetcher. So
  // it is on Zen 4, but not on Zen 3. AVX-512 stands for the newer kind.
  static OX_INLINE bool streams_unaided(const Job& job) {
    return kVectorBytes == 64 && Tile::kWidth * sizeof(typename Job::T) >= 256 &&
           job.args.width <= kTiles * Tile::kWidth;
  }

  __attribute__((noinline)) void reset(const Job& job, int64_t first_tile) {
    count_ = min<int64_t>(kTiles, tile_count<Tile>(job.args.width) - first_tile);
    OX_NO_UNROLL
    for (int i = 0; i < count_; ++i) {
      channels_[i] = tile_start<Tile>(first_tile + i, job.args.width);
      states_[i].reset();
    }
  }

  OX_INLINE void add(const Job& job, Span entries) {
    const bool prefetches = needs_prefetch(job, entries.begin);
    OX_NO_UNROLL
    for (int i = 0, count = count_; i < count; ++i) {
      const int64_t channel = channels_[i];
      // Leaving a node out takes more running values than there are registers.
      std::conditional_t<Job::kSelfPairs, State, State&> state = states_[i];
      OX_NO_UNROLL
      for (Index entry = entries.begin; entry < entries.end; ++entry) {
        if (prefetches) prefetch_tile<Tile>(job.args.x, node_ahead_of(job, entry), channel);
        state.add(job.message(job.operands(0, entry), channel));
      }
      if constexpr (Job::kSelfPairs) states_[i] = state;
    }
  }

  OX_INLINE void merge(const GraphState& other) {
    OX_NO_UNROLL
    for (int i = 0; i < count_; ++i) states_[i].merge(other.states_[i]);
  }

  // Prepares the results, once all of a graph's `size` nodes have been added.
  __attribute__((noinline)) void finalize(const Job& job, Index size) {
    size_ = size;
    if constexpr (Job::kSelfPairs) {
      OX_NO_UNROLL
      for (int i = 0; i < count_; ++i) results_[i] = job.result(0, size, channels_[i], states_[i]);
    }
  }

  OX_INLINE void write_results(const Job& job, Span entries) const {
    const bool prefetches = needs_prefetch(job, entries.begin);
    OX_NO_UNROLL
    for (int i = 0, count = count_; i < count; ++i) {
      const int64_t channel = channels_[i];
      Values<Tile> values = Job::kSelfPairs ? results_[i] : Values<Tile>{};
      OX_NO_UNROLL
      for (Index entry = entries.begin; entry < entries.end; ++entry) {
        const Index node = job.args.perm.column(entry), ahead = node_ahead_of(job, entry);
        if (prefetches) prefetch_tile<Tile, true>(job.args.out, ahead, channel);
        if constexpr (!Job::kSelfPairs) {
          if (prefetches) prefetch_tile<Tile>(job.args.x, ahead, channel);
          values = job.result(node, size_, channel, states_[i]);
        }
        Tile::store(job.args.out.template row<typename Job::T>(node) + channel, values);
      }
    }
  }

 private:
  static OX_INLINE Index node_ahead_of(const Job& job, Index entry) {
    const Csr& perm = job.args.perm;
    return perm.index[min(entry + kOutputsAhead, perm.entries - 1)];
  }

  // Whether to prefetch in software. The hardware prefetcher only follows consecutive nodes.
  static OX_INLINE bool needs_prefetch(const Job& job, Index entry) {
    const int64_t step = int64_t{node_ahead_of(job, entry)} - job.args.perm.index[entry];
    return !streams_unaided(job) || step != kOutputsAhead;
  }

  State states_[kTiles];
  Values<Tile> results_[Job::kSelfPairs ? kTiles : 1];
  int64_t channels_[kTiles];
  int count_;
  Index size_;
};

// Whether a graph is worth a second thread, or so long that one running sum would lose digits.
bool is_large(Span graph, int64_t width) {
  return graph.size() > 4 * kSplitSize ||
         (is_heavy(graph) && graph.size() * width >= kParallelWork);
}

// Whether a graph lists only its own nodes, in order. If all do, each node is written once.
bool lists_its_nodes(const AggregateCompleteArgs& args, Index graph) {
  const Span own = args.perm.span(graph);
  if (own.size() == 0) return true;
  const Index *const nodes = args.perm.index + own.begin, *const batch = args.batch.index;
  const size_t count = own.size();
  Index faults = nodes[count - 1] >= args.perm.columns;
  for (size_t i = 1; i < count; ++i) faults |= nodes[i] <= nodes[i - 1];
  if (faults) return false;
  if (const Index first = nodes[0]; nodes[count - 1] - first == count - 1) {  // Needs no gather.
    for (size_t i = 0; i < count; ++i) faults |= batch[first + i] ^ graph;
  } else {
    for (size_t i = 0; i < count; ++i) faults |= batch[nodes[i]] ^ graph;
  }
  return !faults;
}

// Adds the `unread` entries to one state while it writes the results of the `unwritten` ones from
// another. The job is passed by value, so that the compiler knows no store can alias it.
template <class Job>
__attribute__((noinline)) void stream(const Job job, GraphState<Job>* reading, Span unread,
                                      const GraphState<Job>* writing, Span unwritten) {
  // Rows of several tiles are read tile by tile, which streams only a few rows at a time.
  const Index few = GraphState<Job>::streams_unaided(job) ? 1 : 4;
  const Index rows = job.args.width > Job::Tile::kWidth ? few : 32;
  const auto take = [rows](Span& rest) {
    const Span run{rest.begin, min(rest.begin + rows, rest.end)};
    rest.begin = run.end;
    return run;
  };
  while (unread.size() + unwritten.size() > 0) {
    if (unread.size() > 0) reading->add(job, take(unread));
    if (unwritten.size() > 0) writing->write_results(job, take(unwritten));
  }
}

// Schedules the work of any job. Each split of a large graph has a GraphState of its own.
class GraphSchedule {
 public:
  OX_COMPILED_ONCE void run(const AggregateCompleteArgs& args, int64_t tiles, int64_t state_tiles,
                            size_t state_bytes, Context& context) {
    const Csr& perm = args.perm;
    const Index largest = validate_offsets(perm.ptr, perm.rows, perm.entries);
    const int threads = threads_for(perm.entries * args.width, context.threads);
    const int64_t tasks = tasks_for(threads);
    bool is_faulty = false;
    parallel_for(tasks, threads, [&](int64_t task) {
      const Span graphs = share_of_rows(perm, task, tasks);
      for (Index graph = graphs.begin; graph < graphs.end; ++graph) {
        if (!lists_its_nodes(args, graph)) __atomic_store_n(&is_faulty, true, __ATOMIC_RELAXED);
      }
      for (int64_t tile = 0; tile < tiles; tile += state_tiles) run_small(graphs, tile);
    });
    if (is_faulty) {
      validate(perm);
      validate(args.batch);
      reject_graph("each graph must list its own nodes, in order");
    }
    if (!is_large({0, largest}, args.width)) return;
    partials_ = context.scratch(split_count(perm) * state_bytes);
    for (int64_t tile = 0; tile < tiles; tile += state_tiles) run_large(args, tile, threads);
  }

 protected:
  virtual void run_small(Span graphs, int64_t first_tile) const = 0;
  virtual void read_split(Span entries, Index split, int64_t first_tile) const = 0;
  virtual void merge_split(Span graph, Span entries, Index split) const = 0;
  virtual void write_split(Span graph, Span entries) const = 0;

  void* partials_ = nullptr;

 private:
  void run_large(const AggregateCompleteArgs& args, int64_t first_tile, int threads) const {
    const Index splits = split_count(args.perm);
    const auto for_each_large_split = [&](int available,
                                          FunctionRef<void(Span, Span, Index)> body) {
      parallel_spans(splits, kSplitSize * args.width, available, [&](Span some) {
        for_each_split(args.perm, some, [&](Index, Span graph, Index split) {
          Span entries = split_entries(graph, split);
          if (split + 1 == splits_of(graph).end) entries.end = graph.end;  // With the remainder.
          if (is_large(graph, args.width)) body(graph, entries, split);
        });
      });
    };
    for_each_large_split(
        threads, [&](Span, Span entries, Index split) { read_split(entries, split, first_tile); });
    for_each_large_split(
        1, [&](Span graph, Span entries, Index split) { merge_split(graph, entries, split); });
    for_each_large_split(threads,
                         [&](Span graph, Span entries, Index) { write_split(graph, entries); });
  }
};

template <class Job>
class GraphReduction final : GraphSchedule {
 public:
  explicit GraphReduction(const Job& job) : job_(job) {}

  void run(Context& context) {
    const int64_t tiles = tile_count<typename Job::Tile>(job_.args.width);
    GraphSchedule::run(job_.args, tiles, GraphState<Job>::kTiles, sizeof(GraphState<Job>), context);
  }

 private:
  GraphState<Job>* state_of(Index split) const {
    return static_cast<GraphState<Job>*>(partials_) + split;
  }

  void run_small(Span graphs, int64_t first_tile) const override {
    GraphState<Job> states[2];
    int turn = 0;
    Span unwritten{};
    for (Index graph = graphs.begin; graph < graphs.end; ++graph) {
      const Span own = job_.args.perm.span(graph);
      if (own.size() == 0 || is_large(own, job_.args.width)) continue;
      states[turn].reset(job_, first_tile);
      stream(job_, states + turn, own, states + !turn, unwritten);
      states[turn].finalize(job_, own.size());
      turn = !turn;
      unwritten = own;
    }
    stream<Job>(job_, nullptr, {}, states + !turn, unwritten);
  }

  void read_split(Span entries, Index split, int64_t first_tile) const override {
    state_of(split)->reset(job_, first_tile);
    stream<Job>(job_, state_of(split), entries, nullptr, {});
  }

  void merge_split(Span graph, Span entries, Index split) const override {
    GraphState<Job>* const total = state_of(splits_of(graph).begin);
    if (entries.begin != graph.begin) total->merge(*state_of(split));
    if (entries.end == graph.end) total->finalize(job_, graph.size());
  }

  void write_split(Span graph, Span entries) const override {
    stream<Job>(job_, nullptr, {}, state_of(splits_of(graph).begin), entries);
  }

  const Job& job_;
};

}  // namespace

void aggregate_complete(const AggregateCompleteArgs& args, Context& context) {
  const auto run_job = [&](const auto& job) { GraphReduction(job).run(context); };
  with_tile<kVectorBytes == 64 ? 512 : 256>(args.dtype, args.width, [&](auto tile) {
    args.self_pairs ? with_complete_job<decltype(tile), true>(args, run_job)
                    : with_complete_job<decltype(tile), false>(args, run_job);
  });
}

}  // namespace ox::cpu::OX_ISA
