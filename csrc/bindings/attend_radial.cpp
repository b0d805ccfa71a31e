// oversquash_ext._C.attend_radial. Its first four arguments are tuples:
//   settings  (scale, dropout, density)
//   inputs    (query, key, value, source_pos, target_pos, spline, seed or None)
//   results   (out, stats)
//   grads     () going forward, or (grad, then one for each of the first six inputs)
#include "bindings/call.h"
#include "bindings/functions.h"
#include "common/spline.h"

namespace ox::bindings {
namespace {

// Float32 counts the knots exactly up to here.
constexpr int64_t kMaxKnots = 1 << 24;

void attend_radial(const py::tuple& settings, const py::tuple& inputs, const py::tuple& results,
                   const py::tuple& grads, const py::tuple& ends, bool self_pairs) {
  Call call(results[0]);
  AttendRadialArgs args{};
  args.score = Score::kDot;
  args.scale = settings[0].cast<double>();
  args.dropout = settings[1].cast<double>();
  args.density = settings[2].cast<double>();
  require(0 <= args.dropout && args.dropout <= 1, "dropout", "must lie between 0 and 1");
  args.backward = !grads.empty();

  const int64_t heads = call.set_layout(inputs[5], "spline"), coefficients = call.width();
  require(kWindow < coefficients && coefficients <= kMaxKnots + kWindow, "spline",
          "must have from 1 to 2^24 knots");
  args.knots = coefficients - kWindow;
  const Index targets = args.targets = call.set_layout(results[0], "out");
  const Index sources = args.sources = call.set_layout(inputs[2], "value");
  args.dtype = call.dtype();
  require(size_of(args.dtype) > 2, "value", "must be float32 or float64");
  require(0 < heads && heads <= call.width() && call.width() % (heads * kHeadMultiple) == 0,
          "value", "must hold a head for each spline, whose width is a multiple of 8");
  args.heads = heads;
  args.width = call.width() / heads;
  args.pairs = call.all_pairs(ends, sources, targets, self_pairs);

  const auto features = [&](py::handle tensor, const char* name, Index nodes, bool is_output) {
    const Matrix matrix =
        is_output ? call.output_matrix(tensor, nodes) : call.matrix(tensor, name, nodes);
    const uintptr_t stride_bytes = nodes > 1 ? matrix.stride * size_of(args.dtype) : 0;
    require(nodes == 0 || (reinterpret_cast<uintptr_t>(matrix.data) | stride_bytes) % 16 == 0, name,
            "must have rows that start on 16 bytes");
    return matrix;
  };
  const auto packed = [&](py::handle tensor, const char* name, Index rows, int64_t width) {
    const Matrix matrix = call.accumulators(tensor, name, rows, width);
    require(rows <= 1 || matrix.stride == width, name, "must be contiguous");
    return matrix;
  };
  args.query = features(inputs[0], "query", targets, false);
  args.key = features(inputs[1], "key", sources, false);
  args.value = features(inputs[2], "value", sources, false);
  args.source_pos = call.accumulators(inputs[3], "pos", sources, kAxes);
  args.target_pos = call.accumulators(inputs[4], "pos", targets, kAxes);
  args.spline = call.accumulators(inputs[5], "spline", heads, coefficients);
  const IndexArray seed = call.indices(inputs[6], "seed");
  require(seed.size == (args.dropout > 0 ? 2 : 0), "seed",
          "must be two words, given with dropout alone");
  args.seed = seed.size > 0 ? seed.data : nullptr;
  args.out = features(results[0], "out", targets, !args.backward);
  args.stats = packed(results[1], "stats", targets, 2 * heads);
  if (args.backward) {
    args.grad = features(grads[0], "grad", targets, false);
    args.grad_query = features(grads[1], "grad_query", targets, true);
    args.grad_key = features(grads[2], "grad_key", sources, true);
    args.grad_value = features(grads[3], "grad_value", sources, true);
    const auto grad_pos = [&](py::handle tensor, Index nodes) {
      const Matrix matrix = call.accumulators(tensor, "grad_pos", nodes, heads * kAxes);
      require(nodes <= 1 || matrix.stride >= heads * kAxes, "grad_pos", "has overlapping rows");
      return matrix;
    };
    args.grad_source_pos = grad_pos(grads[4], sources);
    args.grad_target_pos = grad_pos(grads[5], targets);
    args.grad_spline = packed(grads[6], "grad_spline", heads, coefficients).data;
  }
  if (targets > 0 && sources > 0) call.run(&Kernels::attend_radial, args);
}

}  // namespace

void define_attend_radial(py::module_& module) { module.def("attend_radial", attend_radial); }

}  // namespace ox::bindings
