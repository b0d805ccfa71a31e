// One head's radial bias between a block of targets and a block of sources, and its gradients. It
// works on a vector of targets and a tile's sources at a time. See common/spline.h.
#pragma once

#include "common/spline.h"
#include "cpu/tile_products.h"

namespace ox::cpu::OX_ISA {

// 1 / sqrt(x) in each lane by Newton's method, from a guess that halves the exponent. It is finite
// at zero.
template <class T, int L>
OX_INLINE Vector<T, L> inverse_root(Vector<T, L> x) {
  using Word = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  constexpr Word kGuess = sizeof(T) == 4 ? 0x5f375a86 : 0x5fe6eb50c7b537a9;
  auto y = (Vector<T, L>)(kGuess - ((Vector<Word, L>)x >> 1));
  OX_UNROLL
  for (int step = 0; step < (sizeof(T) == 4 ? 3 : 4); ++step) y += y * T{0.5} * (1 - x * y * y);
  return y;
}

// Each lane has a window of its own. In memory a window is whole, at `place(lane)`, so that it
// moves at once. In registers there is a vector for each of its four entries.
template <class T, int L>
struct Windows {
  using Vectors = Pack<Vector<T, L>, kWindow>;
  static constexpr int kGroup = L < kWindow ? L : kWindow;

  static constexpr int place(int lane) {
    return (lane % kGroup * (L / kGroup) + lane / kGroup) * kWindow;
  }

  static OX_INLINE Vectors zipped(const Vectors& v) {
    return {{zip<0, kGroup>(v.at[0], v.at[2]), zip<1, kGroup>(v.at[0], v.at[2]),
             zip<0, kGroup>(v.at[1], v.at[3]), zip<1, kGroup>(v.at[1], v.at[3])}};
  }

  static OX_INLINE Vectors get(const T* from) {
    const Vectors once =
        zipped({{load<L>(from), load<L>(from + L), load<L>(from + 2 * L), load<L>(from + 3 * L)}});
    return kGroup == kWindow ? zipped(once) : once;
  }

  static OX_INLINE void put(T* to, const Vectors& entries) {
    const Vectors whole = zipped(zipped(entries));
    OX_UNROLL
    for (int i = 0; i < kWindow; ++i) write(to + i * L, whole.at[i]);
  }
};

template <class T>
class RadialBias {
  static constexpr int kPairs = kTileSources * kWide<T>;

 public:
  static int64_t workspace_size(const AttendRadialArgs& args, Index nodes) {
    return kNodeArrays * kAxes * nodes + kPairArrays * kPairs + bins(args) * kWindow;
  }

  RadialBias(const AttendRadialArgs& args, Index nodes, T* workspace)
      : args_(args), nodes_(nodes), workspace_(workspace) {}

  void pack_targets(Span targets, Index head) {
    head_ = head;
    pack(kTargets, args_.target_pos, args_.pairs.targets.perm, targets_ = targets);
  }

  void pack_sources(Span sources) {
    pack(kSources, args_.source_pos, args_.pairs.sources.perm, sources_ = sources);
  }

  // Adds the bias to a tile's `scores`, for the targets from `first` on.
  template <int L>
  __attribute__((noinline)) void add(T* scores, Index first, Span sources) const {
    using U = Vector<T, L>;
    const Offsets<L> offsets(*this, first, sources);
    const T last = args_.knots;
    const Index count = sources.size();
    T *const fractions = pairs(kFractions), *const pulls = pairs(kPulls);
    T *const windows = pairs(kWindows), *const knots = pairs(kKnots);
    for (Index j = 0; j < count; ++j) {
      const auto [x, y, z] = offsets(j).at;
      const U squared = x * x + y * y + z * z;
      const auto is_far = squared >= last * last;
      const U inverse = is_far ? U{} : inverse_root<T, L>(squared);
      const U distance = is_far ? U{} + last : squared * inverse;
      // NaN takes the last knot, and stays in the fraction.
      const auto knot = __builtin_convertvector(distance < last ? distance : last, Knots<L>);
      write(knots + j * L, knot);
      write(fractions + j * L, distance - __builtin_convertvector(knot, U));
      write(pulls + j * L, inverse);
    }
    const T* const spline = args_.spline.template row<T>(head_);
    for_each_pair<L>(knots, count, [=](int64_t knot, Index at) OX_LAMBDA_INLINE {
      write(windows + at, load<kWindow>(spline + knot));
    });
    for (Index j = 0; j < count; ++j) {
      const Cubic<U, T> cubic(Windows<T, L>::get(windows + j * L * kWindow));
      const U fraction = load<L>(fractions + j * L);
      add_to(scores + j * kTileTargets, cubic.value(fraction));
      write(pulls + j * L, load<L>(pulls + j * L) * cubic.slope(fraction));
    }
  }

  void clear_gradients() const {
    for (int axis = 0; axis < kAxes; ++axis) {
      clear(along(kGradTargets, axis), padded(targets_));
      clear(along(kGradSources, axis), sources_.size());
    }
    clear(pairs(kPairArrays), bins(args_) * kWindow);
  }

  // Takes the gradients, as [source][L], of the scores that the last `add` made.
  template <int L>
  __attribute__((noinline)) void add_gradients(const T* grads, Index first, Span sources) const {
    using U = Vector<T, L>;
    const Offsets<L> offsets(*this, first, sources);
    const T *const fractions = pairs(kFractions), *const pulls = pairs(kPulls);
    T *const windows = pairs(kWindows), *const knots = pairs(kKnots),
             *const sums = pairs(kPairArrays);
    const int32_t last = args_.knots;
    Knots<L> far_bins;
    for (int lane = 0; lane < L; ++lane) far_bins[lane] = last + lane;
    U totals[kAxes] = {};
    for (Index j = 0; j < sources.size(); ++j) {
      const U grad = load<L>(grads + j * L), pull = grad * load<L>(pulls + j * L);
      const auto offset = offsets(j);
      OX_UNROLL
      for (int axis = 0; axis < kAxes; ++axis) {
        const U part = pull * offset.at[axis];
        totals[axis] += part;
        along(kGradSources, axis)[sources.begin + j] -= sum_of_lanes<T, L>(part);
      }
      Windows<T, L>::put(windows + j * L * kWindow,
                         window_gradients<T>(grad, load<L>(fractions + j * L)));
      const auto knot = read<Knots<L>>(knots + j * L);
      write(knots + j * L, knot == last ? far_bins : knot);
    }
    for (int axis = 0; axis < kAxes; ++axis)
      add_to(along(kGradTargets, axis) + first, totals[axis]);
    for_each_pair<L>(knots, sources.size(), [=](int64_t bin, Index at) OX_LAMBDA_INLINE {
      add_to(sums + bin * kWindow, load<kWindow>(windows + at));
    });
  }

  // Writes or adds the gradients of the positions.
  void unpack_gradients(bool adds_to_targets, bool adds_to_sources) const {
    unpack(args_.grad_target_pos, args_.pairs.targets.perm, kGradTargets, targets_,
           adds_to_targets);
    unpack(args_.grad_source_pos, args_.pairs.sources.perm, kGradSources, sources_,
           adds_to_sources);
  }

  void add_to_spline(T* grad_spline) const {
    const T* sums = pairs(kPairArrays);
    for (int64_t bin = 0; bin < bins(args_); ++bin) {
      T* const window = grad_spline + min<int64_t>(bin, args_.knots);
      for (int i = 0; i < kWindow; ++i) window[i] += *sums++;
    }
  }

 private:
  enum NodeArray { kTargets, kSources, kGradTargets, kGradSources, kNodeArrays };
  // A pull is the spline's slope over the distance. The sums for each bin follow these arrays.
  enum PairArray { kKnots, kFractions, kPulls, kWindows, kPairArrays = kWindows + kWindow };

  template <int L>
  using Knots = Vector<int32_t, L>;

  // Gives target minus source, in units of the spacing.
  template <int L>
  struct Offsets {
    Vector<T, L> targets[kAxes];
    const T* sources[kAxes];
    T density;

    OX_INLINE Offsets(const RadialBias& bias, Index first, Span some)
        : density(bias.args_.density) {
      for (int axis = 0; axis < kAxes; ++axis) {
        targets[axis] = load<L>(bias.along(kTargets, axis) + first);
        sources[axis] = bias.along(kSources, axis) + some.begin;
      }
    }

    OX_INLINE Pack<Vector<T, L>, kAxes> operator()(Index j) const {
      return {{(targets[0] - sources[0][j]) * density, (targets[1] - sources[1][j]) * density,
               (targets[2] - sources[2][j]) * density}};
    }
  };

  // Most pairs may lie past the last knot. A bin for each lane keeps their sums from queueing.
  static int64_t bins(const AttendRadialArgs& args) { return args.knots + kWide<T>; }
  static Index padded(Span block) { return ceil_div<Index>(block.size(), kWide<T>) * kWide<T>; }
  static void clear(T* values, int64_t count) { __builtin_memset(values, 0, count * sizeof(T)); }

  T* along(NodeArray which, int axis) const { return workspace_ + (which * kAxes + axis) * nodes_; }
  T* pairs(PairArray which) const { return along(kNodeArrays, 0) + which * kPairs; }

  // Calls `body` with each pair's knot, and the place of its window.
  template <int L, class Body>
  static OX_INLINE void for_each_pair(const T* knots, Index count, Body body) {
    for (Index j = 0; j < count; ++j) {
      const char* const own = reinterpret_cast<const char*>(knots + j * L);
      OX_UNROLL
      for (int lane = 0; lane < L; ++lane) {
        body(read<int32_t>(own + lane * sizeof(int32_t)),
             j * L * kWindow + Windows<T, L>::place(lane));
      }
    }
  }

  // Padding repeats the last node.
  void pack(NodeArray which, const Matrix& pos, const Csr& perm, Span block) const {
    for (Index i = 0; i < padded(block); ++i) {
      const Index node = perm.column(min(block.begin + i, block.end - 1));
      for (int axis = 0; axis < kAxes; ++axis) along(which, axis)[i] = pos.row<T>(node)[axis];
    }
  }

  void unpack(const Matrix& grad_pos, const Csr& perm, NodeArray which, Span block,
              bool adds) const {
    const T density = args_.density;
    for (Index i = 0; i < block.size(); ++i) {
      T* const to = grad_pos.row<T>(perm.column(block.begin + i)) + head_ * kAxes;
      for (int axis = 0; axis < kAxes; ++axis)
        to[axis] = (adds ? to[axis] : 0) + along(which, axis)[i] * density;
    }
  }

  const AttendRadialArgs& args_;
  const Index nodes_;
  T* const workspace_;
  Index head_ = 0;
  Span targets_{}, sources_{};
};

}  // namespace ox::cpu::OX_ISA
