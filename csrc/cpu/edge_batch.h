// Attention over a batch of edges from consecutive rows. Each step is one flat loop over the batch,
// so short rows cost no branch misses, and exponentials fill whole vectors at any number of heads.
#pragma once

#include "common/dropout.h"
#include "common/neighbours.h"
#include "common/pieces.h"
#include "common/scores.h"
#include "common/softmax.h"
#include "cpu/exp.h"
#include "cpu/heads.h"

namespace ox::cpu::OX_ISA {

// The two results of a pass: (out, stats), (grad_query, grad_weight) or (grad_key, grad_value).
template <class T>
struct Results {
  T *first, *second;
};

// A batch ends with the row that takes it to this many edges or rows.
constexpr Index kBatchGoal = 48;
constexpr Index kBatchLimit = kBatchGoal + kPiece;

// The part that does not depend on the score.
template <class T>
class EdgeList {
 public:
  static int64_t workspace_size(int64_t heads) { return kArrays * array_size(heads); }

  EdgeList(const AttendEdgesArgs& args, const Csr& csr, T* workspace)
      : args_(args), csr_(csr), heads_(args.heads), width_(args.width), workspace_(workspace) {}

  // Adds at most kPiece entries of `row`, whose results go to `results`. Returns whether it is
  // full.
  OX_INLINE bool add(Index row, Span entries, bool with_loop, Results<T> results) {
    for (Index entry = entries.begin; entry < entries.end; ++entry) add_edge(row, entry);
    if (with_loop && row < args_.loops) add_edge(row, kLoop);
    results_[rows_++] = results;
    return edges_ >= kBatchGoal || rows_ >= kBatchGoal;
  }

 protected:
  // Each holds a value for every edge and head.
  enum Array { kRaw, kWeight, kKeep, kAlong, kTop, kInverse, kMean, kArrays };

  static int64_t array_size(int64_t heads) { return kBatchLimit * heads + kWide<T>; }
  T* array(Array which) const { return workspace_ + which * array_size(heads_); }

  OX_INLINE void add_edge(Index row, Index entry) {
    const Neighbour neighbour = neighbour_at(csr_, args_.loops, row, entry);
    list_[edges_] = {row, neighbour.node, neighbour.edge, rows_};
    edges_ += !neighbour.is_replaced;
  }

  // Vector loops run past the end. Stale values there could be slow subnormals.
  void clear_tails() const {
    for (int which = 0; which < kArrays; ++which) {
      write(array(static_cast<Array>(which)) + edges_ * heads_, Vector<T, kWide<T>>{});
    }
  }

  // Fills kKeep with each edge's dropout factor.
  void draw_dropout() const {
    constexpr int L = kWide<T>;
    using Bits = Vector<uint32_t, L>;
    const Dropout<T> dropout(args_);
    T* keep = array(kKeep);
    for (Index first = 0; first < edges_; first += L) {
      const Index count = lesser<Index>(L, edges_ - first);
      Bits ids{};
      for (Index i = 0; i < count; ++i) ids[i] = list_[first + i].id;
      for (Index head = 0; head < heads_; ++head) {
        const auto kept = dropout.keeps(ids, Bits{}, Bits{} + head);
        const auto factors = __builtin_convertvector(-kept, Vector<T, L>) * dropout.factor;
        for (Index i = 0; i < count; ++i) keep[(first + i) * heads_ + head] = factors[i];
      }
    }
  }

  struct Edge {
    Index row, column, id, owner;
  };

  const AttendEdgesArgs args_;
  const Csr csr_;
  const int64_t heads_, width_;
  T* const workspace_;
  Index edges_ = 0, rows_ = 0;
  Edge list_[kBatchLimit + 1];
  Results<T> results_[kBatchGoal];
};

template <class Score, class T, int L, Pass kPass>
class EdgeBatch : public EdgeList<T> {
 public:
  EdgeBatch(const AttendEdgesArgs& args, const Csr& csr, T* workspace, Matrix means)
      : EdgeList<T>(args, csr, workspace), means_(means) {}

  // Writes the results of all rows, and empties the batch.
  __attribute__((noinline)) void run() {
    this->clear_tails();
    find_scores();
    if (args_.seed) this->draw_dropout();
    if constexpr (kPass == Pass::kForward) {
      softmax();
    } else {
      differentiate_softmax();
    }
    accumulate();
    edges_ = rows_ = 0;
  }

 private:
  using Base = EdgeList<T>;
  using Base::args_, Base::heads_, Base::width_, Base::edges_, Base::rows_, Base::list_;
  using Base::kMean, Base::results_, Base::array;
  using Base::kRaw, Base::kWeight, Base::kKeep, Base::kAlong, Base::kTop, Base::kInverse;
  using typename Base::Edge;
  using Unit = Vector<T, L>;
  static constexpr int kFull = kWide<T>;
  static constexpr Index kPrefetchDistance = 6;

  static Index target(const Edge& edge) {
    return kPass == Pass::kBySource ? edge.column : edge.row;
  }
  static Index source(const Edge& edge) {
    return kPass == Pass::kBySource ? edge.row : edge.column;
  }

  static OX_INLINE const T* row(const Matrix& matrix, Index node) { return matrix.row<T>(node); }

  static OX_INLINE Unit weight_at(const T* weight, int64_t at) {
    return Score::kWeighted ? load<L>(weight + at) : Unit{};
  }

  static OX_INLINE void prefetch(const T* from, int64_t count) {
    for (int64_t at = 0; at < count; at += 64 / sizeof(T)) __builtin_prefetch(from + at);
  }

  // What the neighbour at the far end of `edge` will be asked for.
  OX_INLINE void prefetch_far_end(const Edge& edge) const {
    const bool is_target = kPass == Pass::kBySource;
    const int64_t channels = heads_ * width_;
    prefetch(row(is_target ? args_.query : args_.key, edge.column),
             Score::kOneChannel ? 1 : channels);
    prefetch(row(is_target ? args_.grad : args_.value, edge.column), channels);
    if (is_target) {
      prefetch(row(args_.stats, edge.column), 1);
      prefetch(row(means_, edge.column), 1);
    }
  }

  // Fills kRaw and, going backward, what else the softmax's gradient needs.
  OX_INLINE void find_scores() const {
    const int64_t heads = heads_, width = width_;
    const T scale = args_.scale, slope = args_.slope;
    const T* const weight = static_cast<const T*>(args_.weight);
    T *const raws = array(kRaw), *const alongs = array(kAlong), *const tops = array(kTop);
    T *const inverses = array(kInverse), *const means = array(kMean);
    for (Index i = 0; i < lesser(kPrefetchDistance, edges_); ++i) prefetch_far_end(list_[i]);
    for (Index i = 0; i < edges_; ++i) {
      if (i + kPrefetchDistance < edges_) prefetch_far_end(list_[i + kPrefetchDistance]);
      const Edge edge = list_[i];
      const T *query = row(args_.query, target(edge)), *key = row(args_.key, source(edge));
      const T* bias = args_.bias.data ? row(args_.bias, edge.id) : nullptr;
      each_run_of_heads<T>(heads, [&](auto count, int64_t head) OX_LAMBDA_INLINE {
        constexpr int Run = decltype(count)::value;
        const int64_t place = i * heads + head;
        Vector<T, Run> raw{};
        if constexpr (Score::kOneChannel) {
          raw = Score::term(load<Run>(query + head), load<Run>(key + head), raw, slope);
        } else {
          raw = head_sums<Run, T, L>(head, width, [&](int64_t at) OX_LAMBDA_INLINE {
            return Score::term(load<L>(query + at), load<L>(key + at), weight_at(weight, at),
                               slope);
          });
        }
        write(raws + place, raw * scale + (bias ? load<Run>(bias + head) : Vector<T, Run>{}));
        if constexpr (kPass != Pass::kForward) {
          const T* stats = row(args_.stats, target(edge));
          write(alongs + place, head_dots<Run, L>(row(args_.grad, target(edge)),
                                                  row(args_.value, source(edge)), head, width));
          write(tops + place, load<Run>(stats + head));
          write(inverses + place, load<Run>(stats + heads + head));
          write(means + place, load<Run>(row(means_, target(edge)) + head));
        }
      });
    }
  }

  // Calls `body(count, own, stats)` for each edge and run of heads, with its value in kWeight and
  // its place in its row's stats.
  template <class Body>
  OX_INLINE void each_weight(Body body) const {
    const int64_t heads = heads_;
    T* weights = array(kWeight);
    for (Index i = 0; i < edges_; ++i, weights += heads) {
      T* const stats = results_[list_[i].owner].second;
      each_run_of_heads<T>(heads, [&](auto count, int64_t head) OX_LAMBDA_INLINE {
        body(count, weights + head, stats + head);
      });
    }
  }

  template <class Body>
  OX_INLINE void each_stat(Body body) const {
    for (Index i = 0; i < rows_; ++i) {
      T* const stats = results_[i].second;
      each_run_of_heads<T>(
          heads_, [&](auto count, int64_t head) OX_LAMBDA_INLINE { body(count, stats + head); });
    }
  }

  // From kRaw to kWeight, leaving each row's stats.
  OX_INLINE void softmax() const {
    const int64_t heads = heads_, values = edges_ * heads;
    const T slope = args_.slope;
    T *const raws = array(kRaw), *const weights = array(kWeight), *const keep = array(kKeep);
    for (int64_t at = 0; at < values; at += kFull) {
      write(weights + at, Score::activate(load<kFull>(raws + at), slope));
    }
    each_stat([&](auto count, T* stats) OX_LAMBDA_INLINE {
      write(stats, minus_infinity<Vector<T, count>>());
      write(stats + heads, Vector<T, count>{});
    });
    each_weight([&](auto count, T* own, T* stats) OX_LAMBDA_INLINE {
      const auto score = load<count>(own), top = load<count>(stats);
      write(stats, score > top ? score : top);
    });
    each_weight([&](auto count, T* own, T* stats) OX_LAMBDA_INLINE {
      write(own, load<count>(own) - shift_for(load<count>(stats)));
    });
    for (int64_t at = 0; at < values; at += kFull) {
      write(weights + at, exp_of(load<kFull>(weights + at)));
    }
    each_weight([&](auto count, T* own, T* stats)
                    OX_LAMBDA_INLINE { add_to(stats + heads, load<count>(own)); });
    each_stat([&](auto count, T* stats) OX_LAMBDA_INLINE {
      write(stats + heads, reciprocal_or_zero(load<count>(stats + heads)));
    });
    each_weight([&](auto count, T* own, T* stats) OX_LAMBDA_INLINE {
      write(own, load<count>(own) * load<count>(stats + heads));
    });
    for (int64_t at = 0; args_.seed && at < values; at += kFull) {
      write(weights + at, load<kFull>(weights + at) * load<kFull>(keep + at));
    }
  }

  // Fills kWeight, and turns kRaw into its gradient.
  OX_INLINE void differentiate_softmax() const {
    const T slope = args_.slope;
    T *const raws = array(kRaw), *const weights = array(kWeight);
    const T *keeps = array(kKeep), *tops = array(kTop), *inverses = array(kInverse);
    const T *alongs = array(kAlong), *means = array(kMean);
    const bool drops = args_.seed;
    for (int64_t at = 0, values = edges_ * heads_; at < values; at += kFull) {
      const auto get = [at](const T* from) OX_LAMBDA_INLINE { return load<kFull>(from + at); };
      const auto raw = get(raws), keep = drops ? get(keeps) : Vector<T, kFull>{} + 1;
      const auto share = exp_of(Score::activate(raw, slope) - shift_for(get(tops))) * get(inverses);
      write(weights + at, share * keep);
      write(raws + at, raw_gradient<Score>(raw, share, keep, get(alongs), get(means), slope));
    }
    if (kPass != Pass::kByTarget || !args_.grad_bias.data) return;
    for (Index i = 0; i < edges_; ++i) {
      __builtin_memcpy(args_.grad_bias.template row<T>(list_[i].id), array(kRaw) + i * heads_,
                       heads_ * sizeof(T));
    }
  }

  // Calls `body(factor, offset)` for every L channels of a row, with the factor of their head.
  template <class Body>
  static OX_INLINE void each_unit(const T* factors, int64_t heads, int64_t width, Body body) {
    for (int64_t head = 0, at = 0; head < heads; ++head) {
      const T factor = factors[head];
      const int64_t end = at + width;
      do body(factor, at);
      while ((at += L) < end);
    }
  }

  OX_INLINE void accumulate() const {
    const int64_t heads = heads_, width = width_, bytes = heads * width * sizeof(T);
    constexpr bool kForward = kPass == Pass::kForward, kByTarget = kPass == Pass::kByTarget;
    for (Index i = 0; i < rows_; ++i) {
      __builtin_memset(results_[i].first, 0,
                       !kForward && Score::kOneChannel ? bytes / width : bytes);
      if (kByTarget ? Score::kWeighted : !kForward) __builtin_memset(results_[i].second, 0, bytes);
    }
    const T scale = args_.scale, slope = args_.slope;
    const T* const weight = static_cast<const T*>(args_.weight);
    const T *weights = array(kWeight), *raws = array(kRaw);
    for (Index i = 0; i < edges_; ++i, weights += heads, raws += heads) {
      const Edge edge = list_[i];
      const Results<T> to = results_[edge.owner];
      if constexpr (!kByTarget) {
        const T* from = row(kForward ? args_.value : args_.grad, edge.column);
        T* sums = kForward ? to.first : to.second;
        each_unit(weights, heads, width, [&](T factor, int64_t at) OX_LAMBDA_INLINE {
          add_to(sums + at, factor * load<L>(from + at));
        });
      }
      if constexpr (kForward) continue;
      const T *query = row(args_.query, target(edge)), *key = row(args_.key, source(edge));
      if constexpr (Score::kOneChannel) {
        each_run_of_heads<T>(heads, [&](auto count, int64_t head) OX_LAMBDA_INLINE {
          const auto term = Score::gradient(load<count>(query + head), load<count>(key + head),
                                            Vector<T, count>{}, slope);
          add_to(to.first + head,
                 load<count>(raws + head) * scale * (kByTarget ? term.query : term.key));
        });
      } else {
        each_unit(raws, heads, width, [&](T factor, int64_t at) OX_LAMBDA_INLINE {
          const auto term =
              Score::gradient(load<L>(query + at), load<L>(key + at), weight_at(weight, at), slope);
          add_to(to.first + at, (factor * scale) * (kByTarget ? term.query : term.key));
          if (kByTarget && Score::kWeighted) add_to(to.second + at, (factor * scale) * term.weight);
        });
      }
    }
  }

  const Matrix means_;
};

}  // namespace ox::cpu::OX_ISA
