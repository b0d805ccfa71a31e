// The contract between the bindings and a backend: one CPU instruction set, or CUDA.
#pragma once

#include <cstddef>

#include "common/all_pairs.h"
#include "common/dtype.h"
#include "common/views.h"

namespace ox {

// Where a call runs, and where its scratch memory comes from.
class Context {
 public:
  int threads = 1;
  int device = 0;
  void* stream = nullptr;

  // Uninitialised, 64-byte aligned memory on the device, valid until the call's work is done.
  virtual void* scratch(size_t bytes) = 0;

 protected:
  ~Context() = default;
};

// kTied sums over only those edges and channels that attained a maximum or minimum.
enum class Reduce { kSum, kMean, kMax, kMin, kTied };

// The inputs and result of an earlier maximum or minimum. Edge s -> t is tied in channel c when
// weight[edge] * x[s, c] == best[t, c].
struct Ties {
  Matrix x, best;
  const void* weight;  // null for ones
};

// out[r] = reduce over the entries e of row r of weight[edge(e)] * x[column(e)]
struct AggregateArgs {
  Dtype dtype;
  Reduce reduce;
  int64_t width;
  Csr csr;
  Matrix x, out;
  const void* weight;  // accumulator type; null for ones
  // When transposed, rows are sources, and a mean divides by each column's own degree.
  bool transposed;
  const Index* column_ptr;  // [columns + 1]; null when those degrees are not needed
  Ties ties;
};

// out[edge(e)] = at_targets[r] . at_sources[column(e)], scaled or masked as `reduce` does
struct EdgeDotArgs {
  Dtype dtype;
  Reduce reduce;
  int64_t width;
  Csr csr;
  Matrix at_targets, at_sources;
  void* out;  // accumulator type
  Ties ties;
};

// out[i] = reduce over the nodes j of graph batch[i] of x[j], leaving i out without self pairs
struct AggregateCompleteArgs {
  Dtype dtype;
  Reduce reduce;
  int64_t width;
  Csr perm;   // the nodes sorted by graph, with a row for each graph
  Csr batch;  // a row per node, naming its graph
  bool self_pairs;
  Matrix x, out;
};

// What `summarize_groups` writes to `out` and `second`, for each group and channel:
//   kMax, kMin    the extreme, and as int64 the first item that has it
//   kSoftmax      the highest value, and the sum of exp(x - highest). Both are 0 without a term
//   kLogSumExp    the same without the terms that are NaN. The highest of nothing is -inf
//   kMoments      the mean, and the sum of squared distances from it
//   kFactors      the product of all but the zeros, and their number
enum class Summary { kMax, kMin, kSoftmax, kLogSumExp, kMoments, kFactors };

struct SummarizeArgs {
  Dtype dtype;  // float32 or float64
  Summary summary;
  int64_t width;
  Csr csr;  // the items of each group, in rising order
  Matrix x, out, second;
  // A maximum must exceed -limit, and a minimum stay under it. Failing that, the item is one past
  // the last, and the value is 0, or with `keeps_limit` that bound unless the group is empty.
  double limit;
  bool keeps_limit;
};

// What `spread_groups` writes for an item, from its x and y, and its group's a and b:
//   kToWinner       a where b, which is int64, names the item, and 0 elsewhere
//   kScaled         (x - a) b
//   kShifted        (x - a) - b
//   kOtherFactors   the product of the other items, if a and b are those of Summary::kFactors
//   kExpPlus        exp(x - a) b + y
//   kExpTimes       exp(x - a) b y
//   kExpOfNumbers   exp(x - a) b, and 0 where x - a is NaN
enum class Spread {
  kToWinner,
  kScaled,
  kShifted,
  kOtherFactors,
  kExpPlus,
  kExpTimes,
  kExpOfNumbers
};

struct SpreadArgs {
  Dtype dtype;  // float32 or float64
  Spread spread;
  int64_t width;
  Csr group_of;          // a row per item, naming its group
  Matrix first, second;  // a and b
  Matrix x, y, out;      // `y` is null for zeros
};

// The three passes that a pairwise op makes over its pairs. A pass has a row for each target, or
// with kBySource for each source, and sums into that node alone, so none needs atomics. The nodes
// at the other end of a row's pairs are its neighbours.
enum class Pass { kForward, kByTarget, kBySource };

// See common/activations.h. `film_sum` has no identity, and only the derivative of softplus.
enum class Activation {
  kIdentity,
  kRelu,
  kLeakyRelu,
  kElu,
  kGelu,
  kSilu,
  kTanh,
  kSigmoid,
  kSoftplus
};

// One pass of out[i] = sum over the sources j of i of act(gate[i] * x[j] + shift[i]).
struct FilmArgs {
  Dtype dtype;  // float32 or float64
  Activation activation;
  Pass pass;
  int64_t width;
  double slope;
  bool over_pairs, self_pairs;
  Csr csr;       // the rows of this pass; over all pairs, the `perm` of their neighbours
  NodeSet rows;  // used over all pairs only
  Matrix x, gate, shift, grad;
  Matrix out;        // by target the gradient of `shift`, and by source that of `x`
  Matrix grad_gate;  // may be null
};

// What an edge adds to a term: its row of `edge`, that row times `map`, or the sum of the rows of
// `map` that it numbers.
enum class EdgeKind { kAbsent, kWide, kMapped, kTable };

// act(edge term + source[j] + target[i]) for an edge from j to i. Absent arrays are null.
struct TermArgs {
  struct Arrays {
    Matrix source, target, edge, map;
  };

  Arrays in, grad;
  EdgeKind edge_kind;
  Dtype edge_dtype;          // int32 for a table. Wide features and their gradient may have 16 bits
  Index features, map_rows;  // the columns of `edge`, and the rows of `map`
  Activation activation;
  double slope;

  OX_INLINE Index table_row(Index edge, Index column) const {
    return min(in.edge.row<Index>(edge)[column], map_rows - 1);
  }
};

// See common/messages.h. kNone keeps a row for each edge.
enum class Combine { kSum, kMean, kMax, kMin, kNormalized, kSoftmax, kNone };

// out[i] = combine over the edges into i of weight * gate * value. The graph has edges.
struct MessagesArgs {
  Dtype dtype;  // float32 or float64
  Combine combine;
  int64_t width;
  int64_t heads;  // of `weight`, or with kNone those that `out` is summed into; may be 0
  double eps;
  Csr by_target, by_source;
  TermArgs value, gate;
  bool is_gated;
  bool shares_edge;  // The terms read one `edge`, whose whole gradient goes to the value's.
  Matrix weight;     // [edges, heads]; may be null
  Matrix out;
  Dtype out_dtype;  // [edges, width] may have 16 bits
  Matrix stats;     // each target's finished Combined, if that has several fields

  // Going backward, `out` is the result's gradient, and `stats` is an input.
  bool backward;
  Matrix grad_weight;  // may be null
};

// See common/scores.h.
enum class Score { kGat, kGatv2, kDot };

// Python pads each head to a multiple of this many channels, so no load is partial.
constexpr int kHeadMultiple = 8;

// A vector for each edge and loop, which the edge adds to its source's key, and with the dot score
// to its value too. A row of `features` gives it:
//   kGiven      as it is, in the dtype of the values
//   kMapped     as `columns` accumulators, times `map`
//   kLookedUp   as `columns` numbers of rows of `map`, which are summed
struct EdgeVectors {
  enum class Kind { kNone, kGiven, kMapped, kLookedUp };

  Kind kind;
  Index columns, map_rows;
  Matrix features, map;
  Matrix grad_features, grad_map;  // either may be null

  // How many partial sums of grad_map take at most an eighth of the memory that the vectors would.
  OX_INLINE Index most_partial_maps(Index edges) const { return edges / map_rows / 8 + 1; }
};

// out[i] = sum over the sources j of i of softmax_j(score(query[i], key[j])) * value[j], by head.
// Rows hold `heads` runs of `width` channels. Anything with one value a head, such as GAT's queries
// and keys, has the accumulator type.
struct AttentionArgs {
  Dtype dtype;
  Score score;
  Index targets, sources;
  int64_t heads, width;
  double scale, slope, dropout;
  const Index* seed;  // [2]; null without dropout
  Matrix query, key, value;
  const void* weight;   // GATv2's [heads, width], accumulator type
  Matrix bias;          // [edges + loops, heads]; may be null
  EdgeVectors vectors;  // over edges only
  // A row of `stats` holds each head's row_max, then each head's inv_sum. See common/softmax.h.
  Matrix out, stats;

  // Going backward, `out` and `stats` are inputs. `grad_bias` may be null.
  bool backward;
  Matrix grad, grad_query, grad_key, grad_value, grad_bias;
  void* grad_weight;
  Matrix grad_lse;  // an input, [targets, heads]; may be null
};

struct AttendEdgesArgs : AttentionArgs {
  Csr by_target, by_source;
  // The first `loops` nodes get one self loop each, in place of any that are listed. These count as
  // edges after the last.
  Index loops;
};

struct AttendPairsArgs : AttentionArgs {
  AllPairs pairs;
  // [heads, sources + targets], for attend_sorted alone. See common/attend_sorted.h.
  Index* events;
  Matrix max_scores;  // [targets, heads]: attend_sorted writes each row_max here, if it is not null
};

// Dot attention over all pairs, in float32 or float64, whose scores also have a bias: each head's
// spline of the distance between the two nodes. See common/spline.h.
struct AttendRadialArgs : AttendPairsArgs {
  Index knots;
  double density;                           // knots in a unit of length
  Matrix source_pos, target_pos;            // [nodes, 3]
  Matrix spline;                            // [heads, knots + 4]
  Matrix grad_source_pos, grad_target_pos;  // [nodes, heads, 3]: the caller adds the heads up
  void* grad_spline;
};

// Appends an edge from each node to itself. See common/self_loops.h.
struct SelfLoopsArgs {
  struct Looped {
    Index *ends, *ptr, *index, *edge;
  };

  Dtype dtype;  // of `weight`: float32 or float64
  const Index *source, *target;
  Csr by_target, by_source;
  // [edges + nodes], but for `ptr`. The `ends` are the targets, and the sources.
  Looped looped_by_target, looped_by_source;
  Index* weight_index;
  void* weight;
};

// Looks for an edge that joins two graphs of a batch. See common/check_batch.h.
struct CheckBatchArgs {
  Dtype batch_dtype, edge_dtype;  // int32 or int64
  Index nodes, edges, parts;
  const void *batch, *source, *target;
  Index* verdicts;  // [parts]: the worst of each part of the edges
};

// One row of keys, and what cpu/counting_sort.h makes of it.
struct KeyRow {
  const void* keys;
  Index buckets;
  Index* copy;           // of the keys, clamped to [0, buckets)
  const Index* payload;  // the other row's `copy`, or null
  Index *ptr, *order, *sorted_payload;
};

// What a sort saw of a row of keys before it clamped them.
struct KeyFindings {
  int64_t low, high;
  int64_t descents;  // keys that exceed their successor
};

struct SortKeysArgs {
  Dtype dtype;  // int32 or int64
  Index count, rows;
  KeyRow first, second;
  KeyFindings* findings;  // [rows]
};

// BatchNorm in training and then ReLU, for the experiments' GIN. Row r stands for counts[r] nodes.
struct NormReluArgs {
  Dtype dtype;  // float32 or float64
  Index rows;
  int64_t width;
  double momentum, eps;
  Matrix x, out;
  Matrix statistics;  // the means, then the reciprocal deviations
  void* counts;       // null for ones
  void* offset;       // what x would have had added; it only moves the running mean
  void *weight, *bias, *running_mean, *running_var;

  // Going backward, `out` and `statistics` are inputs.
  bool backward;
  Matrix grad, grad_x;
  void *grad_weight, *grad_bias;
};

struct TreeLayerArgs;

// Callers guarantee a width above zero and a non-empty output.
struct Kernels {
  void (*aggregate)(const AggregateArgs&, Context&);
  void (*aggregate_complete)(const AggregateCompleteArgs&, Context&);
  void (*edge_dot)(const EdgeDotArgs&, Context&);
  void (*film_sum)(const FilmArgs&, Context&);
  void (*messages)(const MessagesArgs&, Context&);
  void (*attend_edges)(const AttendEdgesArgs&, Context&);
  void (*attend_pairs)(const AttendPairsArgs&, Context&);
  void (*attend_radial)(const AttendRadialArgs&, Context&);
  void (*attend_sorted)(const AttendPairsArgs&, Context&);
  void (*sort_events)(const AttendPairsArgs&, Context&);  // null on CUDA, where torch sorts
  void (*add_self_loops)(const SelfLoopsArgs&, Context&);
  void (*check_batch)(const CheckBatchArgs&, Context&);
  void (*sort_keys)(const SortKeysArgs&, Context&);    // null on the CPU, which has its own sort
  void (*norm_relu)(const NormReluArgs&, Context&);    // null on CUDA, which uses torch's ops
  void (*tree_layer)(const TreeLayerArgs&, Context&);  // null on CUDA too
  void (*summarize_groups)(const SummarizeArgs&, Context&);
  void (*spread_groups)(const SpreadArgs&, Context&);
};

}  // namespace ox
