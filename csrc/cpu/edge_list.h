// The edges of a few rows as one flat list, and sums over each row's edges.
#pragma once

#include "common/dropout.h"
#include "common/neighbours.h"
#include "common/splits.h"
#include "cpu/heads.h"

namespace ox::cpu::OX_ISA {

// The results of a pass: (out, stats), (grad_key, grad_value) or (grad_query).
template <class T>
struct Results {
  T *first, *second;
};

// A list ends with the row that takes it to this many edges or rows.
constexpr Index kListGoal = 48;
constexpr Index kListLimit = kListGoal + kSplitSize;
// How many edges ahead to prefetch.
constexpr Index kLookahead = 8;

template <class T>
class EdgeList {
 public:
  EdgeList(const AttendEdgesArgs& args, const Csr& csr) : args_(args), csr_(csr) {}

  // Adds at most kSplitSize entries of `row`. Returns whether the list is full.
  OX_INLINE bool add(Index row, Span entries, bool with_loop, Results<T> results) {
    const Csr csr = csr_;
    const Index loops = args_.loops, local_row = row_count_;
    Index count = edge_count_;
    const auto add_edge = [&](Index entry) OX_LAMBDA_INLINE {
      const Neighbour neighbour = neighbour_at(csr, loops, row, entry);
      edges_[count] = {row, neighbour.node, neighbour.edge, local_row};
      count += !neighbour.is_replaced;
    };
    for (Index entry = entries.begin; entry < entries.end; ++entry) add_edge(entry);
    if (with_loop && row < loops) add_edge(kLoop);
    rows_[local_row] = {row, count, results};
    edge_count_ = count;
    next_entry_ = entries.end;
    return ++row_count_ >= kListGoal || count >= kListGoal;
  }

 protected:
  struct Edge {
    Index row, column, id, local_row;  // `local_row` is the row's index in this list
  };

  struct Row {
    Index node, end;
    Results<T> results;
  };

  // Lets prefetching run on into the next list.
  void look_ahead() {
    for (Index i = 0; i < kLookahead; ++i) {
      const bool exists = next_entry_ + i < csr_.entries;
      const Neighbour next = exists ? neighbour_at(csr_, 0, 0, next_entry_ + i) : Neighbour{};
      edges_[edge_count_ + i] = {0, next.node, next.edge, 0};
    }
  }

  // Writes each edge's dropout factor, as [edge][run].
  __attribute__((noinline)) void draw_dropout(T* keep, Index first_head, Index run) const {
    constexpr int L = kWide<T>;
    using Bits = Vector<uint32_t, L>;
    const Dropout<T> dropout(args_);
    for (Index first = 0; first < edge_count_; first += L) {
      const Index count = min<Index>(L, edge_count_ - first);
      Bits ids{};
      for (Index i = 0; i < count; ++i) ids[i] = edges_[first + i].id;
      for (Index head = 0; head < run; ++head) {
        const auto kept = dropout.keeps(ids, Bits{}, Bits{} + (first_head + head));
        const auto factors = __builtin_convertvector(-kept, Vector<T, L>) * dropout.factor;
        for (Index i = 0; i < count; ++i) keep[(first + i) * run + head] = factors[i];
      }
    }
  }

  // For a run of heads, sums factors[edge][head] * term(edge, offset) over some edges, and hands
  // each L channels to `store(head, offset, sum)`. Prefetches from `neighbours` if it is given.
  template <int Run, int L, class Term, class Store>
  OX_INLINE void sum_edges(Span edges, const T* factors, int64_t first_head,
                           const Matrix* neighbours, Term term, Store store) const {
    const int64_t width = args_.width;
    const auto sum_units = [&](auto units, int64_t start) OX_LAMBDA_INLINE {
      constexpr int kCount = decltype(units)::value;
      Vector<T, L> sums[Run][kCount] = {};
      for (size_t i = edges.begin; i < edges.end; ++i) {
        OX_UNROLL
        for (int head = 0; head < Run; ++head) {
          OX_UNROLL
          for (int unit = 0; unit < kCount; ++unit) {
            const int64_t at = start + head * width + unit * L;
            if (neighbours && unit * L * sizeof(T) % 64 == 0) {
              __builtin_prefetch(neighbours->row<T>(edges_[i + kLookahead].column) + at);
            }
            sums[head][unit] += factors[i * Run + head] * term(edges_[i], at);
          }
        }
      }
      OX_UNROLL
      for (int head = 0; head < Run; ++head) {
        OX_UNROLL
        for (int unit = 0; unit < kCount; ++unit) {
          store(head, start + head * width + unit * L, sums[head][unit]);
        }
      }
    };
    constexpr int kUnits = Run == 1 ? 4 : 2;
    int64_t at = first_head * width;
    const int64_t end = at + width;
    for (; at + kUnits * L <= end; at += kUnits * L) sum_units(Count<kUnits>{}, at);
    for (; at < end; at += L) sum_units(Count<1>{}, at);
  }

  // Calls `body(local_row, row, edges)` for each row of the list.
  template <class Body>
  OX_INLINE void for_each_row(Body body) const {
    for (Index i = 0, begin = 0; i < row_count_; begin = rows_[i++].end) {
      body(i, Row{rows_[i]}, Span{begin, rows_[i].end});
    }
  }

  const AttendEdgesArgs args_;
  const Csr csr_;
  Index edge_count_ = 0, row_count_ = 0, next_entry_ = 0;
  Edge edges_[kListLimit + kLookahead];
  Row rows_[kListGoal];
};

}  // namespace ox::cpu::OX_ISA
