// Two kinds of message over a HostEdges, as plain loops on one thread: see ops/_host_messages.py.
// They take the edges in their given order, and each function's results come first.
#include <algorithm>
#include <array>
#include <tuple>

#include "bindings/functions.h"
#include "bindings/host_edges.h"

namespace ox::bindings {
namespace {

// What a matrix has a row for.
enum At { kSource, kTarget, kEdge };

// Zeroes the first `sums` matrices, and calls `body(width, row...)` for each edge, with that edge's
// row of each matrix.
template <At... kAt, class Body>
void for_each_edge(const HostEdges& edges, const py::args& tensors, size_t sums, Body body) {
  constexpr std::array<At, sizeof...(kAt)> at{kAt...};
  require(tensors.size() == at.size(), "the call", "has the wrong number of matrices");
  Call call(PyTuple_GET_ITEM(tensors.ptr(), 0));
  call.set_layout(tensors[0], "out");
  require(call.on_cpu() && size_of(call.dtype()) > 2, "out", "must be float32 or float64 on a CPU");
  const Csr csr = edges.csr_by(1);
  const Index rows[] = {csr.columns, csr.rows, csr.entries};
  std::array<Matrix, at.size()> matrices;
  for (size_t i = 0; i < at.size(); ++i) matrices[i] = call.matrix(tensors[i], "x", rows[at[i]]);

  const int64_t width = call.width();
  const auto run = [&](auto zero) {
    using T = decltype(zero);
    for (size_t i = 0; i < sums; ++i) {
      for (Index row = 0; row < rows[at[i]]; ++row) {
        std::fill_n(matrices[i].template row<T>(row), width, zero);
      }
    }
    for (Index edge = 0; edge < csr.entries; ++edge) {
      const Index place[] = {edges.row(0)[edge], edges.row(1)[edge], edge};
      std::array<T*, at.size()> own;
      for (size_t i = 0; i < at.size(); ++i) own[i] = matrices[i].template row<T>(place[at[i]]);
      std::apply([&](auto*... row) { body(width, row...); }, own);
    }
  };
  const py::gil_scoped_release unlocked;
  call.dtype() == Dtype::kFloat32 ? run(0.0f) : run(0.0);
}

void relu_sum(const HostEdges& edges, const py::args& matrices) {
  for_each_edge<kTarget, kEdge, kSource, kEdge>(
      edges, matrices, 1, [](int64_t width, auto* out, auto* message, auto* x, auto* features) {
        for (int64_t c = 0; c < width; ++c) {
          const auto sum = x[c] + features[c];
          message[c] = sum < 0 ? 0 : sum;  // A NaN stays.
        }
        for (int64_t c = 0; c < width; ++c) out[c] += message[c];
      });
}

void relu_sum_backward(const HostEdges& edges, const py::args& matrices) {
  for_each_edge<kSource, kEdge, kTarget, kEdge>(
      edges, matrices, 1, [](int64_t width, auto* of_x, auto* of_edge, auto* grad, auto* message) {
        for (int64_t c = 0; c < width; ++c) {
          const auto given = grad[c];
          of_edge[c] = message[c] <= 0 ? 0 : given;
        }
        for (int64_t c = 0; c < width; ++c) of_x[c] += of_edge[c];
      });
}

void add_ends(const HostEdges& edges, const py::args& matrices) {
  for_each_edge<kEdge, kTarget, kSource>(edges, matrices, 0,
                                         [](int64_t width, auto* out, auto* key, auto* query) {
                                           for (int64_t c = 0; c < width; ++c)
                                             out[c] = key[c] + query[c];
                                         });
}

void product_sum(const HostEdges& edges, const py::args& matrices) {
  for_each_edge<kTarget, kEdge, kSource>(edges, matrices, 1,
                                         [](int64_t width, auto* out, auto* gate, auto* value) {
                                           for (int64_t c = 0; c < width; ++c)
                                             out[c] += gate[c] * value[c];
                                         });
}

void gated_sum_backward(const HostEdges& edges, const py::args& matrices) {
  const auto body = [](int64_t width, auto* __restrict of_key, auto* __restrict of_query,
                       auto* __restrict of_value, auto* grad, auto* gate, auto* value) {
    for (int64_t c = 0; c < width; ++c) {
      const auto gated = grad[c] * gate[c], of_score = gated * value[c] * (1 - gate[c]);
      of_key[c] += of_score;
      of_query[c] += of_score;
      of_value[c] += gated;
    }
  };
  for_each_edge<kTarget, kSource, kSource, kTarget, kEdge, kSource>(edges, matrices, 3, body);
}

}  // namespace

void define_host_messages(py::module_& module) {
  module.def("relu_sum", relu_sum);
  module.def("relu_sum_backward", relu_sum_backward);
  module.def("add_ends", add_ends);
  module.def("product_sum", product_sum);
  module.def("gated_sum_backward", gated_sum_backward);
}

}  // namespace ox::bindings
