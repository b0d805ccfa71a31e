// The two matrix products of tiled attention, with any elementwise term in place of multiplication.
// Both read and write a tile of pairs, stored as [source][kTileTargets].
#pragma once

#include "cpu/heads.h"

namespace ox::cpu::OX_ISA {

constexpr int kTileTargets = 32, kTileSources = 64;
// Packed rows are padded with zeros to a multiple of this many.
constexpr int kRowMultiple = 4;

template <int Sources, int Units, int L, class T, class Term>
OX_INLINE void contract_some(T* tile, const T* targets, const T* sources, int64_t width, T scale,
                             Term term) {
  Vector<T, L> sums[Sources][Units] = {};
  for (int64_t channel = 0; channel < width; ++channel) {
    OX_UNROLL
    for (int j = 0; j < Sources; ++j) {
      const auto source = sources[j * width + channel] - Vector<T, L>{};
      OX_UNROLL
      for (int unit = 0; unit < Units; ++unit) {
        const auto target = load<L>(targets + (unit * width + channel) * kWide<T>);
        sums[j][unit] += term(target, source, channel);
      }
    }
  }
  OX_UNROLL
  for (int j = 0; j < Sources; ++j) {
    OX_UNROLL
    for (int unit = 0; unit < Units; ++unit)
      write(tile + j * kTileTargets + unit * L, sums[j][unit] * scale);
  }
}

template <int Units, int L, class T, class Term>
OX_INLINE void contract_vectors(T* tile, const T* targets, const T* sources, Index count,
                                int64_t width, T scale, Term term) {
  const auto some = [&](auto rows, Index j) OX_LAMBDA_INLINE {
    contract_some<rows, Units, L>(tile + j * kTileTargets, targets, sources + j * width, width,
                                  scale, term);
  };
  Index j = 0;
  if constexpr (Units == 1) {
    for (; j + kRowMultiple < count; j += 8) some(Count<8>{}, j);
  }
  for (; j < count; j += 4) some(Count<4>{}, j);
}

// tile[j][i] = scale * sum over c of term(targets[c][i], sources[j][c], c). Targets lie across the
// lanes, so no sum crosses lanes, whatever the width.
template <class T, class Term>
__attribute__((noinline)) void contract(T* tile, const T* targets, Index target_count,
                                        const T* sources, Index count, int64_t width, T scale,
                                        Term term) {
  constexpr int L = kWide<T>, N = kNarrow<T>;
  for (Index i = 0; i < target_count;) {
    const Index left = target_count - i;
    const T* const from = targets + i * width;
    if (left > L + (L > N ? N : 0)) {  // Two vectors share each load of a source.
      contract_vectors<2, L>(tile + i, from, sources, count, width, scale, term);
      i += L;
    } else if (left > N || L == N) {
      contract_vectors<1, L>(tile + i, from, sources, count, width, scale, term);
    } else {
      contract_vectors<1, N>(tile + i, from, sources, count, width, scale, term);
    }
    i += L;
  }
}

// The arguments of `weighted_sum`. Rows are `width` apart.
template <class T>
struct WeightedSumArgs {
  T* sums;
  const T *tile, *own, *others;
  Index own_count, other_count;
  int64_t width;
};

template <bool IntoSources, int Rows, int Units, int L, class T, class Term>
OX_INLINE void weighted_sum_rows(const WeightedSumArgs<T>& args, Index first, int64_t channel,
                                 Term term) {
  constexpr int kOwnStep = IntoSources ? kTileTargets : 1,
                kOtherStep = IntoSources ? 1 : kTileTargets;
  const int64_t width = args.width, start = first * width + channel;
  const T *tile = args.tile + first * kOwnStep, *other = args.others + channel;
  Vector<T, L> sums[Rows][Units] = {};
  for (Index j = 0; j < args.other_count; ++j, tile += kOtherStep, other += width) {
    OX_UNROLL
    for (int i = 0; i < Rows; ++i) {
      OX_UNROLL
      for (int unit = 0; unit < Units; ++unit) {
        const auto own = load<L>(args.own + start + i * width + unit * L);
        sums[i][unit] +=
            tile[i * kOwnStep] * term(own, load<L>(other + unit * L), channel + unit * L);
      }
    }
  }
  OX_UNROLL
  for (int i = 0; i < Rows; ++i) {
    OX_UNROLL
    for (int unit = 0; unit < Units; ++unit)
      add_to(args.sums + start + i * width + unit * L, sums[i][unit]);
  }
}

template <bool IntoSources, int Units, int L, class T, class Term>
OX_INLINE void weighted_sum_channels(const WeightedSumArgs<T>& args, int64_t channel, Term term) {
  Index first = 0;
  if constexpr (Units == 1) {
    for (; first + kRowMultiple < args.own_count; first += 8)
      weighted_sum_rows<IntoSources, 8, 1, L>(args, first, channel, term);
  }
  for (; first < args.own_count; first += 4)
    weighted_sum_rows<IntoSources, 4, Units, L>(args, first, channel, term);
}

// sums[i][c] += sum over j of tile(i, j) * term(own[i][c], others[j][c], c), where i runs over the
// tile's sources or its targets. Channels lie across the lanes, so small graphs waste none.
template <bool IntoSources, class T, class Term>
__attribute__((noinline)) void weighted_sum(const WeightedSumArgs<T> args, Term term) {
  constexpr int L = kWide<T>;
  int64_t channel = 0;
  for (; channel + 2 * L <= args.width; channel += 2 * L)
    weighted_sum_channels<IntoSources, 2, L>(args, channel, term);
  if constexpr (2 * L > kHeadMultiple) {
    if (channel + L <= args.width) {
      weighted_sum_channels<IntoSources, 1, L>(args, channel, term);
      channel += L;
    }
  }
  if constexpr (L > kHeadMultiple) {
    if (channel < args.width)
      weighted_sum_channels<IntoSources, 1, kHeadMultiple>(args, channel, term);
  }
}

}  // namespace ox::cpu::OX_ISA
