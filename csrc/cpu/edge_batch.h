// Attention over a list of edges, a run of heads at a time. The softmax is a few flat loops over
// the list, so short rows cost it no branch misses, and exponentials fill whole vectors.
#pragma once

#include "common/scores.h"
#include "common/softmax.h"
#include "cpu/edge_list.h"
#include "cpu/edge_vectors.h"
#include "cpu/exp.h"
#include "cpu/streaming.h"

namespace ox::cpu::OX_ISA {

// The buffers of the backward passes. The pass by source runs first, and leaves each raw score's
// gradient for the pass by target.
struct Backward {
  Matrix deltas;      // [targets, heads]; if null, each edge computes its target's
  Matrix grad_raw;    // [edges + loops, heads]
  void* grad_weight;  // the task's own row, to add to
};

template <class Score, class T, int L, Pass kPass>
class EdgeBatch : public EdgeList<T> {
 public:
  // `copies` is null without edge vectors.
  EdgeBatch(const AttendEdgesArgs& args, const Csr& csr, const Backward& backward,
            const SourceCopies<T>* copies, bool streams)
      : EdgeList<T>(args, csr), backward_(backward), copies_(copies), streams_(streams) {}

  // Writes the results of all rows, and empties the list.
  __attribute__((noinline)) void run() {
    this->look_ahead();
    if (copies_) copies_->gather(edges_, edge_count_, this->csr_, this->next_entry_);
    for_each_run_of_heads<T>(args_.heads, [&](auto run, int64_t head) {
      if constexpr (kPass == Pass::kForward) forward<run>(head);
      if constexpr (kPass == Pass::kBySource) by_source<run>(head);
      if constexpr (kPass == Pass::kByTarget) by_target<run>(head);
    });
    if (!kRowIsTarget && copies_ && copies_->needs_gradients())
      copies_->scatter(edges_, edge_count_);
    edge_count_ = this->row_count_ = 0;
  }

 private:
  using Base = EdgeList<T>;
  using Base::args_, Base::edge_count_, Base::edges_, Base::for_each_row;
  using typename Base::Edge, typename Base::Row;
  using Unit = Vector<T, L>;
  static constexpr int kFull = kWide<T>;
  static constexpr bool kRowIsTarget = kPass != Pass::kBySource;

  // A value for each edge and head of a run.
  template <int Run>
  struct alignas(64) PerEdge {
    T at[kListLimit * Run + kFull];

    // Vector loops run past the end. Stale values there could be slow subnormals.
    OX_INLINE explicit PerEdge(Index edges) { write(at + edges * Run, Vector<T, kFull>{}); }
    OX_INLINE T* of(size_t edge) { return at + edge * Run; }
    OX_INLINE auto full(size_t first) const { return load<kFull>(at + first); }
  };

  // What a score reads. Copied to the stack, it stays in registers across stores.
  struct Scorer {
    Matrix query, key, bias;
    const T* weight;
    int64_t width;
    T scale, slope;

    OX_INLINE explicit Scorer(const AttendEdgesArgs& args)
        : query(args.query),
          key(args.key),
          bias(args.bias),
          weight(static_cast<const T*>(args.weight)),
          width(args.width),
          scale(args.scale),
          slope(args.slope) {}

    OX_INLINE const Matrix& neighbours() const { return kRowIsTarget ? key : query; }

    // Calls `function` as Score::term is called, on N values from `at` on.
    template <int N, class Function>
    OX_INLINE auto apply(Function function, const Edge& edge, int64_t at) const {
      return function(load<N>(query.row<T>(kRowIsTarget ? edge.row : edge.column) + at),
                      load<N>(key.row<T>(kRowIsTarget ? edge.column : edge.row) + at),
                      Score::kWeighted ? load<N>(weight + at) : Vector<T, N>{}, slope);
    }

    template <int N>
    OX_INLINE auto term(const Edge& edge, int64_t at) const {
      return apply<N>([](auto... all) OX_LAMBDA_INLINE { return Score::term(all...); }, edge, at);
    }

    template <int N>
    OX_INLINE auto gradient(const Edge& edge, int64_t at) const {
      return apply<N>([](auto... all) OX_LAMBDA_INLINE { return Score::gradient(all...); }, edge,
                      at);
    }

    // Returns the score of `edge` before `activate`.
    template <int Run>
    OX_INLINE Vector<T, Run> raw(const Edge edge, const Edge& ahead, int64_t head) const {
      Vector<T, Run> sum;
      if constexpr (Score::kOneChannel) {
        __builtin_prefetch(neighbours().template row<T>(ahead.column) + head);
        sum = term<Run>(edge, head);
      } else {
        prefetch(neighbours().template row<T>(ahead.column) + head * width, Run * width);
        sum = head_sums<Run, T, L>(head, width,
                                   [&](int64_t at) OX_LAMBDA_INLINE { return term<L>(edge, at); });
      }
      return sum * scale + (bias.data ? load<Run>(bias.row<T>(edge.id) + head) : Vector<T, Run>{});
    }
  };

  static OX_INLINE void prefetch(const T* from, int64_t count) {
    for (int64_t at = 0; at < count; at += 64 / sizeof(T)) __builtin_prefetch(from + at);
  }

  static OX_INLINE auto neighbour_rows(const Matrix matrix) {
    return [matrix](const Edge& edge, int64_t at)
               OX_LAMBDA_INLINE { return load<L>(matrix.row<T>(edge.column) + at); };
  }

  // Returns what stores a row's results. Unless they are streamed, it prefetches later ones: they
  // lie row after row, but come in bursts too short for the hardware prefetcher.
  OX_INLINE auto into(T* row) const {
    return [row, streams = streams_](int, int64_t at, Unit unit) OX_LAMBDA_INLINE {
      if (streams) return write_streaming(row + at, unit);
      __builtin_prefetch(reinterpret_cast<char*>(row + at) + 4096, 1);
      write(row + at, unit);
    };
  }

  template <int Run>
  __attribute__((noinline)) void forward(int64_t head) const {
    using U = Vector<T, Run>;
    const size_t count = edge_count_;
    const Scorer scorer(args_);
    PerEdge<Run> weights(count);
    U row_maxes[kListGoal], row_sums[kListGoal];
    for (Index i = 0; i < this->row_count_; ++i) {
      row_maxes[i] = minus_infinity<U>();
      row_sums[i] = U{};
    }
    for (size_t i = 0; i < count; ++i) {
      const U raw = scorer.template raw<Run>(edges_[i], edges_[i + kLookahead], head);
      const U score = Score::activate(raw, scorer.slope);
      U& row_max = row_maxes[edges_[i].local_row];
      row_max = score > row_max ? score : row_max;
      write(weights.of(i), score);
    }
    for (size_t i = 0; i < count; ++i)
      add_to(weights.of(i), -shift_for(row_maxes[edges_[i].local_row]));
    for (size_t i = 0; i < count * Run; i += kFull) write(weights.at + i, exp_of(weights.full(i)));
    for (size_t i = 0; i < count; ++i) row_sums[edges_[i].local_row] += load<Run>(weights.of(i));
    if (args_.seed) {
      PerEdge<Run> keeps(count);
      this->draw_dropout(keeps.at, head, Run);
      for (size_t i = 0; i < count * Run; i += kFull)
        write(weights.at + i, weights.full(i) * keeps.full(i));
    }

    const Matrix value = args_.value;
    const int64_t heads = args_.heads;
    for_each_row([&](Index local_row, const Row& row, Span edges) OX_LAMBDA_INLINE {
      const U inv_sum = reciprocal_or_zero(row_sums[local_row]);
      write(row.results.second + head, row_maxes[local_row]);
      write(row.results.second + heads + head, inv_sum);
      const auto store = into(row.results.first);
      this->template sum_edges<Run, L>(edges, weights.at, head, &value, neighbour_rows(value),
                                       [&](int own, int64_t at, Unit sum) OX_LAMBDA_INLINE {
                                         store(own, at, sum * inv_sum[own]);
                                       });
    });
  }

  template <int Run>
  __attribute__((noinline)) void by_source(int64_t head) const {
    const size_t count = edge_count_;
    const Scorer scorer(args_);
    const Matrix grad = args_.grad, value = args_.value, stats = args_.stats, out = args_.out;
    const Backward backward = backward_;
    const int64_t heads = args_.heads, width = args_.width;
    PerEdge<Run> raws(count), grad_probs(count), row_maxes(count), inv_sums(count), deltas(count),
        keeps(count);
    for (size_t i = 0; i < count; ++i) {
      const Edge edge = edges_[i], ahead = edges_[i + kLookahead];
      prefetch(grad.row<T>(ahead.column) + head * width, Run * width);
      __builtin_prefetch(stats.row<T>(ahead.column) + head);
      __builtin_prefetch(backward.grad_raw.row<T>(ahead.id) + head);
      write(raws.of(i), scorer.template raw<Run>(edge, ahead, head));
      write(grad_probs.of(i),
            head_dots<Run, L>(grad.row<T>(edge.column), value.row<T>(edge.row), head, width));
      write(row_maxes.of(i), load<Run>(stats.row<T>(edge.column) + head));
      write(inv_sums.of(i), load<Run>(stats.row<T>(edge.column) + heads + head));
      if (backward.deltas.data) {
        __builtin_prefetch(backward.deltas.row<T>(ahead.column) + head);
        write(deltas.of(i), load<Run>(backward.deltas.row<T>(edge.column) + head));
      } else {
        prefetch(out.row<T>(ahead.column) + head * width, Run * width);
        write(deltas.of(i),
              head_dots<Run, L>(grad.row<T>(edge.column), out.row<T>(edge.column), head, width));
      }
    }

    const bool drops = args_.seed;
    if (drops) this->draw_dropout(keeps.at, head, Run);
    PerEdge<Run>&weights = grad_probs, &grads = raws;
    for (size_t i = 0; i < count * Run; i += kFull) {
      const auto raw = raws.full(i), grad_prob = grad_probs.full(i),
                 keep = drops ? keeps.full(i) : Vector<T, kFull>{} + 1;
      const auto prob = exp_of(Score::activate(raw, scorer.slope) - shift_for(row_maxes.full(i))) *
                        inv_sums.full(i);
      write(weights.at + i, prob * keep);
      write(grads.at + i,
            raw_gradient<Score>(raw, prob, keep, grad_prob, deltas.full(i), scorer.slope));
    }
    for (size_t i = 0; i < count; ++i) {
      const auto own = load<Run>(grads.of(i));
      write(backward.grad_raw.row<T>(edges_[i].id) + head, own);
      write(grads.of(i), own * scorer.scale);
    }

    for_each_row([&](Index, const Row& row, Span edges) OX_LAMBDA_INLINE {
      this->template sum_edges<Run, L>(edges, weights.at, head, nullptr, neighbour_rows(grad),
                                       into(row.results.second));
      if (Score::kWeighted && copies_)
        return sum_gradients<Run, Score::kWeighted>(scorer, row, edges, grads.at, head);
      sum_gradients<Run>(scorer, row, edges, grads.at, head);
    });
    if constexpr (!Score::kOneChannel) {
      if (copies_ && copies_->needs_gradients()) vector_gradients(head, Run, weights.at, grads.at);
    }
  }

  // Writes the gradient of each edge's vector over its copy of the value.
  __attribute__((noinline)) void vector_gradients(int64_t first_head, int run, const T* weights,
                                                  const T* grads) const {
    const Scorer scorer(args_);
    const Matrix grad = args_.grad, copies = args_.value;
    for (size_t i = 0, count = edge_count_; i < count; ++i) {
      const Edge edge = edges_[i];
      int64_t at = first_head * scorer.width;
      for (int head = 0; head < run; ++head) {
        const T grad_raw = *grads++, weight = *weights++;
        for (const int64_t end = at + scorer.width; at < end; at += L) {
          Unit sum = grad_raw * scorer.template gradient<L>(edge, at).key;
          if constexpr (Score::kVectorInValue)
            sum += weight * load<L>(grad.row<T>(edge.column) + at);
          write(copies.row<T>(i) + at, sum);
        }
      }
    }
  }

  template <int Run>
  __attribute__((noinline)) void by_target(int64_t head) const {
    const Index count = edge_count_;
    const Scorer scorer(args_);
    const Matrix grad_raw = backward_.grad_raw;
    PerEdge<Run> grads(count);
    for (size_t i = 0; i < count; ++i) {
      __builtin_prefetch(grad_raw.row<T>(edges_[i + kLookahead].id) + head);
      write(grads.of(i), load<Run>(grad_raw.row<T>(edges_[i].id) + head) * scorer.scale);
    }
    for_each_row([&](Index, const Row& row, Span edges)
                     OX_LAMBDA_INLINE { sum_gradients<Run>(scorer, row, edges, grads.at, head); });
    if constexpr (Score::kWeighted) {
      T* const sums = static_cast<T*>(backward_.grad_weight);
      this->template sum_edges<Run, L>(
          {0, count}, grads.at, head, nullptr,
          [&](const Edge& edge, int64_t at)
              OX_LAMBDA_INLINE { return scorer.template gradient<L>(edge, at).weight; },
          [sums](int, int64_t at, Unit sum) OX_LAMBDA_INLINE { add_to(sums + at, sum); });
    }
  }

  // Writes the gradient of the row's own query or key, of which each edge may have a copy.
  template <int Run, bool IsCopied = false>
  OX_INLINE void sum_gradients(const Scorer& scorer, const Row& row, Span edges, const T* grads,
                               int64_t head) const {
    const auto term = [&](const Edge& edge, int64_t at) OX_LAMBDA_INLINE {
      const Edge ends{IsCopied ? edge.row : row.node, edge.column, 0, 0};
      const auto all = scorer.template gradient<Score::kOneChannel ? Run : L>(ends, at);
      return kRowIsTarget ? all.query : all.key;
    };
    if constexpr (Score::kOneChannel) {
      Vector<T, Run> sum{};
      for (size_t i = edges.begin; i < edges.end; ++i)
        sum += load<Run>(grads + i * Run) * term(edges_[i], head);
      write(row.results.first + head, sum);
    } else {
      this->template sum_edges<Run, L>(edges, grads, head, kRowIsTarget ? &scorer.key : nullptr,
                                       term, into(row.results.first));
    }
  }

  const Backward backward_;
  const SourceCopies<T>* const copies_;
  const bool streams_;
};

}  // namespace ox::cpu::OX_ISA
