#include "cpu/heads.h"
#include "cpu/kernels.h"

namespace ox::cpu::OX_ISA {
namespace {

// The rows in a split. Splits are summed in a fixed order, so results do not depend on the threads.
constexpr Index kSplitRows = 64;
// The products on either side use every thread, so one thread alone would fetch the others' rows.
constexpr int64_t kWorkPerElement = 4;

template <class T, int N>
struct Lanes {
  using V = Vector<T, N>;
  int64_t channel;

  OX_INLINE V operator()(const T* row) const { return read<V>(row + channel); }
  OX_INLINE V operator()(const Matrix& matrix, Index row) const {
    return (*this)(matrix.row<T>(row));
  }
  OX_INLINE void store(T* row, V value) const { write(row + channel, value); }
  OX_INLINE void add(T* row, V value) const { store(row, (*this)(row) + value); }
};

template <class T>
class Batch {
 public:
  Batch(const NormReluArgs& args, Context& context)
      : args_(args),
        splits_(ceil_div(args.rows, kSplitRows)),
        threads_(threads_for(kWorkPerElement * args.rows * args.width, context.threads)) {
    // Two rows for each split's sums, two for their totals, then three for `factor`.
    const int64_t rows = 2 * int64_t{splits_} + 5;
    scratch_ = {context.scratch(rows * args.width * sizeof(T)), args.width};
    if (!args.counts) nodes_ = args.rows;
    for (Index row = 0; args.counts && row < args.rows; ++row) nodes_ += count(row);
    nodes_ = max(nodes_, 1.0);
  }

  void forward() const {
    T *mean = args_.statistics.row<T>(0), *inverse = args_.statistics.row<T>(1), *scale = factor(0);
    sum_rows([=, *this](auto at, Index row, T count, T* sum, T*) {
      at.add(sum, count * at(args_.x, row));
    });
    for (int64_t c = 0; c < args_.width; ++c) mean[c] = total(0)[c] / nodes_;
    sum_rows([=, *this](auto at, Index row, T count, T* sum, T*) {
      const auto centred = at(args_.x, row) - at(mean);
      at.add(sum, count * centred * centred);
    });
    T *running_mean = vector(args_.running_mean), *running_var = vector(args_.running_var);
    for (int64_t c = 0; c < args_.width; ++c) {
      const double squares = total(0)[c], unbiased = squares / max(nodes_ - 1, 1.0);
      inverse[c] = 1 / __builtin_sqrt(squares / nodes_ + args_.eps);
      scale[c] = vector(args_.weight)[c] * inverse[c];
      running_mean[c] += args_.momentum * (mean[c] + vector(args_.offset)[c] - running_mean[c]);
      running_var[c] += args_.momentum * (unbiased - running_var[c]);
    }
    for_each_vector([=, *this](auto at, Index row, T) {
      const auto y = (at(args_.x, row) - at(mean)) * at(scale) + at(vector(args_.bias));
      at.store(args_.out.row<T>(row), y < 0 ? decltype(y){} : y);  // NaN passes.
    });
  }

  void backward() const {
    const T *mean = args_.statistics.row<T>(0), *inverse = args_.statistics.row<T>(1);
    const auto passed = [=, *this](auto at, Index row) {
      const auto grad = at(args_.grad, row);
      return at(args_.out, row) <= 0 ? decltype(grad){} : grad;
    };
    sum_rows([=, *this](auto at, Index row, T, T* grad_bias, T* grad_scale) {
      const auto grad = passed(at, row);
      at.add(grad_bias, grad);
      at.add(grad_scale, grad * (at(args_.x, row) - at(mean)));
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
    for_each_vector([=, *this](auto at, Index row, T count) {
      const auto shared = at(through_mean) + at(through_variance) * (at(args_.x, row) - at(mean));
      at.store(args_.grad_x.row<T>(row), at(scale) * passed(at, row) - count * shared);
    });
  }

 private:
  static T* vector(void* data) { return static_cast<T*>(data); }
  T count(Index row) const { return args_.counts ? vector(args_.counts)[row] : T{1}; }
  T* total(Index which) const { return scratch_.row<T>(2 * splits_ + which); }
  T* factor(Index which) const { return scratch_.row<T>(2 * splits_ + 2 + which); }

  // Calls `body(lanes, row, count)` along each row. One thread takes all rows of a split, in order.
  template <class Body>
  void for_each_vector(const Body& shared) const {
    constexpr int kLanes = kVectorBytes / sizeof(T);
    const int64_t tasks = tasks_for(threads_);
    parallel_for(tasks, threads_, [&](int64_t task) {
      const Body body = shared;  // A private copy, which no store can alias.
      const Span splits = share(splits_, task, tasks);
      const int64_t width = args_.width;
      const Index end = min(splits.end * kSplitRows, args_.rows);
      for (Index row = splits.begin * kSplitRows; row < end; ++row) {
        const T nodes = count(row);
        int64_t c = 0;
        for (; c + kLanes <= width; c += kLanes) body(Lanes<T, kLanes>{c}, row, nodes);
        for (; c < width; ++c) body(Lanes<T, 1>{c}, row, nodes);
      }
    });
  }

  // `add` adds a row into two sums, which end in `total`.
  template <class Add>
  void sum_rows(const Add& add) const {
    __builtin_memset(scratch_.data, 0, 2 * size_t{splits_} * args_.width * sizeof(T));
    for_each_vector([add, sums = scratch_](auto at, Index row, T count) {
      T* const first = sums.row<T>(row / kSplitRows * 2);
      add(at, row, count, first, first + sums.stride);
    });
    const Matrix both{scratch_.data, 2 * args_.width};
    OX_ISA::sum_rows(total(0), both.stride, both, splits_);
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
