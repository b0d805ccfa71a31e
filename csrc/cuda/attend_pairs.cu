// A block owns one head of a run of nodes, in the order of `members`, so many small graphs share a
// block and a large one spreads over many. The far ends pass through shared memory, a tile at a
// time.
#include "cuda/attention.cuh"
#include "cuda/kernels.h"

namespace ox::cuda {
namespace {

constexpr Index kTileNodes = 64;
constexpr size_t kTileBytes = 32 << 10;

struct PairPlan {
  Csr members, batch;
  bool self_pairs;
  Index tile_nodes;
  Index row_words;  // 16-byte words in a head; zero if heads are too wide for shared memory

  __device__ Span graph_at(Index position) const {
    return members.span(batch.column(members.column(position)));
  }
};

template <class Walk>
constexpr Index kRowsPerEnd = Walk::Score::kOneChannel ? 1 : 2;

// Fills `ends`, and copies the rows that they point to into `words`.
template <class Walk, class T>
__device__ __forceinline__ void stage(const Walk& walk, const PairPlan& plan, Span tile, Index head,
                                      End<T>* ends, uint4* words) {
  const Index end_words = kRowsPerEnd<Walk> * plan.row_words;
  if (threadIdx.x < tile.size()) {
    End<T> end = walk.far_end(plan.members.column(tile.begin + threadIdx.x), head);
    if (end_words > 0) {
      end.carried = reinterpret_cast<const T*>(words + threadIdx.x * end_words);
      end.scored = end.carried + walk.layout.width;
    }
    ends[threadIdx.x] = end;
  }
  for (Index word = threadIdx.x; word < tile.size() * end_words; word += kBlock) {
    const End<T> end = walk.far_end(plan.members.column(tile.begin + word / end_words), head);
    const T* const row = word % end_words < plan.row_words ? end.carried : end.scored;
    words[word] = reinterpret_cast<const uint4*>(row)[word % plan.row_words];
  }
}

template <class Walk>
__global__ void __launch_bounds__(kBlock) walk_pairs(const Walk walk, const PairPlan plan) {
  using T = typename Walk::Stored;
  using State = typename Owner<Walk>::State;
  OX_SHARED_ARRAY(End<T>, ends);
  uint4* const words = reinterpret_cast<uint4*>(ends + kTileNodes);

  const Index groups = kBlock >> walk.layout.lane_bits, first = blockIdx.x / walk.parts() * groups;
  const Index last = lesser(first + groups, plan.members.entries) - 1;
  const Index position = first + (threadIdx.x >> walk.layout.lane_bits);
  const bool is_real = position <= last;
  const Index node = plan.members.column(lesser(position, last));
  const Span graph = is_real ? plan.graph_at(position) : Span{};
  const Owner<Walk> owner(walk, node, blockIdx.x % walk.parts());

  State total;
  const Index stop = plan.graph_at(last).end;
  for (Index begin = plan.graph_at(first).begin; begin < stop; begin += plan.tile_nodes) {
    const Span tile{begin, lesser(begin + plan.tile_nodes, stop)};
    stage(walk, plan, tile, owner.head(), ends, words);
    __syncthreads();
    State sums;  // Adding by tiles keeps rounding small in a large graph.
    const Index end = lesser(tile.end, graph.end);
    for (Index other = greater(begin, graph.begin); __ballot_sync(kWholeWarp, other < end);
         ++other) {
      const End<T> far = ends[other < end ? other - begin : 0];
      const bool active = other < end && (plan.self_pairs || other != position);
      const Index target = Walk::kOwnsTarget ? node : far.node,
                  source = Walk::kOwnsTarget ? far.node : node;
      owner.visit(sums, active, far, 0, walk.keep(target, source, owner.head()));
    }
    total.merge(sums);
    __syncthreads();
  }
  if (is_real) owner.finish(total);
}

template <class Walk>
void run(const Walk& walk, const AttendPairsArgs& args, Context& context) {
  using T = typename Walk::Stored;
  const size_t row_bytes = walk.layout.stripes == 1 ? args.width * sizeof(T) : 0;
  const size_t end_bytes = kRowsPerEnd<Walk> * row_bytes;
  const Index tile_nodes = end_bytes * kTileNodes <= kTileBytes
                               ? kTileNodes
                               : static_cast<Index>(kTileBytes / end_bytes);
  const PairPlan plan{args.members, args.batch, args.self_pairs, tile_nodes,
                      static_cast<Index>(row_bytes / 16)};
  const int64_t runs = ceil_div<int64_t>(args.targets, kBlock >> walk.layout.lane_bits);
  launch(context, walk_pairs<Walk>, runs * walk.parts(),
         kTileNodes * sizeof(End<T>) + tile_nodes * end_bytes, walk, plan);
}

}  // namespace

void attend_pairs(const AttendPairsArgs& args, Context& context) {
  each_walk(args, context, [&](const auto& walk) { run(walk, args, context); });
}

}  // namespace ox::cuda
