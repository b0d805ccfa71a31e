// Takes a tree layer's rows in tiles that fit the first-level cache, and sums their gradients.
#pragma once

#include <initializer_list>

#include "cpu/parallel.h"
#include "cpu/tree_rows.h"

namespace ox::cpu::OX_ISA::tree {

constexpr int kTileRows = 16;
// Splits are summed in a fixed order, so results do not depend on the threads.
constexpr Index kSplitRows = 512;

struct Tile {
  Index split;
  int size;
  Index rows[kTileRows];
};

template <class T>
class Passes {
  using R = Row<T>;

 public:
  Passes(const TreeLayerArgs& args, Context& context)
      : args(args),
        splits(ceil_div(args.rows, kSplitRows)),
        context_(context),
        size_(parameter_rows(args.type)),
        threads_(threads_for(int64_t{args.rows} * kTreeWidth, context.threads)) {
    parameters = allocate<R>(size_);
    for (Index i = 0; i < size_; ++i) parameters[i] = R::of(args.parameters, i);
    if (!args.backward) return;
    sums_ = allocate<R>(int64_t{splits} * size_);
    if (threads_ > 1) sent_ = allocate<R>(int64_t{args.rows} * kTreeSources);
    for (Index i = 0; i < size_; ++i) R{}.store(args.grad_parameters, i);
    for (Index i = 0; i < args.columns; ++i) R{}.store(args.grad_x, i);
  }

  const TreeLayerArgs args;
  const Index splits;
  R* parameters;

  template <class Item>
  Item* allocate(int64_t count) const {
    return static_cast<Item*>(context_.scratch(count * sizeof(Item)));
  }

  // `count` maps from parameter row `first` on, transposed, as `times` needs them going forward.
  R* maps(Index first, int count = 1) const {
    R* const result = allocate<R>(count * kTreeWidth);
    T* const to = reinterpret_cast<T*>(result);
    for (int map = 0; map < count; ++map) {
      for (int i = 0; i < kTreeWidth; ++i) {
        const T* const from = args.parameters.row<T>(first + map * kTreeWidth + i);
        for (int c = 0; c < kTreeWidth; ++c) to[(map * kTreeWidth + c) * kTreeWidth + i] = from[c];
      }
    }
    return result;
  }

  // The rows after the layer, or their gradients.
  const Matrix& results() const { return args.backward ? args.grad : args.out; }

  OX_INLINE T count(Index row) const {
    return args.counts ? static_cast<const T*>(args.counts)[row] : T{1};
  }

  OX_INLINE Index source(Index row, int slot) const {
    return args.sources[int64_t{row} * kTreeSources + slot];
  }

  OX_INLINE bool has(Index row, int slot) const { return source(row, slot) < args.columns; }

  // The state of one of a row's sources, or zeros if it is missing.
  OX_INLINE R state(Index row, int slot) const {
    const Index from = source(row, slot);
    return from < args.columns ? R::of(args.x, from) : R{};
  }

  OX_INLINE R total(Index row) const { return state(row, 0) + state(row, 1) + state(row, 2); }

  // Hands a source its gradient. Threads leave it for `deliver`, which adds in the same order.
  OX_INLINE void send(Index row, int slot, const R& grad) const {
    if (sent_) {
      sent_[int64_t{row} * kTreeSources + slot] = grad;
    } else {
      add_to_source(row, slot, grad);
    }
  }

  void deliver() const {
    for (Index row = 0; sent_ && row < args.rows; ++row) {
      for (int slot = 0; count(row) != 0 && slot < kTreeSources; ++slot)
        add_to_source(row, slot, sent_[int64_t{row} * kTreeSources + slot]);
    }
  }

  OX_INLINE static void prefetch(const Matrix& matrix, Index row) {
    for (size_t at = 0; at < sizeof(R); at += 64)
      __builtin_prefetch(reinterpret_cast<const char*>(matrix.row<T>(row)) + at);
  }

  // Going backward, `body` adds to a row for each parameter row. They end in `grad_parameters`.
  // It reads or writes its own rows of `streams`, and the first `slots` of their sources.
  void run(std::initializer_list<Matrix> streams, int slots,
           FunctionRef<void(const Tile&, R*)> body) const {
    const auto fetch = [&](Index row) __attribute__((always_inline)) {
      if (row >= args.rows || count(row) == 0) return;
      for (const Matrix& stream : streams) prefetch(stream, row);
      for (int slot = 0; slot < slots && has(row, slot); ++slot) {
        prefetch(args.x, source(row, slot));
        if (args.backward && slots > 1) prefetch(args.grad_x, source(row, slot));
      }
    };
    parallel_for(splits, threads_, [&](int64_t split) {
      R* const sums = sums_ ? sums_ + split * size_ : nullptr;
      for (Index i = 0; sums && i < size_; ++i) sums[i] = {};
      const Index end = min(static_cast<Index>(split + 1) * kSplitRows, args.rows);
      for (Index row = split * kSplitRows; row < end;) {
        Tile tile{static_cast<Index>(split), 0, {}};
        for (; row < end && tile.size < kTileRows; ++row) {
          fetch(row + 2 * kTileRows);
          tile.rows[tile.size] = row;
          tile.size += count(row) != 0;
        }
        if (tile.size > 0) body(tile, sums);
      }
    });
    for (Index i = 0; sums_ && i < size_; ++i) {
      R sum = R::of(args.grad_parameters, i);
      for (Index split = 0; split < splits; ++split) sum += sums_[int64_t{split} * size_ + i];
      sum.store(args.grad_parameters, i);
    }
  }

  void clear_skipped() const {
    for (Index row = 0; args.counts && row < args.rows; ++row) {
      if (count(row) == 0) R{}.store(args.out, row);
    }
  }

 private:
  OX_INLINE void add_to_source(Index row, int slot, const R& grad) const {
    const Index to = source(row, slot);
    if (to < args.columns) (R::of(args.grad_x, to) + grad).store(args.grad_x, to);
  }

  Context& context_;
  const Index size_;
  const int threads_;
  R *sums_ = nullptr, *sent_ = nullptr;
};

}  // namespace ox::cpu::OX_ISA::tree
