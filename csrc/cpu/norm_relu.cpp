#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace ox::cpu::OX_ISA {
namespace {

// The rows in a split. Splits are summed in a fixed order, so results do not depend on the threads.
constexpr Index kSplitRows = 64;

template <class T, int N>
struct Lanes {
  using V = Vector<T, N>;
  int64_t channel;

  OX_INLINE V operator()(const T* row) const { return read<V>(row + channel); }
  OX_INLINE V operator()(const Matrix& matrix, Index row) const {
    return (*this)(matrix.row<T>(row));
  }
  OX_INLINE void store(T* row, V value) const { write(row + channel, value); }
};

template <class T>
class Batch {
 public:
  Batch(const NormReluArgs& args, Context& context)
      : args_(args),
        splits_(ceil_div(args.rows, kSplitRows)),
        threads_(threads_for(args.rows * args.width, context.threads)) {
    // Two rows for each split's sums, two for their totals, then three for `factor`.
    const int64_t rows = 2 * int64_t{splits_} + 5;
    scratch_ = {context.scratch(rows * args.width * sizeof(T)), args.width};
    for (Index row = 0; row < args.rows; ++row) nodes_ += count(row);
    nodes_ = max(nodes_, 1.0);
  }

  void forward() const {
    T *mean = args_.statistics.row<T>(0), *inverse = args_.statistics.row<T>(1), *scale = factor(0);
    sum_rows(
        [=, *this](auto at, Index row, auto& sum, auto&) { sum += count(row) * at(args_.x, row); });
    for (int64_t c = 0; c < args_.width; ++c) mean[c] = total(0)[c] / nodes_;
    sum_rows([=, *this](auto at, Index row, auto& sum, auto&) {
      const auto centred = at(args_.x, row) - at(mean);
      sum += count(row) * centred * centred;
    });
    T *running_mean = vector(args_.running_mean), *running_var = vector(args_.running_var);
    for (int64_t c = 0; c < args_.width; ++c) {
      const double squares = total(0)[c], unbiased = squares / max(nodes_ - 1, 1.0);
      inverse[c] = 1 / __builtin_sqrt(squares / nodes_ + args_.eps);
      scale[c] = vector(args_.weight)[c] * inverse[c];
      running_mean[c] += args_.momentum * (mean[c] + vector(args_.offset)[c] - running_mean[c]);
      running_var[c] += args_.momentum * (unbiased - running_var[c]);
    }
    for_each_tile([=, *this](auto at, Index, Span rows) {
      const auto centre = at(mean), times = at(scale), plus = at(vector(args_.bias));
      for (Index row = rows.begin; row < rows.end; ++row) {
        const auto y = (at(args_.x, row) - centre) * times + plus;
        at.store(args_.out.row<T>(row), y < 0 ? decltype(y){} : y);  // NaN passes.
      }
    });
  }

  void backward() const {
    const T *mean = args_.statistics.row<T>(0), *inverse = args_.statistics.row<T>(1);
    const auto passed = [=, *this](auto at, Index row) {
      const auto grad = at(args_.grad, row);
      return at(args_.out, row) <= 0 ? decltype(grad){} : grad;
    };
    sum_rows([=, *this](auto at, Index row, auto& grad_bias, auto& grad_scale) {
      const auto grad = passed(at, row);
      grad_bias += grad;
      grad_scale += grad * (at(args_.x, row) - at(mean));
    });
    // Through the statistics, each row gets its share of the whole batch's gradient.
    T *scale = factor(0), *through_mean = factor(1), *through_variance = factor(2);
    for (int64_t c = 0; c < args_.width; ++c) {
      vector(args_.grad_bias)[c] = total(0)[c];
      vector(args_.grad_weight)[c] = total(1)[c] * inverse[c];
      scale[c] = vector(args_.weight)[c] * inverse[c];
      through_mean[c] = scale[c] * total(0)[c] / nodes_;
      through_variance[c] = scale[c] * total(1)[c] * inverse[c] * inverse[c] / nodes_;
    }
    for_each_tile([=, *this](auto at, Index, Span rows) {
      const auto centre = at(mean), times = at(scale);
      const auto constant = at(through_mean), slope = at(through_variance);
      for (Index row = rows.begin; row < rows.end; ++row) {
        const auto shared = constant + slope * (at(args_.x, row) - centre);
        at.store(args_.grad_x.row<T>(row), times * passed(at, row) - count(row) * shared);
      }
    });
  }

 private:
  static T* vector(void* data) { return static_cast<T*>(data); }
  T count(Index row) const { return args_.counts ? vector(args_.counts)[row] : T{1}; }
  T* total(Index which) const { return scratch_.row<T>(2 * splits_ + which); }
  T* factor(Index which) const { return scratch_.row<T>(2 * splits_ + 2 + which); }

  template <int N, class Body>
  OX_INLINE void tiles_from(int64_t channel, Index split, const Body& body) const {
    const Span rows{split * kSplitRows, min((split + 1) * kSplitRows, args_.rows)};
    for (; channel + N <= args_.width; channel += N) body(Lanes<T, N>{channel}, split, rows);
    if constexpr (N > 1) tiles_from<1>(channel, split, body);
  }

  template <class Body>
  void for_each_tile(const Body& shared) const {
    const int64_t tasks = tasks_for(threads_);
    parallel_for(tasks, threads_, [&](int64_t task) {
      const Body body = shared;  // A private copy, which no store can alias.
      const Span splits = share(splits_, task, tasks);
      for (Index split = splits.begin; split < splits.end; ++split) {
        tiles_from<kVectorBytes / sizeof(T)>(0, split, body);
      }
    });
  }

  // `add` adds a row into two sums, which end in `total`.
  template <class Add>
  void sum_rows(const Add& add) const {
    for_each_tile([=, *this](auto at, Index split, Span rows) {
      typename decltype(at)::V first{}, second{};
      for (Index row = rows.begin; row < rows.end; ++row) add(at, row, first, second);
      at.store(scratch_.row<T>(2 * split), first);
      at.store(scratch_.row<T>(2 * split + 1), second);
    });
    for (int64_t c = 0; c < 2 * args_.width; ++c) {
      double sum = 0;
      for (Index split = 0; split < splits_; ++split) sum += scratch_.row<T>(2 * split)[c];
      total(0)[c] = sum;
    }
  }

  const NormReluArgs args_;
  const Index splits_;
  const int threads_;
  Matrix scratch_;
  double nodes_ = 0;
};

template <class T>
void run_as(const NormReluArgs& args, Context& context) {
  const Batch<T> batch(args, context);
  args.backward ? batch.backward() : batch.forward();
}

}  // namespace

void norm_relu(const NormReluArgs& args, Context& context) {
  args.dtype == Dtype::kFloat64 ? run_as<double>(args, context) : run_as<float>(args, context);
}

}  // namespace ox::cpu::OX_ISA
