// The backward pass of a GRU's gates, as plain loops on one thread: see ops/_gru_gates.py.
#include <algorithm>

#include "bindings/call.h"
#include "bindings/functions.h"

namespace ox::bindings {
namespace {

// A row of `driven` or `held` has three parts: for the reset gate, the update gate and the
// candidate. One of `gates` has the first two.
template <class T>
void gru_row(int64_t width, T* __restrict of_reset, T* __restrict of_update,
             T* __restrict of_candidate, T* __restrict of_held_candidate, T* __restrict of_state,
             const T* grad, const T* held, const T* state, const T* gates, const T* candidate) {
  for (int64_t c = 0; c < width; ++c) {
    const T reset = gates[c], update = gates[width + c], of_new = grad[c] * (1 - update);
    of_state[c] = grad[c] * update;
    of_update[c] = of_new * update * (state[c] - candidate[c]);
    of_candidate[c] = of_new * (1 - candidate[c] * candidate[c]);
    of_held_candidate[c] = of_candidate[c] * reset;
    of_reset[c] = of_held_candidate[c] * held[2 * width + c] * (1 - reset);
  }
}

void gru_gates_backward(py::handle of_driven, py::handle of_held, py::handle of_state,
                        py::handle grad, py::handle held, py::handle state, py::handle gates,
                        py::handle candidate) {
  Call call(of_state);
  require(call.on_cpu(), "of_state", "must be on the CPU");
  const Index rows = call.set_layout(of_state, "of_state");
  const int64_t width = call.width();
  const auto read = [&](py::handle tensor, int parts) {
    return call.accumulators(tensor, "a matrix", rows, parts * width);
  };
  const Matrix out[] = {read(of_driven, 3), read(of_held, 3), read(of_state, 1)},
               in[] = {read(grad, 1), read(held, 3), read(state, 1), read(gates, 2),
                       read(candidate, 1)};
  const auto run = [&](auto zero) {
    using T = decltype(zero);
    for (Index i = 0; i < rows; ++i) {
      T *const first = out[0].row<T>(i), *const second = out[1].row<T>(i);
      gru_row<T>(width, first, first + width, first + 2 * width, second + 2 * width,
                 out[2].row<T>(i), in[0].row<T>(i), in[1].row<T>(i), in[2].row<T>(i),
                 in[3].row<T>(i), in[4].row<T>(i));
      std::copy_n(first, 2 * width, second);
    }
  };
  const py::gil_scoped_release unlocked;
  call.dtype() == Dtype::kFloat32 ? run(0.0f) : run(0.0);
}

}  // namespace

void define_gru_gates(py::module_& module) { module.def("gru_gates_backward", gru_gates_backward); }

}  // namespace ox::bindings
