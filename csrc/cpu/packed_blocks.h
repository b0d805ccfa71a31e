// A thread's workspace for tiled attention: its layout, and moving one head of a block of nodes in
// and out. Nothing here depends on the score.
#pragma once

#include "common/dropout.h"
#include "cpu/tile_products.h"

namespace ox::cpu::OX_ISA {

constexpr Index kBlockNodes = 256;

// One head of two blocks going backward, and whether each end already has gradients to add to.
struct BlockPair {
  Span targets, sources;
  Index head;
  bool adds_to_targets, adds_to_sources;
};

// Packs and unpacks blocks of nodes. A block is a span of its set's `perm`.
template <class T>
class PackedBlocks {
 public:
  // Returns the elements needed for blocks of up to `nodes`, a multiple of kTileTargets.
  static int64_t workspace_size(Index nodes, int64_t width) {
    return 2 * kTileSize + (kRowArrays * width + kNodeArrays) * nodes + kRowArrays * kSkew;
  }

  PackedBlocks(const AttendPairsArgs& args, Index nodes, T* workspace)
      : args_(args), width_(args.width), nodes_(nodes), workspace_(workspace) {}

 protected:
  static constexpr int kTileSize = kTileTargets * kTileSources;
  static constexpr Index kRowsAhead = 12;
  static constexpr int kSkew = 80;  // Keeps the arrays from sharing cache sets.
  // The arrays with a row for every node. Transposing goes kWide nodes at a time.
  enum Rows {
    kQuery,
    kTransposedQuery,
    kKey,
    kValue,
    kTargetSums,
    kGrad,
    kTransposedGrad,
    kGradKey,
    kGradValue,
    kGradWeight,
    kRowArrays
  };
  // The arrays with one value for every node. See common/softmax.h: kRowSum holds row_sum until the
  // forward pass ends, and inv_sum from then on.
  enum Values {
    kRowMax,
    kRowSum,
    kDelta,
    kTargetScore,
    kSourceScore,
    kTargetSum,
    kSourceSum,
    kNodeArrays
  };

  T* tile(int which) const { return workspace_ + which * kTileSize; }
  T* values(Values which) const { return tile(2) + which * nodes_; }
  T* rows(Rows which, Index first = 0) const {
    return values(kNodeArrays) + (which * nodes_ + first) * width_ + which * kSkew;
  }

  const Csr& perm_of(bool is_source) const {
    return (is_source ? args_.pairs.sources : args_.pairs.targets).perm;
  }
  const Csr& perm_of(Rows which) const {
    return perm_of(which == kKey || which == kValue || which == kGradKey || which == kGradValue);
  }
  const Csr& perm_of(Values which) const {
    return perm_of(which == kSourceScore || which == kSourceSum);
  }
  static Index padded(Span block, Index multiple) {
    return ceil_div(block.size(), multiple) * multiple;
  }

  template <class Body>
  static OX_INLINE void for_each_unit(int64_t width, Body body) {
    int64_t at = 0;
    for (; at + kWide<T> <= width; at += kWide<T>) body(Count<kWide<T>>{}, at);
    if (kWide<T> > kHeadMultiple && at < width) body(Count<kNarrow<T>>{}, at);
  }

  // Prefetches one head of a later row, a pattern that the hardware prefetcher does not follow.
  static OX_INLINE void prefetch_head(const Matrix& matrix, const Csr& perm, Index position,
                                      int64_t start, int64_t width) {
    const Index ahead = perm.index[min(position + kRowsAhead, perm.entries - 1)];
    for (int64_t at = 0; at < width; at += 64 / sizeof(T))
      __builtin_prefetch(matrix.row<T>(ahead) + start + at);
  }

  void clear(Rows which, Span block) const {
    __builtin_memset(rows(which), 0, padded(block, kRowMultiple) * width_ * sizeof(T));
  }

  void fill(Values which, Span block, T value) const {
    for (Index i = 0; i < block.size(); i += kWide<T>)
      write(values(which) + i, value - Vector<T, kWide<T>>{});
  }

  __attribute__((noinline)) void pack(Rows which, const Matrix matrix, Span block) const {
    const int64_t width = width_, start = head_ * width;
    const Csr perm = perm_of(which);
    T* to = rows(which);
    for (Index i = block.begin; i < block.end; ++i, to += width) {
      prefetch_head(matrix, perm, i, start, width);
      const T* from = matrix.row<T>(perm.column(i)) + start;
      for_each_unit(width, [&](auto lanes, int64_t at)
                               OX_LAMBDA_INLINE { write(to + at, load<lanes>(from + at)); });
    }
    __builtin_memset(to, 0, (padded(block, kHeadMultiple) - block.size()) * width * sizeof(T));
  }

  void pack(Values which, const Matrix matrix, int64_t column, Span block, T padding = 0) const {
    if (block.size() == 0) return;
    const Csr& perm = perm_of(which);
    T* const to = values(which);
    write(to + padded(block, kWide<T>) - kWide<T>, padding - Vector<T, kWide<T>>{});
    for (Index i = 0; i < block.size(); ++i)
      to[i] = matrix.row<T>(perm.column(block.begin + i))[column];
  }

  __attribute__((noinline)) void pack_transposed(Rows to, Rows from, Span block) const {
    constexpr int N = kNarrow<T>, L = kWide<T>;
    const int64_t width = width_;
    for (Index i = 0; i < block.size(); i += N) {
      T* const transposed = rows(to, i / L * L) + i % L;
      const T* const packed = rows(from, i);
      for (int64_t at = 0; at < width; at += N)
        transpose<N>(transposed + at * L, L, packed + at, width);
    }
  }

  // Writes packed rows out, each times its factor if there are any, or adds them.
  __attribute__((noinline)) void unpack(const Matrix matrix, Rows which, Span block, bool add,
                                        const T* factors = nullptr) const {
    const int64_t width = width_, start = head_ * width;
    const Csr perm = perm_of(which);
    const T* from = rows(which);
    for (Index i = 0; i < block.size(); ++i, from += width) {
      prefetch_head(matrix, perm, block.begin + i, start, width);
      T* const to = matrix.row<T>(perm.column(block.begin + i)) + start;
      const T factor = factors ? factors[i] : 1;
      for_each_unit(width, [&](auto lanes, int64_t at) OX_LAMBDA_INLINE {
        const auto unit = load<lanes>(from + at);
        write(to + at, add ? unit + load<lanes>(to + at) : unit * factor);
      });
    }
  }

  void unpack(const Matrix matrix, int64_t column, Values which, Span block, bool add) const {
    const Csr& perm = perm_of(which);
    const T* const from = values(which);
    for (Index i = 0; i < block.size(); ++i) {
      T& to = matrix.row<T>(perm.column(block.begin + i))[column];
      to = add ? to + from[i] : from[i];
    }
  }

  // Multiplies each of `count` packed rows by its factor.
  OX_INLINE void scale_rows(T* row, const T* factors, Index count) const {
    const int64_t width = width_;
    for (Index i = 0; i < count; ++i, row += width) {
      const T factor = factors[i];
      for_each_unit(width, [&](auto lanes, int64_t at) OX_LAMBDA_INLINE {
        write(row + at, load<lanes>(row + at) * factor);
      });
    }
  }

  // Writes the dropout factors, as [source][L], for the targets from position `first` on.
  template <int L>
  __attribute__((noinline)) void draw_dropout(T* factors, Index first, Span sources) const {
    using Bits = Vector<uint32_t, L>;
    const Dropout<T> dropout(args_);
    Bits targets{};
    for (Index i = 0; i < min<Index>(L, args_.targets - first); ++i)
      targets[i] = args_.pairs.targets.perm.column(first + i);
    for (Index j = sources.begin; j < sources.end; ++j, factors += L) {
      const Index source = args_.pairs.sources.perm.column(j);
      const auto kept = dropout.keeps(targets, Bits{} + source, Bits{} + head_);
      write(factors, __builtin_convertvector(-kept, Vector<T, L>) * dropout.factor);
    }
  }

  const AttendPairsArgs& args_;
  const int64_t width_;
  const Index nodes_;
  T* const workspace_;
  Index head_ = 0;
};

}  // namespace ox::cpu::OX_ISA
