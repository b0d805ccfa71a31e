// Attention over all pairs. A block takes one head of a run of rows, in the order of `perm`, so
// many small graphs share a block and a large one spreads over many. The neighbours pass through
// shared memory, a tile at a time. Where nodes are too few to fill a card, each gets a row group,
// whose ranks lie far apart in the block so that a warp's lane groups still read the same
// neighbour.
#include "cuda/kernels.h"
#include "cuda/row_group.cuh"
#include "cuda/row_worker.cuh"

namespace ox::cuda {
namespace {

constexpr size_t kTileNodes = 128, kTileBytes = 24 << 10, kSharedBytes = 48 << 10;

// The rows are a parameter of their own: with them here, GATv2's kernels in 16 bits would spill.
struct PairPlan {
  Csr neighbours;  // their `perm`
  bool self_pairs;
  int row_bits;  // log2 of the nodes that a block takes
  Index row_group_size, tile_nodes;
  Index row_words;  // 16-byte words in a head; zero if heads are too wide for shared memory

  __device__ Span neighbours_of(const NodeSet& rows, Index position) const {
    return neighbours.span(rows.graph_at(position));
  }
};

template <class AttentionPass>
constexpr Index kRowsPerEndpoint = AttentionPass::Score::kOneChannel ? 1 : 2;

// Holds one tile of neighbours in shared memory, with the rows that they point to. They lie after
// the threads' running totals, which are there too because they would take too many registers.
template <class AttentionPass>
class SharedTile {
  using T = typename AttentionPass::Stored;

 public:
  __device__ __forceinline__ explicit SharedTile(Index row_words) : row_words_(row_words) {
    OX_SHARED_ARRAY(typename AttentionPass::State, totals);
    endpoints_ = reinterpret_cast<Endpoint<T>*>(totals + kBlock);
  }

  __device__ __forceinline__ void fill(const AttentionPass& pass, const Csr& perm, Span tile,
                                       Index head) const {
    const HeadLayout& layout = pass.layout;
    for (Index i = threadIdx.x >> layout.lane_bits; i < tile.size();
         i += kBlock >> layout.lane_bits) {
      const Endpoint<T> endpoint = pass.neighbour(perm.column(tile.begin + i), head);
      if (layout.lane() == 0) endpoints_[i] = endpoint;
      for (Index word = layout.lane(); word < row_words_; word += layout.lanes()) {
        row(i, 0)[word] = reinterpret_cast<const uint4*>(endpoint.value_or_grad)[word];
        if (kRowsPerEndpoint<AttentionPass> > 1)
          row(i, 1)[word] = reinterpret_cast<const uint4*>(endpoint.query_or_key)[word];
      }
    }
  }

  __device__ __forceinline__ Endpoint<T> operator[](Index i) const {
    Endpoint<T> endpoint = endpoints_[i];
    if constexpr (!AttentionPass::kStriped) {
      endpoint.value_or_grad = reinterpret_cast<const T*>(row(i, 0));
      endpoint.query_or_key = reinterpret_cast<const T*>(row(i, 1));
    }
    return endpoint;
  }

 private:
  __device__ uint4* row(Index i, Index which) const {
    return reinterpret_cast<uint4*>(endpoints_ + kTileNodes) +
           (i * kRowsPerEndpoint<AttentionPass> + which) * row_words_;
  }

  Endpoint<T>* endpoints_;
  Index row_words_;
};

// By source, GATv2 holds seven slices of a head, and would spill with a third block.
template <class AttentionPass>
constexpr int kMinBlocks = !AttentionPass::kHighOccupancy                                    ? 1
                           : AttentionPass::Score::kWeighted && !AttentionPass::kRowIsTarget ? 2
                                                                                             : 3;

template <class AttentionPass>
__global__ void __launch_bounds__(kBlock, kMinBlocks<AttentionPass>)
    attend_pairs_kernel(const AttentionPass pass, const NodeSet rows, const PairPlan plan) {
  constexpr int kBatch =
      AttentionPass::kHighOccupancy
          ? (AttentionPass::kForward ? 2 : 1) * (AttentionPass::Score::kOneChannel ? 2 : 1)
          : 1;
  const Index block_rows = 1 << plan.row_bits, lane_group = threadIdx.x >> pass.layout.lane_bits;
  const Index first = blockIdx.x / pass.parts() * block_rows;
  const Index last = min(first + block_rows, rows.perm.entries) - 1;
  const Index position = first + (lane_group & (block_rows - 1)),
              rank = lane_group >> plan.row_bits;
  const Index node = rows.perm.column(min(position, last));
  // A real row may have no neighbours either. A flag to tell them apart would take a register.
  const Span graph = position <= last ? plan.neighbours_of(rows, position) : Span{1, 0};
  const RowWorker<AttentionPass> worker(pass, node, blockIdx.x % pass.parts());
  const SharedTile<AttentionPass> shared_tile(plan.row_words);

  OX_SHARED_ARRAY(typename AttentionPass::State, totals);
  totals[threadIdx.x].reset();
  const Index stop = plan.neighbours_of(rows, last).end;
  for (Index begin = plan.neighbours_of(rows, first).begin; begin < stop;
       begin += plan.tile_nodes) {
    const Span tile{begin, min(begin + plan.tile_nodes, stop)};
    shared_tile.fill(pass, plan.neighbours, tile, worker.head());
    __syncthreads();
    typename AttentionPass::State state;  // Adding by tiles keeps rounding small in a large graph.
    state.reset();
    const Index end = min(tile.end, graph.end);
    for (Index other = max(begin, graph.begin) + rank * kBatch; __any_sync(kWholeWarp, other < end);
         other += plan.row_group_size * kBatch) {
      Pack<Pair<typename AttentionPass::Stored>, kBatch> pairs;
      OX_UNROLL
      for (Index i = 0, at = other; i < kBatch; ++i, ++at) {
        const auto neighbour = shared_tile[min(at, tile.end - 1) - begin];
        const Index target = AttentionPass::kRowIsTarget ? node : neighbour.node;
        const Index source = AttentionPass::kRowIsTarget ? neighbour.node : node;
        pairs.at[i] = {neighbour, 0, pass.keep(target, source, worker.head()),
                       at < end && (plan.self_pairs || neighbour.node != node)};
      }
      worker.visit(state, pairs);
    }
    totals[threadIdx.x].merge(state);
    __syncthreads();
  }
  typename AttentionPass::State total = totals[threadIdx.x];
  reduce_row_group(total, rank, plan.row_group_size, pass.layout.lane_bits + plan.row_bits);
  if (graph.begin <= graph.end && rank == 0) worker.finish(total);
}

template <class AttentionPass>
void run(const AttentionPass& pass, const AttendPairsArgs& args, Context& context) {
  using T = typename AttentionPass::Stored;
  const int lane_bits = pass.layout.lane_bits, lane_groups = kBlock >> lane_bits;
  const size_t row_bytes = AttentionPass::kStriped ? 0 : args.width * sizeof(T);
  const size_t endpoint_bytes = kRowsPerEndpoint<AttentionPass> * row_bytes;
  const size_t fixed_bytes =
      kBlock * sizeof(typename AttentionPass::State) + kTileNodes * sizeof(Endpoint<T>);
  const size_t tile_bytes = min(kTileBytes, kSharedBytes - fixed_bytes);
  const size_t tile_nodes = min(kTileNodes, tile_bytes / max<size_t>(endpoint_bytes, 1));
  const NodeSet& rows = AttentionPass::rows_of(args.pairs);
  const Csr& neighbours = AttentionPass::neighbours_of(args.pairs).perm;
  // A block's graphs take turns, so few rows with many neighbours should fill a block themselves.
  const int64_t to_fill_block =
      min<int64_t>(int64_t{lane_groups} * rows.perm.rows, neighbours.entries) / rows.perm.entries;
  const int row_group_bits = row_group_bits_for_pairs(
      rows.perm, neighbours, int64_t{pass.parts()} << lane_bits, kBlock / kWarp, to_fill_block);
  const PairPlan plan{neighbours,
                      args.pairs.self_pairs,
                      ceil_log2(lane_groups, kBlock) - row_group_bits,
                      Index{1} << row_group_bits,
                      static_cast<Index>(tile_nodes),
                      static_cast<Index>(row_bytes / 16)};
  launch(context, attend_pairs_kernel<AttentionPass>,
         ceil_div<int64_t>(rows.perm.entries, lane_groups >> row_group_bits) * pass.parts(),
         fixed_bytes + tile_nodes * endpoint_bytes, pass, rows, plan);
}

}  // namespace

void attend_pairs(const AttendPairsArgs& args, Context& context) {
  for_each_pass(args, context, [&](const auto& pass) { run(pass, args, context); });
}

}  // namespace ox::cuda
