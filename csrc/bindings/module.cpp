// The functions of oversquash_ext._C. Each writes into tensors that Python allocated.
#include "bindings/call.h"
#include "bindings/functions.h"
#include "cpu/variants.h"
#ifdef OX_CUDA
#include "cuda/kernels.h"
#endif

namespace ox::bindings {
namespace {

void aggregate(py::handle out, py::handle x, py::handle weight, const py::tuple& csr,
               const std::string& reduce, bool transposed, py::handle column_ptr,
               const py::tuple& ties) {
  Call call(out);
  const Index columns = call.set_layout(x, "x");
  AggregateArgs args{};
  args.dtype = call.dtype();
  args.width = call.width();
  args.reduce = parse_reduce(reduce);
  args.csr = call.csr(csr, columns);
  args.x = call.matrix(x, "x", columns);
  args.out = call.output_matrix(out, args.csr.rows);
  args.weight = call.per_edge(weight, "weight", args.csr);
  args.transposed = transposed;
  args.ties = call.ties(ties, args.reduce, args.csr, transposed);
  if (!args.weight && !args.ties.weight) args.csr.edge = nullptr;
  if (transposed && args.reduce == Reduce::kMean && !column_ptr.is_none()) {
    const IndexArray offsets = call.indices(column_ptr, "column_ptr");
    require(offsets.size == columns + 1, "x", "does not have one row for each node of the graph");
    args.column_ptr = offsets.data;
  }
  if (args.width > 0 && args.csr.rows > 0) call.run(&Kernels::aggregate, args);
}

void aggregate_complete(py::handle out, py::handle x, const py::tuple& perm, const py::tuple& batch,
                        const std::string& reduce, bool self_pairs) {
  Call call(out);
  const Index nodes = call.set_layout(x, "x");
  AggregateCompleteArgs args{};
  args.dtype = call.dtype();
  args.width = call.width();
  args.reduce = parse_reduce(reduce);
  require(args.reduce != Reduce::kTied, "reduce", "must be sum, mean, max or min");
  args.perm = call.csr(perm, nodes);
  args.batch = call.batch(batch, args.perm, nodes);
  args.self_pairs = self_pairs;
  args.x = call.matrix(x, "x", nodes);
  args.out = call.output_matrix(out, nodes);
  if (args.width > 0 && nodes > 0) call.run(&Kernels::aggregate_complete, args);
}

void edge_dot(py::handle out, py::handle at_targets, py::handle at_sources, const py::tuple& csr,
              const std::string& reduce, const py::tuple& ties) {
  Call call(out);
  const Index sources = call.set_layout(at_sources, "at_sources");
  EdgeDotArgs args{};
  args.dtype = call.dtype();
  args.width = call.width();
  args.reduce = parse_reduce(reduce);
  require(args.reduce != Reduce::kMax && args.reduce != Reduce::kMin, "reduce",
          "must be sum, mean or tied");
  args.csr = call.csr(csr, sources);
  args.at_targets = call.matrix(at_targets, "at_targets", args.csr.rows);
  args.at_sources = call.matrix(at_sources, "at_sources", sources);
  args.out = call.per_edge(out, "out", args.csr);
  args.ties = call.ties(ties, args.reduce, args.csr, false);
  if (args.width > 0 && args.csr.entries > 0) call.run(&Kernels::edge_dot, args);
}

py::dict build_info() {
  py::list variants;
  for (const cpu::Variant& variant : cpu::supported_variants()) variants.append(variant.name);
  py::dict info;
  info["compiler"] = OX_COMPILER;
  info["instruction_sets"] = variants;
  info["openmp"] = static_cast<bool>(OX_OPENMP);
#ifdef OX_CUDA
  info["cuda"] = cuda::runtime_version();
  info["cuda_architectures"] = OX_CUDA_ARCHITECTURES;
#else
  info["cuda"] = py::none();
  info["cuda_architectures"] = py::none();
#endif
  return info;
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.attr("MAX_COUNT") = kMaxCount;
  module.def("aggregate", aggregate);
  module.def("aggregate_complete", aggregate_complete);
  module.def("edge_dot", edge_dot);
  define_attend_radial(module);
  define_attention(module);
  define_by_group(module);
  define_film_sum(module);
  define_host_edges(module);
  define_index_keys(module);
  define_messages(module);
  define_norm_relu(module);
  define_tree_layer(module);
  module.def("build_info", build_info);
  module.def("instruction_set", cpu_variant);
  module.def("set_instruction_set", set_cpu_variant);
#ifdef OX_CUDA
  module.def("launch_count", cuda::launch_count);
  module.def("set_dry_run", cuda::set_dry_run);
#endif
}

}  // namespace ox::bindings
