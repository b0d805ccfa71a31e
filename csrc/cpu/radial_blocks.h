// Dot attention with a radial bias, from one block of a graph's targets to a block of its sources,
// for one head. It visits the pairs as cpu/pair_blocks.h does.
#pragma once

#include "common/softmax.h"
#include "cpu/exp.h"
#include "cpu/packed_blocks.h"
#include "cpu/radial_bias.h"

namespace ox::cpu::OX_ISA {

template <class T>
class RadialBlocks : PackedBlocks<T> {
  using Base = PackedBlocks<T>;
  using Base::args_, Base::width_, Base::head_, Base::tile, Base::rows, Base::values;
  using Base::pack, Base::unpack, Base::fill, Base::clear;

 public:
  static int64_t workspace_size(const AttendRadialArgs& args, Index nodes) {
    return Base::workspace_size(nodes, args.width) + RadialBias<T>::workspace_size(args, nodes);
  }

  RadialBlocks(const AttendRadialArgs& args, Index nodes, T* workspace)
      : Base(args, nodes, workspace),
        bias_(args, nodes, workspace + Base::workspace_size(nodes, args.width)) {}

  void start_forward(Span targets, Index head) {
    pack_targets(targets, head);
    clear(Base::kTargetSums, targets);
    fill(Base::kRowMax, targets, minus_infinity<T>());
    fill(Base::kRowSum, targets, 0);
  }

  // Adds a block of sources to the targets' running softmaxes.
  void forward(Span sources) {
    pack_sources(sources);
    for_each_tile([&](Span some_targets, Span some_sources) {
      for_each_vector(some_targets, some_sources, [&](auto lanes, Index first) {
        softmax_step<lanes>(first, some_targets, some_sources);
      });
      sum_into<false>(Base::kTargetSums, tile(0), Base::kValue, some_targets, some_sources);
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

  // Writes or adds what the pairs of two blocks contribute to the gradients of the nodes, and adds
  // to `grad_spline`, which is one head's, and is null without targets.
  void backward(const BlockPair& pair, const Matrix& deltas, T* grad_spline) {
    const Span targets = pair.targets, sources = pair.sources;
    const Index head = pair.head;
    pack_targets(targets, head);
    pack_sources(sources);
    pack(Base::kGrad, args_.grad, targets);
    this->pack_transposed(Base::kTransposedGrad, Base::kGrad, targets);
    // Lanes past the last target get probability zero.
    pack(Base::kRowMax, args_.stats, head, targets, -minus_infinity<T>());
    pack(Base::kRowSum, args_.stats, args_.heads + head, targets);
    pack(Base::kDelta, deltas, head, targets);
    clear(Base::kTargetSums, targets);
    clear(Base::kGradKey, sources);
    clear(Base::kGradValue, sources);
    bias_.clear_gradients();

    for_each_tile([&](Span some_targets, Span some_sources) {
      multiply(tile(1), Base::kTransposedGrad, Base::kValue, some_targets, some_sources, 1);
      for_each_vector(some_targets, some_sources, [&](auto lanes, Index first) {
        softmax_backward<lanes>(first, some_targets, some_sources);
      });
      sum_into<true>(Base::kGradValue, tile(0), Base::kGrad, some_sources, some_targets);
      sum_into<true>(Base::kGradKey, tile(1), Base::kQuery, some_sources, some_targets);
      sum_into<false>(Base::kTargetSums, tile(1), Base::kKey, some_targets, some_sources);
    });

    unpack(args_.grad_query, Base::kTargetSums, targets, pair.adds_to_targets);
    unpack(args_.grad_key, Base::kGradKey, sources, pair.adds_to_sources);
    unpack(args_.grad_value, Base::kGradValue, sources, pair.adds_to_sources);
    bias_.unpack_gradients(pair.adds_to_targets, pair.adds_to_sources);
    if (grad_spline) bias_.add_to_spline(grad_spline);
  }

 private:
  using Rows = typename Base::Rows;

  void pack_targets(Span targets, Index head) {
    head_ = head;
    targets_ = targets;
    pack(Base::kQuery, args_.query, targets);
    this->pack_transposed(Base::kTransposedQuery, Base::kQuery, targets);
    bias_.pack_targets(targets, head);
  }

  void pack_sources(Span sources) {
    sources_ = sources;
    pack(Base::kKey, args_.key, sources);
    pack(Base::kValue, args_.value, sources);
    bias_.pack_sources(sources);
  }

  void multiply(T* pairs, Rows transposed, Rows others, Span targets, Span sources, T scale) const {
    contract(pairs, rows(transposed, targets.begin), targets.size(), rows(others, sources.begin),
             sources.size(), width_, scale,
             [](auto a, auto b, int64_t) OX_LAMBDA_INLINE { return a * b; });
  }

  template <bool IntoSources>
  void sum_into(Rows sums, const T* pairs, Rows summed, Span own, Span others) const {
    T* const to = rows(sums, own.begin);
    weighted_sum<IntoSources, T>(
        {to, pairs, to, rows(summed, others.begin), own.size(), others.size(), width_},
        [](auto, auto other, int64_t) OX_LAMBDA_INLINE { return other; });
  }

  // Calls `body(targets, sources)` with each tile's scaled dot products in tile 0. From here on,
  // spans count from their block's start.
  template <class Body>
  OX_INLINE void for_each_tile(Body body) const {
    for (Index i = 0; i < targets_.size(); i += kTileTargets) {
      for (Index j = 0; j < sources_.size(); j += kTileSources) {
        const Span targets{i, min(i + kTileTargets, targets_.size())};
        const Span sources{j, min(j + kTileSources, sources_.size())};
        multiply(tile(0), Base::kTransposedQuery, Base::kKey, targets, sources, args_.scale);
        body(targets, sources);
      }
    }
  }

  // Calls `body(lanes, first)` for each vector of a tile's targets, once their scores are complete.
  template <class Body>
  OX_INLINE void for_each_vector(Span targets, Span sources, Body body) const {
    const bool hides_own = !args_.pairs.self_pairs && targets_.begin == sources_.begin;
    const auto visit = [&](auto lanes, Index first) OX_LAMBDA_INLINE {
      T* const scores = tile(0) + (first - targets.begin);
      bias_.template add<lanes>(scores, first, sources);
      const Index end = hides_own ? min<Index>(first + lanes, sources.end) : 0;
      for (Index i = max(first, sources.begin); i < end; ++i)
        scores[(i - sources.begin) * kTileTargets + (i - first)] = minus_infinity<T>();
      body(lanes, first);
    };
    for (Index first = targets.begin; first < targets.end; first += kWide<T>) {
      if (targets.end - first > kNarrow<T>) {
        visit(Count<kWide<T>>{}, first);
      } else {
        visit(Count<kNarrow<T>>{}, first);
      }
    }
  }

  // Returns a function from a source of the tile to its dropout factors, which it keeps in `keeps`.
  template <int L>
  OX_INLINE auto dropout(T* keeps, Index first, Span sources) const {
    const bool drops = args_.seed;
    if (drops) {
      Base::template draw_dropout<L>(
          keeps, targets_.begin + first,
          {sources_.begin + sources.begin, sources_.begin + sources.end});
    }
    return [=](Index j)
               OX_LAMBDA_INLINE { return drops ? load<L>(keeps + j * L) : Vector<T, L>{} + 1; };
  }

  // Runs one step of the online softmax: leaves weights in tile 0, and rescales the earlier sums.
  template <int L>
  __attribute__((noinline)) void softmax_step(Index first, Span targets, Span sources) const {
    using U = Vector<T, L>;
    T* const pairs = tile(0) + (first - targets.begin);
    T* const row_sums = values(Base::kRowSum) + first;
    const auto keep = dropout<L>(tile(1), first, sources);
    const U old_max = load<L>(values(Base::kRowMax) + first);
    U row_max = old_max, tile_sum{};
    for (Index j = 0; j < sources.size(); ++j) {
      const U score = load<L>(pairs + j * kTileTargets);
      row_max = score > row_max ? score : row_max;
    }
    const U shift = shift_for(row_max), rescale = exp_of(old_max - shift);
    for (Index j = 0; j < sources.size(); ++j) {
      const U weight = exp_of(load<L>(pairs + j * kTileTargets) - shift);
      tile_sum += weight;
      write(pairs + j * kTileTargets, weight * keep(j));
    }
    write(values(Base::kRowMax) + first, row_max);
    write(row_sums, load<L>(row_sums) * rescale + tile_sum);
    T factors[L];
    write(factors, rescale);
    this->scale_rows(rows(Base::kTargetSums, first), factors, min<Index>(L, targets.end - first));
  }

  // Leaves weights in tile 0, and the gradient of the dot products in tile 1.
  template <int L>
  __attribute__((noinline)) void softmax_backward(Index first, Span targets, Span sources) const {
    using U = Vector<T, L>;
    T* const weights = tile(0) + (first - targets.begin);
    T* const grads = tile(1) + (first - targets.begin);
    alignas(64) T keeps[kTileSources * L], grad_scores[kTileSources * L];
    const auto keep = dropout<L>(keeps, first, sources);
    const T scale = args_.scale;
    const U shift = shift_for(load<L>(values(Base::kRowMax) + first));
    const U inv_sum = load<L>(values(Base::kRowSum) + first),
            delta = load<L>(values(Base::kDelta) + first);
    for (Index j = 0; j < sources.size(); ++j) {
      const U prob = exp_of(load<L>(weights + j * kTileTargets) - shift) * inv_sum;
      const U grad = prob * (keep(j) * load<L>(grads + j * kTileTargets) - delta);
      write(weights + j * kTileTargets, prob * keep(j));
      write(grads + j * kTileTargets, grad * scale);
      write(grad_scores + j * L, grad);
    }
    bias_.template add_gradients<L>(grad_scores, first, sources);
  }

  RadialBias<T> bias_;
  Span targets_{}, sources_{};
};

}  // namespace ox::cpu::OX_ISA
