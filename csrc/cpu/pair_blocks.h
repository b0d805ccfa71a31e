// Attention from one block of a graph's targets to a block of its sources, for one head. Both are
// packed into a thread's workspace, and their pairs are visited a tile at a time.
#pragma once

#include "common/scores.h"
#include "common/softmax.h"
#include "cpu/exp.h"
#include "cpu/packed_blocks.h"

namespace ox::cpu::OX_ISA {

template <class Score, class T>
class PairBlocks : PackedBlocks<T> {
  using Base = PackedBlocks<T>;
  using Base::args_, Base::width_, Base::head_, Base::tile, Base::rows, Base::values;
  using Base::pack, Base::unpack, Base::fill, Base::clear;

 public:
  using Base::Base;

  void start_forward(Span targets, Index head) {
    head_ = head;
    pack_queries(targets);
    clear(Base::kTargetSums, targets);
    fill(Base::kRowMax, targets, minus_infinity<T>());
    fill(Base::kRowSum, targets, 0);
  }

  // Adds a block of sources to the targets' running softmaxes.
  void forward(Span sources) {
    pack_sources(sources);
    for_each_tile([&](Span some_targets, Span some_sources) {
      find_raw_scores(some_targets, some_sources);
      for_each_vector(some_targets, [&](auto lanes, Index first) {
        softmax_step<lanes>(first, some_targets, some_sources);
      });
      weighted_sum<false>(
          into_targets(Base::kTargetSums, tile(0), Base::kValue, some_targets, some_sources),
          Other{});
    });
  }

  void finish_forward() const {
    for (Index i = 0; i < targets_.size(); i += kWide<T>) {
      T* const row_sum = values(Base::kRowSum) + i;
      write(row_sum, reciprocal_or_zero(load<kWide<T>>(row_sum)));
    }
    unpack(args_.out, Base::kTargetSums, targets_, false, values(Base::kRowSum));
    unpack(args_.stats, head_, Base::kRowMax, targets_, false);
    unpack(args_.stats, args_.heads + head_, Base::kRowSum, targets_, false);
  }

  // Writes or adds what the pairs of two blocks contribute to all gradients.
  void backward(const BlockPair& pair, const Matrix& deltas, const Matrix& grad_weight_partials) {
    const Span targets = pair.targets, sources = pair.sources;
    const Index head = pair.head;
    head_ = head;
    pack_queries(targets);
    pack_sources(sources);
    pack(Base::kGrad, args_.grad, targets);
    this->pack_transposed(Base::kTransposedGrad, Base::kGrad, targets);
    // Lanes past the last target get probability zero.
    pack(Base::kRowMax, args_.stats, head, targets, -minus_infinity<T>());
    pack(Base::kRowSum, args_.stats, args_.heads + head, targets);
    pack(Base::kDelta, deltas, head, targets);
    clear(Base::kGradValue, sources);
    if constexpr (Score::kOneChannel) {
      fill(Base::kTargetSum, targets, 0);
      fill(Base::kSourceSum, sources, 0);
    } else {
      clear(Base::kTargetSums, targets);
      clear(Base::kGradKey, sources);
    }
    if (Score::kWeighted) clear(Base::kGradWeight, targets);

    for_each_tile(
        [&](Span some_targets, Span some_sources) { backward_tile(some_targets, some_sources); });

    unpack(args_.grad_value, Base::kGradValue, sources, pair.adds_to_sources);
    if constexpr (Score::kOneChannel) {
      unpack(args_.grad_query, head, Base::kTargetSum, targets, pair.adds_to_targets);
      unpack(args_.grad_key, head, Base::kSourceSum, sources, pair.adds_to_sources);
    } else {
      unpack(args_.grad_query, Base::kTargetSums, targets, pair.adds_to_targets);
      unpack(args_.grad_key, Base::kGradKey, sources, pair.adds_to_sources);
    }
    if (Score::kWeighted)
      unpack(grad_weight_partials, Base::kGradWeight, targets, pair.adds_to_targets);
  }

 private:
  struct Other {
    template <class U>
    OX_INLINE U operator()(U, U other, int64_t) const {
      return other;
    }
  };

  struct Product {
    template <class U>
    OX_INLINE U operator()(U a, U b, int64_t) const {
      return a * b;
    }
  };

  const T* weight() const {
    return Score::kWeighted ? static_cast<const T*>(args_.weight) + head_ * width_ : nullptr;
  }

  void pack_queries(Span targets) {
    targets_ = targets;
    if constexpr (Score::kOneChannel) {
      pack(Base::kTargetScore, args_.query, head_, targets);
    } else {
      pack(Base::kQuery, args_.query, targets);
      this->pack_transposed(Base::kTransposedQuery, Base::kQuery, targets);
    }
  }

  void pack_sources(Span sources) {
    sources_ = sources;
    pack(Base::kValue, args_.value, sources);
    if constexpr (Score::kOneChannel) {
      pack(Base::kSourceScore, args_.key, head_, sources);
    } else {
      pack(Base::kKey, args_.key, sources);
    }
  }

  // Calls `body(targets, sources)` for each tile. From here on, spans count from their block's
  // start.
  template <class Body>
  OX_INLINE void for_each_tile(Body body) const {
    for (Index i = 0; i < targets_.size(); i += kTileTargets) {
      for (Index j = 0; j < sources_.size(); j += kTileSources) {
        body(Span{i, min(i + kTileTargets, targets_.size())},
             Span{j, min(j + kTileSources, sources_.size())});
      }
    }
  }

  template <class Body>
  static OX_INLINE void for_each_vector(Span targets, Body body) {
    for (Index first = targets.begin; first < targets.end; first += kWide<T>) {
      if (targets.end - first > kNarrow<T>) {
        body(Count<kWide<T>>{}, first);
      } else {
        body(Count<kNarrow<T>>{}, first);
      }
    }
  }

  WeightedSumArgs<T> into_targets(typename Base::Rows sums, const T* pairs,
                                  typename Base::Rows others, Span targets, Span sources) const {
    return {rows(sums, targets.begin),
            pairs,
            rows(Base::kQuery, targets.begin),
            rows(others, sources.begin),
            targets.size(),
            sources.size(),
            width_};
  }

  WeightedSumArgs<T> into_sources(typename Base::Rows sums, const T* pairs,
                                  typename Base::Rows others, Span targets, Span sources) const {
    return {rows(sums, sources.begin),
            pairs,
            rows(Base::kKey, sources.begin),
            rows(others, targets.begin),
            sources.size(),
            targets.size(),
            width_};
  }

  // Leaves the scores before `activate` in tile 0.
  void find_raw_scores(Span targets, Span sources) const {
    const T scale = args_.scale, slope = args_.slope;
    T* const raw = tile(0);
    if constexpr (Score::kOneChannel) {
      const T* const keys = values(Base::kSourceScore) + sources.begin;
      for_each_vector(targets, [&](auto lanes, Index first) OX_LAMBDA_INLINE {
        using U = Vector<T, lanes>;
        const U query = load<lanes>(values(Base::kTargetScore) + first);
        for (Index j = 0; j < Base::padded(sources, kRowMultiple); ++j) {
          write(raw + j * kTileTargets + (first - targets.begin),
                Score::term(query, keys[j] - U{}, U{}, slope) * scale);
        }
      });
    } else {
      const auto term = [slope, weight = weight()](auto query, auto key,
                                                   int64_t at) OX_LAMBDA_INLINE {
        using U = decltype(query);
        return Score::term(query, key, Score::kWeighted ? weight[at] - U{} : U{}, slope);
      };
      contract(raw, rows(Base::kTransposedQuery, targets.begin), targets.size(),
               rows(Base::kKey, sources.begin), sources.size(), width_, scale, term);
    }
    if (args_.pairs.self_pairs || targets_.begin != sources_.begin) return;
    for (Index i = max(targets.begin, sources.begin); i < min(targets.end, sources.end); ++i) {
      raw[(i - sources.begin) * kTileTargets + (i - targets.begin)] = minus_infinity<T>();
    }
  }

  template <int L>
  OX_INLINE void draw_dropout(T* factors, Index first, Span sources) const {
    Base::template draw_dropout<L>(factors, targets_.begin + first,
                                   {sources_.begin + sources.begin, sources_.begin + sources.end});
  }

  // Runs one step of the online softmax: leaves weights in the tile, and rescales the earlier sums.
  template <int L>
  __attribute__((noinline)) void softmax_step(Index first, Span targets, Span sources) const {
    using U = Vector<T, L>;
    T* const pairs = tile(0) + (first - targets.begin);
    const T slope = args_.slope;
    const Index count = sources.size();

    T* const row_maxes = values(Base::kRowMax) + first;
    T* const row_sums = values(Base::kRowSum) + first;
    const U old_max = load<L>(row_maxes);
    U row_max = old_max;
    for (Index j = 0; j < count; ++j) {
      const U score = Score::activate(load<L>(pairs + j * kTileTargets), slope);
      row_max = score > row_max ? score : row_max;
      if (Score::kOneChannel) write(pairs + j * kTileTargets, score);
    }
    const U shift = shift_for(row_max), rescale = exp_of(old_max - shift);
    U tile_sum{};
    for (Index j = 0; j < count; ++j) {
      const U stored = load<L>(pairs + j * kTileTargets);
      const U weight =
          exp_of((Score::kOneChannel ? stored : Score::activate(stored, slope)) - shift);
      tile_sum += weight;
      write(pairs + j * kTileTargets, weight);
    }
    write(row_maxes, row_max);
    write(row_sums, load<L>(row_sums) * rescale + tile_sum);
    if (sum_of_lanes<T, L>(((row_max != old_max) & (old_max != minus_infinity<U>())) ? U{} + 1
                                                                                     : U{}) != 0) {
      T factors[L];
      write(factors, rescale);
      this->scale_rows(rows(Base::kTargetSums, first), factors, min<Index>(L, targets.end - first));
    }
    if (!args_.seed) return;
    draw_dropout<L>(tile(1), first, sources);
    for (Index j = 0; j < count; ++j) {
      write(pairs + j * kTileTargets, load<L>(pairs + j * kTileTargets) * load<L>(tile(1) + j * L));
    }
  }

  // Leaves weights in tile 0, and the gradient of the sums of terms in tile 1.
  template <int L>
  __attribute__((noinline)) void softmax_backward(Index first, Span targets, Span sources) const {
    using U = Vector<T, L>;
    T* const weights = tile(0) + (first - targets.begin);
    T* const grads = tile(1) + (first - targets.begin);
    const T scale = args_.scale, slope = args_.slope;
    const Index count = sources.size();
    alignas(64) T keeps[kTileSources * L];
    const bool drops = args_.seed;
    if (drops) draw_dropout<L>(keeps, first, sources);

    const U shift = shift_for(load<L>(values(Base::kRowMax) + first));
    const U inv_sum = load<L>(values(Base::kRowSum) + first),
            delta = load<L>(values(Base::kDelta) + first);
    for (Index j = 0; j < count; ++j) {
      const U raw = load<L>(weights + j * kTileTargets),
              grad_prob = load<L>(grads + j * kTileTargets);
      const U prob = exp_of(Score::activate(raw, slope) - shift) * inv_sum;
      const U keep = drops ? load<L>(keeps + j * L) : U{} + 1;
      write(weights + j * kTileTargets, prob * keep);
      write(grads + j * kTileTargets,
            raw_gradient<Score>(raw, prob, keep, grad_prob, delta, slope) * scale);
    }
    if constexpr (Score::kOneChannel) {
      const U query = load<L>(values(Base::kTargetScore) + first);
      const T* const keys = values(Base::kSourceScore) + sources.begin;
      T* const source_sums = values(Base::kSourceSum) + sources.begin;
      U sum{};
      for (Index j = 0; j < count; ++j) {
        const U grad = load<L>(grads + j * kTileTargets);
        const auto term = Score::gradient(query, keys[j] - U{}, U{}, slope);
        sum += grad * term.query;
        source_sums[j] += sum_of_lanes<T, L>(grad * term.key);
      }
      add_to(values(Base::kTargetSum) + first, sum);
    }
  }

  void backward_tile(Span targets, Span sources) const {
    find_raw_scores(targets, sources);
    contract(tile(1), rows(Base::kTransposedGrad, targets.begin), targets.size(),
             rows(Base::kValue, sources.begin), sources.size(), width_, T{1}, Product{});
    for_each_vector(targets, [&](auto lanes, Index first) {
      softmax_backward<lanes>(first, targets, sources);
    });
    weighted_sum<true>(into_sources(Base::kGradValue, tile(0), Base::kGrad, targets, sources),
                       Other{});
    if constexpr (!Score::kOneChannel) {
      const auto gradient = [slope = static_cast<T>(args_.slope), weight = weight()](
                                auto query, auto key, int64_t at) OX_LAMBDA_INLINE {
        using U = decltype(query);
        return Score::gradient(query, key, Score::kWeighted ? read<U>(weight + at) : U{}, slope);
      };
      weighted_sum<true>(into_sources(Base::kGradKey, tile(1), Base::kQuery, targets, sources),
                         [=](auto key, auto query, int64_t at)
                             OX_LAMBDA_INLINE { return gradient(query, key, at).key; });
      weighted_sum<false>(into_targets(Base::kTargetSums, tile(1), Base::kKey, targets, sources),
                          [=](auto query, auto key, int64_t at)
                              OX_LAMBDA_INLINE { return gradient(query, key, at).query; });
      if constexpr (Score::kWeighted) {
        weighted_sum<false>(into_targets(Base::kGradWeight, tile(1), Base::kKey, targets, sources),
                            [=](auto query, auto key, int64_t at)
                                OX_LAMBDA_INLINE { return gradient(query, key, at).weight; });
      }
    }
  }

  Span targets_{}, sources_{};
};

}  // namespace ox::cpu::OX_ISA
