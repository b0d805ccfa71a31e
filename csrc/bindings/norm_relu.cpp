#include "bindings/call.h"
#include "bindings/functions.h"

namespace ox::bindings {
namespace {

NormReluArgs shared_args(Call& call, py::handle x, py::handle counts, py::handle weight,
                         py::handle statistics) {
  require(call.kernels().norm_relu, "x", "must be on the CPU");
  NormReluArgs args{};
  args.rows = call.set_layout(x, "x");
  require(size_of(call.dtype()) > 2, "x", "must be float32 or float64");
  require(args.rows > 0 && call.width() > 0, "x", "must not be empty");
  args.dtype = call.dtype();
  args.width = call.width();
  args.x = call.matrix(x, "x", args.rows);
  if (!counts.is_none()) args.counts = call.vector(counts, "counts", args.rows);
  args.weight = call.vector(weight, "weight", args.width);
  args.statistics = call.accumulators(statistics, "statistics", 2, args.width);
  return args;
}

void norm_relu(py::handle out, py::handle statistics, py::handle x, py::handle counts,
               py::handle offset, py::handle weight, py::handle bias, py::handle running_mean,
               py::handle running_var, double momentum, double eps) {
  Call call(out);
  NormReluArgs args = shared_args(call, x, counts, weight, statistics);
  args.out = call.output_matrix(out, args.rows);
  args.offset = call.vector(offset, "offset", args.width);
  args.bias = call.vector(bias, "bias", args.width);
  args.running_mean = call.vector(running_mean, "running_mean", args.width);
  args.running_var = call.vector(running_var, "running_var", args.width);
  args.momentum = momentum;
  args.eps = eps;
  call.run(&Kernels::norm_relu, args);
}

void norm_relu_backward(py::handle grad_x, py::handle grad_weight, py::handle grad_bias,
                        py::handle grad, py::handle out, py::handle statistics, py::handle x,
                        py::handle counts, py::handle weight) {
  Call call(grad_x);
  NormReluArgs args = shared_args(call, x, counts, weight, statistics);
  args.backward = true;
  args.out = call.matrix(out, "out", args.rows);
  args.grad = call.matrix(grad, "grad", args.rows);
  args.grad_x = call.output_matrix(grad_x, args.rows);
  args.grad_weight = call.vector(grad_weight, "grad_weight", args.width);
  args.grad_bias = call.vector(grad_bias, "grad_bias", args.width);
  call.run(&Kernels::norm_relu, args);
}

}  // namespace

void define_norm_relu(py::module_& module) {
  module.def("norm_relu", norm_relu);
  module.def("norm_relu_backward", norm_relu_backward);
}

}  // namespace ox::bindings
