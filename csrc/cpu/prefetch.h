// Prefetches what a later entry will read, since the hardware prefetcher cannot follow a gather.
#pragma once

#include "common/aggregate.h"
#include "cpu/tile.h"

namespace ox::cpu::OX_ISA {

constexpr Index kEntriesAhead = 16;
// The processor's own prefetcher runs too little ahead of a stream of stores.
constexpr Index kOutputsAhead = 8;

template <class Tile, bool ForWriting = false>
OX_INLINE void prefetch_tile(const Matrix& matrix, Index row, int64_t channel) {
  using T = typename Tile::Stored;
  const T* const ahead = opaque(matrix.row<T>(row) + channel);
  OX_UNROLL
  for (int i = 0; i < Tile::kWidth; i += 64 / sizeof(T)) __builtin_prefetch(ahead + i, ForWriting);
}

// Prefetches an entry's value from an array in the caller's edge order, unless that is null.
template <class Scalar>
OX_INLINE void prefetch_edge(const void* values, const Csr& csr, Index entry) {
  if (values) __builtin_prefetch(static_cast<const Scalar*>(values) + csr.edge[entry]);
}

// Prefetches an entry's operands. A job that gathers more than rows of `x` has an overload.
template <class Job>
OX_INLINE void look_ahead(const Job& job, const Csr& csr, Index entry, int64_t channel) {
  prefetch_tile<typename Job::Tile>(job.args.x, csr.index[entry], channel);
}

template <class Tile, template <class> class Reducer>
OX_INLINE void look_ahead(const AggregateJob<Tile, Reducer>& job, const Csr& csr, Index entry,
                          int64_t channel) {
  prefetch_tile<Tile>(job.args.x, csr.index[entry], channel);
  prefetch_edge<typename Tile::Scalar>(job.args.weight, csr, entry);
}

template <class Tile>
OX_INLINE void look_ahead(const TiedSumJob<Tile>& job, const Csr& csr, Index entry,
                          int64_t channel) {
  const Ties& ties = job.args.ties;
  look_ahead<Tile, Sum>(job, csr, entry, channel);
  prefetch_tile<Tile>(job.args.transposed ? ties.best : ties.x, csr.index[entry], channel);
  prefetch_edge<typename Tile::Scalar>(ties.weight, csr, entry);
}

}  // namespace ox::cpu::OX_ISA
