// The two-sided scan of common/attend_sorted.h in three launches: total each chunk, carry the
// totals across each graph, then scan each chunk up and down. A group of lanes takes one head of a
// chunk.
#include "common/attend_sorted.h"
#include "cuda/head.cuh"
#include "cuda/kernels.h"

namespace ox::cuda {
namespace {

constexpr Index kChunk = 32;
using Chunks = EventChunks<kChunk>;

template <class Job>
using TileOf = Tile<typename Job::Stored, true>;

struct ScanPlan {
  Chunks chunks;
  int lane_bits;
  Index items;  // one for each graph's first chunk, then one for every kChunk / 2 nodes
};

// What one lane works on. `count` is zero where there is no chunk.
struct Place {
  Span graph;
  Index chunk, head, lane, first_event, count;

  __device__ __forceinline__ Place(const AttendPairsArgs& args, const ScanPlan& plan)
      : graph{}, chunk(0) {
    const int64_t group = (int64_t{blockIdx.x} * kBlock + threadIdx.x) >> plan.lane_bits;
    const int64_t item = group / args.heads;
    head = static_cast<Index>(group % args.heads);
    lane = threadIdx.x & ((1 << plan.lane_bits) - 1);
    if (item < args.members.rows) {
      graph = args.members.span(static_cast<Index>(item));
    } else if (item < plan.items) {
      // A later chunk belongs to the last multiple of kChunk / 2 that is not past its start.
      const Index position = static_cast<Index>(item - args.members.rows) * (kChunk / 2);
      const Span found = args.members.span(args.batch.column(args.members.column(position)));
      if (found.begin < position) {
        graph = found;
        chunk = ceil_div(position - found.begin, kChunk / 2);
      }
    }
    const Span events = chunk < Chunks::count(graph) ? Chunks::events(graph, chunk) : Span{};
    first_event = events.begin;
    count = events.size();
  }

  __device__ bool has_siblings() const { return count > 0 && Chunks::count(graph) > 1; }
};

template <class Job>
__global__ void __launch_bounds__(kBlock) total_chunks(const Job job, const ScanPlan plan) {
  using Wide = TileOf<Job>;
  const Place place(job.args, plan);
  if (!place.has_siblings()) return;
  double* const upward = plan.chunks.sums(place.graph, place.chunk, place.head, false);
  double* const downward = plan.chunks.sums(place.graph, place.chunk, place.head, true);
  const int64_t width = job.args.width;
  for (int64_t at = place.lane * Wide::kWidth; at < width; at += Wide::kWidth << plan.lane_bits) {
    Values<Wide> up{}, down{};
    typename Wide::Scalar scalar_up = 0, scalar_down = 0;
    for (Index i = 0; i < place.count; ++i) {
      const Event event = event_at(job, place.head, place.first_event + i);
      if (!event.gives) continue;
      const auto gift = job.gift(event.node, place.head);
      const auto values = Wide::load(gift.row + at);
      add_scaled(up, gift.upward, values);
      add_scaled(down, gift.downward, values);
      scalar_up += gift.upward * gift.scalar;
      scalar_down += gift.downward * gift.scalar;
    }
    OX_UNROLL
    for (int i = 0; i < Wide::kWidth; ++i) {
      upward[at + i] = up.at[i];
      downward[at + i] = down.at[i];
    }
    if (at == 0) {
      upward[width] = scalar_up;
      downward[width] = scalar_down;
    }
  }
}

constexpr Index kCarryColumns = 4, kCarrySegments = kBlock / kCarryColumns;

// Turns each chunk's totals into those of the chunks before it. A block takes a few columns of one
// graph, head and direction, and cuts the chunks into segments.
__global__ void __launch_bounds__(kBlock)
    carry_totals(const Chunks chunks, const Csr members, const Index heads, const Index runs) {
  OX_SHARED_ARRAY(double, totals);
  const Index list = blockIdx.x / runs, head = list / 2 % heads;
  const bool downward = list % 2;
  const Span graph = members.span(list / 2 / heads);
  const Index count = Chunks::count(graph), length = ceil_div(count, kCarrySegments);
  if (count <= 1) return;
  const Index column = blockIdx.x % runs * kCarryColumns + threadIdx.x % kCarryColumns;
  const Index first = threadIdx.x / kCarryColumns * length;
  const Index last = column <= chunks.width ? lesser(first + length, count) : 0;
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
  for (Index i = first; i < last; ++i) {
    total = *cell(i);
    *cell(i) = running;
    running += total;
  }
}

// Calls `take(i, node, sums)` for each taker, from the last to the first. `part(gift)` gives the N
// values of a gift whose carried sums start at `column`.
template <int N, class Job, class Part, class Take>
__device__ __forceinline__ void scan(const Job& job, const ScanPlan& plan, const Place& place,
                                     int64_t column, Part part, Take take) {
  using S = typename Job::S;
  const auto carried = [&](bool downward) {
    Pack<S, N> sums{};
    if (place.has_siblings()) {
      const double* const from =
          plan.chunks.sums(place.graph, place.chunk, place.head, downward) + column;
      OX_UNROLL
      for (int i = 0; i < N; ++i) sums.at[i] = static_cast<S>(from[i]);
    }
    return sums;
  };
  Pack<S, N> below[kChunk], up{}, down{};
  for (Index i = 0; i < place.count; ++i) {
    const Event event = event_at(job, place.head, place.first_event + i);
    if (event.gives) {
      const auto gift = job.gift(event.node, place.head);
      add_scaled(up, gift.upward, part(gift));
    } else {
      below[i] = up;
    }
  }
  const Sides<Pack<S, N>> outside{carried(false), carried(true)};
  for (Index i = place.count; i-- > 0;) {
    const Event event = event_at(job, place.head, place.first_event + i);
    if (event.gives) {
      const auto gift = job.gift(event.node, place.head);
      add_scaled(down, gift.downward, part(gift));
    } else {
      Sides<Pack<S, N>> sums = outside;
      add_scaled(sums.below, S{1}, below[i]);
      add_scaled(sums.above, S{1}, down);
      take(i, event.node, sums);
    }
  }
}

template <class Job>
__global__ void __launch_bounds__(kBlock) serve_takers(const Job job, const ScanPlan plan) {
  using T = typename Job::Stored;
  using S = typename Job::S;
  using Wide = TileOf<Job>;
  const Place place(job.args, plan);
  const int64_t width = job.args.width;

  Sides<S> scalars[kChunk], dots[kChunk];
  scan<1>(
      job, plan, place, width, [](const Gift<T>& gift) { return Pack<S, 1>{{gift.scalar}}; },
      [&](Index i, Index, const Sides<Pack<S, 1>>& sums) {
        scalars[i] = {sums.below.at[0], sums.above.at[0]};
        if (Job::kProbes) dots[i] = {};
      });
  for (int64_t at = place.lane * Wide::kWidth; at < width; at += Wide::kWidth << plan.lane_bits) {
    scan<Wide::kWidth>(
        job, plan, place, at, [&](const Gift<T>& gift) { return Wide::load(gift.row + at); },
        [&](Index i, Index node, const Sides<Values<Wide>>& sums) {
          const Claim<T> claim = job.claim(node, place.head, scalars[i]);
          if constexpr (Job::kProbes) {
            const auto probe = Wide::load(claim.probe + at);
            dots[i].below += dot(sums.below, probe);
            dots[i].above += dot(sums.above, probe);
          }
          if constexpr (Job::kWrites) {
            auto out = scaled(sums.below, claim.factors.below);
            add_scaled(out, claim.factors.above, sums.above);
            Wide::store(claim.out + at, out);
          }
        });
  }

  for (Index i = 0; __ballot_sync(kWholeWarp, i < place.count); ++i) {
    const Event event =
        i < place.count ? event_at(job, place.head, place.first_event + i) : Event{0, true};
    Sides<S> dot{};
    if constexpr (Job::kProbes) {
      if (!event.gives) dot = dots[i];
      dot = {group_sum(dot.below, 1 << plan.lane_bits), group_sum(dot.above, 1 << plan.lane_bits)};
    }
    if (event.gives || place.lane > 0) continue;
    job.finish(event.node, place.head, job.claim(event.node, place.head, scalars[i]), scalars[i],
               dot);
  }
}

struct Exp {
  template <class S>
  OX_INLINE S operator()(S x) const {
    return exp(x);
  }
};

// A thread for each head of each node.
template <class T>
__global__ void __launch_bounds__(kBlock) find_factors(const SortedJob<T> job, const Matrix tops,
                                                       PairFactors<Accumulator<T>>* const copy) {
  using S = Accumulator<T>;
  const AttendPairsArgs& args = job.args;
  const int64_t thread = int64_t{blockIdx.x} * kBlock + threadIdx.x;
  if (thread >= args.heads * args.targets) return;
  const Index node = static_cast<Index>(thread / args.heads),
              head = static_cast<Index>(thread % args.heads);
  copy[job.place(node, head)] = job.factors(node, head) =
      pair_factors(args.key.row<S>(node)[head], args.query.row<S>(node)[head],
                   tops.row<S>(args.batch.column(node))[head], static_cast<S>(args.slope), Exp{});
}

template <class Job>
void run_scan(const Job& job, const ScanPlan& plan, Context& context) {
  const AttendPairsArgs& args = job.args;
  const int64_t blocks = ceil_div<int64_t>(plan.items * args.heads << plan.lane_bits, kBlock);
  const Index heads = static_cast<Index>(args.heads),
              runs = ceil_div(static_cast<Index>(args.width + 1), kCarryColumns);
  launch(context, total_chunks<Job>, blocks, 0, job, plan);
  launch(context, carry_totals, args.members.rows * args.heads * 2 * runs, kBlock * sizeof(double),
         plan.chunks, args.members, heads, runs);
  launch(context, serve_takers<Job>, blocks, 0, job, plan);
}

template <class T>
void run(const AttendPairsArgs& args, Context& context) {
  using S = Accumulator<T>;
  ScanPlan plan{Chunks(args), log2_covering(tile_count<Tile<T, true>>(args.width), kWarp),
                args.members.rows + ceil_div(args.targets, kChunk / 2)};
  plan.chunks.table = static_cast<double*>(context.scratch(plan.chunks.bytes(args.heads)));
  const SortedJob<T> job{args};
  const int64_t count = args.heads * args.targets;
  if (args.backward) {
    S* const means = static_cast<S*>(context.scratch(count * sizeof(S)));
    run_scan(SortedByTarget<T>{{job}, means}, plan, context);
    run_scan(SortedBySource<T>{job, means}, plan, context);
    return;
  }

  AggregateArgs highest{};
  highest.dtype = std::is_same_v<S, double> ? Dtype::kFloat64 : Dtype::kFloat32;
  highest.reduce = Reduce::kMax;
  highest.width = args.heads;
  highest.csr = args.members;
  highest.x = args.key;
  highest.out = {context.scratch(args.members.rows * args.heads * sizeof(S)), args.heads};
  aggregate(highest, context);
  auto* const unnormalised =
      static_cast<PairFactors<S>*>(context.scratch(count * sizeof(PairFactors<S>)));
  launch(context, find_factors<T>, ceil_div<int64_t>(count, kBlock), 0, job, highest.out,
         unnormalised);
  run_scan(SortedForward<T>{{job}, unnormalised}, plan, context);
}

}  // namespace

void attend_sorted(const AttendPairsArgs& args, Context& context) {
  with_float_type(args.dtype, [&](auto stored) { run<decltype(stored)>(args, context); });
}

}  // namespace ox::cuda
