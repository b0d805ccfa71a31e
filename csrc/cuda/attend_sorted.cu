// The two-sided scan of common/attend_sorted.h in three launches: total each chunk, carry the
// totals across each graph, then scan each chunk up and down. A warp takes one head of a chunk,
// with a lane for each event.
#include "common/attend_sorted.h"
#include "cuda/kernels.h"
#include "cuda/tile.cuh"
#include "cuda/warp.cuh"

namespace ox::cuda {
namespace {

constexpr Index kChunk = kWarp;
using Chunks = EventChunks<kChunk>;

struct ScanPlan {
  Chunks chunks;
  Index items;  // one for each graph's first chunk, then one for every kChunk events
};

// Returns the graph that holds an event of a head's list.
__device__ __forceinline__ Index graph_of_event(const AllPairs& pairs, Index position) {
  if (pairs.is_one_set()) return pairs.targets.graph_at(position / 2);
  Index first = 0;
  for (Index last = pairs.graphs(); last - first > 1;) {
    const Index middle = (first + last) / 2;
    if (events_of(pairs.graph(middle)).begin <= position) {
      first = middle;
    } else {
      last = middle;
    }
  }
  return first;
}

// One lane's event. A lane with a query, or with no event, holds an empty input.
template <class Job>
struct ScanLane {
  using S = typename Job::S;
  using Wide = Tile<typename Job::Stored, true>;

  Index head, node = 0;
  bool has_chunk, is_query = false;
  ScanInput<typename Job::Stored> input{};
  double *upward = nullptr, *downward = nullptr;  // null in a graph of one chunk

  __device__ __forceinline__ ScanLane(const Job& job, const ScanPlan& plan) {
    const AttendPairsArgs& args = job.args;
    const int64_t warp = (int64_t{blockIdx.x} * kBlock + threadIdx.x) / kWarp;
    const int64_t item = warp / args.heads;
    head = static_cast<Index>(warp % args.heads);
    Span graph{};
    Index chunk = 0;
    if (item < args.pairs.graphs()) {
      graph = events_of(args.pairs.graph(static_cast<Index>(item)));
    } else if (item < plan.items) {
      // A later chunk belongs to the last multiple of kChunk that is not past its start.
      const Index position = static_cast<Index>(item - args.pairs.graphs()) * kChunk;
      const Span found = events_of(args.pairs.graph(graph_of_event(args.pairs, position)));
      if (found.begin < position) {
        graph = found;
        chunk = ceil_div(position - found.begin, kChunk);
      }
    }
    has_chunk = chunk < Chunks::count(graph);
    if (!has_chunk) return;
    if (Chunks::count(graph) > 1) {
      upward = plan.chunks.sums(graph, chunk, head, false);
      downward = plan.chunks.sums(graph, chunk, head, true);
    }
    const Span events = Chunks::events(graph, chunk);
    if (threadIdx.x % kWarp >= events.size()) return;
    const Event event = event_at(job, head, events.begin + threadIdx.x % kWarp);
    node = event.node;
    is_query = !event.is_input;
    if (event.is_input) input = job.scan_input(node, head);
  }

  __device__ __forceinline__ Values<Wide> load_input(int64_t channel) const {
    return input.row ? Wide::load(input.row + channel) : Values<Wide>{};
  }

  // Returns one column's sums below and above this lane, over the whole graph, given each lane's
  // `value` in that column.
  __device__ __forceinline__ Sides<S> sums(S value, int64_t column) const {
    Sides<S> sums{warp_inclusive_sum<false>(input.upward * value),
                  warp_inclusive_sum<true>(input.downward * value)};
    if (upward) {
      sums.below += static_cast<S>(upward[column]);
      sums.above += static_cast<S>(downward[column]);
    }
    return sums;
  }

  // Stores the chunk's two totals of one column. One exchange leaves each direction with half of
  // the warp, so the two share their shuffles.
  __device__ __forceinline__ void store_totals(S value, int64_t column) const {
    const bool is_upper = threadIdx.x & kWarp / 2;
    const S kept = (is_upper ? input.downward : input.upward) * value;
    const S passed = (is_upper ? input.upward : input.downward) * value;
    S total = kept + __shfl_xor_sync(kWholeWarp, passed, kWarp / 2);
    OX_UNROLL
    for (int step = kWarp / 4; step > 0; step /= 2)
      total += __shfl_xor_sync(kWholeWarp, total, step);
    if (threadIdx.x % (kWarp / 2) == 0) (is_upper ? downward : upward)[column] = total;
  }
};

template <class Job>
__global__ void __launch_bounds__(kBlock) total_chunks(const Job job, const ScanPlan plan) {
  using Wide = typename ScanLane<Job>::Wide;
  const ScanLane<Job> lane(job, plan);
  if (!lane.upward) return;
  for (int64_t at = 0; at < job.args.width; at += Wide::kWidth) {
    const auto values = lane.load_input(at);
    OX_UNROLL
    for (int i = 0; i < Wide::kWidth; ++i) lane.store_totals(values.at[i], at + i);
  }
  lane.store_totals(lane.input.scalar, job.args.width);
}

constexpr Index kCarryColumns = 4, kCarryBatch = 8, kCarrySegments = kBlock / kCarryColumns;

// Turns each chunk's totals into those of the chunks before it. A block takes a few columns of one
// graph, head and direction, and cuts the chunks into segments.
__global__ void __launch_bounds__(kBlock)
    carry_totals(const Chunks chunks, const AllPairs pairs, const Index heads, const Index runs) {
  OX_SHARED_ARRAY(double, totals);
  const Index list = blockIdx.x / runs, head = list / 2 % heads;
  const bool downward = list % 2;
  const Span graph = events_of(pairs.graph(list / 2 / heads));
  const Index count = Chunks::count(graph), length = ceil_div(count, kCarrySegments);
  if (count <= 1) return;
  const Index column = blockIdx.x % runs * kCarryColumns + threadIdx.x % kCarryColumns;
  const Index first = threadIdx.x / kCarryColumns * length;
  const Index last = column <= chunks.width ? min(first + length, count) : 0;
  const auto cell = [&](Index i) {
    return chunks.sums(graph, downward ? count - 1 - i : i, head, downward) + column;
  };

  double total = 0, running = 0;
  for (Index i = first; i < last; ++i) total += *cell(i);
  totals[threadIdx.x] = total;
  __syncthreads();
  if (first >= last) return;
  for (Index i = threadIdx.x % kCarryColumns; i < threadIdx.x; i += kCarryColumns)
    running += totals[i];
  for (Index begin = first; begin < last; begin += kCarryBatch) {
    double own[kCarryBatch];  // Loaded ahead, since the compiler moves no load past a store.
    OX_UNROLL
    for (Index i = 0; i < kCarryBatch; ++i) own[i] = *cell(min(begin + i, last - 1));
    OX_UNROLL
    for (Index i = 0; i < kCarryBatch; ++i) {
      if (begin + i < last) *cell(begin + i) = running;
      running += own[i];
    }
  }
}

template <class Job>
__global__ void __launch_bounds__(kBlock) answer_queries(const Job job, const ScanPlan plan) {
  using Wide = typename ScanLane<Job>::Wide;
  using S = typename Job::S;
  const ScanLane<Job> lane(job, plan);
  if (!lane.has_chunk) return;
  const Sides<S> scalars = lane.sums(lane.input.scalar, job.args.width);
  ScanQuery<typename Job::Stored> query{};
  if (lane.is_query) query = job.scan_query(lane.node, lane.head, scalars);

  Sides<S> dots{};
  for (int64_t at = 0; at < job.args.width; at += Wide::kWidth) {
    const auto values = lane.load_input(at);
    Values<Wide> dot_with{}, out;
    if (Job::kDots && lane.is_query) dot_with = Wide::load(query.dot_with + at);
    OX_UNROLL
    for (int i = 0; i < Wide::kWidth; ++i) {
      const Sides<S> sums = lane.sums(values.at[i], at + i);
      dots.below += sums.below * dot_with.at[i];
      dots.above += sums.above * dot_with.at[i];
      out.at[i] = query.factors.below * sums.below + query.factors.above * sums.above;
    }
    if (Job::kWrites && lane.is_query) Wide::store(query.out + at, out);
  }
  if (lane.is_query) job.finish(lane.node, lane.head, query, scalars, dots);
}

struct Exp {
  template <class S>
  OX_INLINE S operator()(S x) const {
    return exp(x);
  }
};

// Computes the Factors. A thread takes one head of the source and of the target of one number. A
// node without pairs counts as masked.
template <class T>
__global__ void __launch_bounds__(kBlock)
    find_factors(const SortedJob<T> job, const Matrix max_sources) {
  using S = Accumulator<T>;
  const AttendPairsArgs& args = job.args;
  const int64_t thread = int64_t{blockIdx.x} * kBlock + threadIdx.x;
  const AllPairs& pairs = args.pairs;
  const Index node = static_cast<Index>(thread / args.heads),
              head = static_cast<Index>(thread % args.heads);
  const S slope = static_cast<S>(args.slope);
  if (node < args.sources) {
    const Index graph = pairs.sources.batch.column(node);
    const S score = pairs.targets.perm.span(graph).size() > 0 ? args.key.row<S>(node)[head]
                                                              : minus_infinity<S>();
    job.source_factors(node, head) =
        factors_of_source(score, max_sources.row<S>(graph)[head], slope, Exp{});
  }
  if (node < args.targets) {
    const Index graph = pairs.targets.batch.column(node);
    const S max_source = max_sources.row<S>(graph)[head];
    const S score = pairs.sources.perm.span(graph).size() > 0 ? args.query.row<S>(node)[head]
                                                              : minus_infinity<S>();
    job.write_max_score(node, head, max_source);
    job.target_factors(node, head) = factors_of_target(score, max_source, slope, Exp{});
  }
}

template <class Job>
void run_scan(const Job& job, const ScanPlan& plan, Context& context) {
  const AttendPairsArgs& args = job.args;
  const int64_t blocks = ceil_div<int64_t>(plan.items * args.heads * kWarp, kBlock);
  const Index heads = static_cast<Index>(args.heads),
              runs = ceil_div(static_cast<Index>(args.width + 1), kCarryColumns);
  launch(context, total_chunks<Job>, blocks, 0, job, plan);
  launch(context, carry_totals, args.pairs.graphs() * args.heads * 2 * runs,
         kBlock * sizeof(double), plan.chunks, args.pairs, heads, runs);
  launch(context, answer_queries<Job>, blocks, 0, job, plan);
}

template <class T>
void run(const AttendPairsArgs& args, Context& context) {
  using S = Accumulator<T>;
  ScanPlan plan{Chunks(args), args.pairs.graphs() + ceil_div(args.sources + args.targets, kChunk)};
  plan.chunks.table = static_cast<double*>(context.scratch(plan.chunks.bytes(args.heads)));
  const SortedJob<T> job{args};
  if (args.backward) {
    S* const deltas = static_cast<S*>(context.scratch(args.heads * args.targets * sizeof(S)));
    run_scan(SortedByTarget<T>{{job}, deltas}, plan, context);
    run_scan(SortedBySource<T>{job, deltas}, plan, context);
    return;
  }

  AggregateArgs highest{};
  highest.dtype = std::is_same_v<S, double> ? Dtype::kFloat64 : Dtype::kFloat32;
  highest.reduce = Reduce::kMax;
  highest.width = args.heads;
  highest.csr = args.pairs.sources.perm;
  highest.x = args.key;
  highest.out = {context.scratch(args.pairs.graphs() * args.heads * sizeof(S)), args.heads};
  aggregate(highest, context);
  const int64_t threads = args.heads * max(args.sources, args.targets);
  launch(context, find_factors<T>, ceil_div<int64_t>(threads, kBlock), 0, job, highest.out);
  run_scan(SortedForward<T>{{job}}, plan, context);
}

}  // namespace

void attend_sorted(const AttendPairsArgs& args, Context& context) {
  with_float_type(args.dtype, [&](auto stored) { run<decltype(stored)>(args, context); });
}

}  // namespace ox::cuda
