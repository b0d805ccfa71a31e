#include "bindings/call.h"

#include <pybind11/gil_safe_call_once.h>

#include <atomic>

#include "cpu/huge_pages.h"
#include "cpu/variants.h"
#ifdef OX_CUDA
#include "cuda/kernels.h"
#endif

namespace ox::bindings {
namespace {

// Python's attribute cache finds only interned names.
py::str interned(const char* name) {
  return py::reinterpret_steal<py::str>(PyUnicode_InternFromString(name));
}

// Looked up once: a call reads some thirty attributes.
struct Torch {
  py::module_ module = py::module_::import("torch");
  py::object tensor = module.attr("Tensor");
  py::object get_num_threads = module.attr("get_num_threads");
  py::object uint8 = module.attr("uint8");
  // In the order of Dtype.
  py::object dtypes[6] = {module.attr("float32"),  module.attr("float64"), module.attr("float16"),
                          module.attr("bfloat16"), module.attr("int32"),   module.attr("int64")};
  py::str data_ptr = interned("data_ptr"), dtype = interned("dtype"),
          get_device = interned("get_device"), is_cpu = interned("is_cpu"),
          is_cuda = interned("is_cuda"), shape = interned("shape"), stride = interned("stride");
};

const Torch& torch() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<Torch> storage;
  return storage.call_once_and_store_result([] { return Torch{}; }).get_stored();
}

const std::vector<cpu::Variant>& variants() {
  static const auto supported = cpu::supported_variants();
  return supported;
}

std::atomic<const cpu::Variant*>& current_variant() {
  static std::atomic<const cpu::Variant*> variant{&variants().back()};
  return variant;
}

// Calls a method, without the bound method and the tuple that pybind11 would build.
py::object call_method(py::handle tensor, const py::str& name) {
  PyObject* const result = PyObject_CallMethodNoArgs(tensor.ptr(), name.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Returns the index of a tensor's CUDA device, or -1 for the CPU.
int device_index_of(py::handle tensor, const char* name) {
  if (!py::isinstance(tensor, torch().tensor)) {
    throw py::type_error(std::string(name) + " must be a tensor");
  }
  if (tensor.attr(torch().is_cpu).cast<bool>()) return -1;
  require(tensor.attr(torch().is_cuda).cast<bool>(), name, "must be on the CPU or a CUDA device");
  return tensor.attr(torch().get_device)().cast<int>();
}

Dtype dtype_of(py::handle tensor) {
  const py::object dtype = tensor.attr(torch().dtype);
  int found = 0;
  while (found < static_cast<int>(Dtype::kOther) && !dtype.is(torch().dtypes[found])) ++found;
  return static_cast<Dtype>(found);
}

}  // namespace

void require(bool condition, const char* name, const char* complaint) {
  if (!condition) throw py::value_error(std::string(name) + " " + complaint);
}

Reduce parse_reduce(const std::string& name) {
  if (name == "sum") return Reduce::kSum;
  if (name == "mean") return Reduce::kMean;
  if (name == "max") return Reduce::kMax;
  if (name == "min") return Reduce::kMin;
  if (name == "tied") return Reduce::kTied;
  throw py::value_error("unknown reduction '" + name + "'");
}

const char* cpu_variant() { return current_variant().load()->name; }

void set_cpu_variant(const std::string& name) {
  std::string choices;
  for (const cpu::Variant& variant : variants()) {
    if (name == variant.name) return current_variant().store(&variant);
    choices += (choices.empty() ? "" : ", ") + std::string(variant.name);
  }
  throw py::value_error("instruction set '" + name + "' is not available; choose from " + choices);
}

struct Call::View {
  void* data;
  Dtype dtype;
  Index rows;
  int64_t width, stride;
};

Call::Call(py::handle out) : out_(out), device_index_(device_index_of(out, "out")) {
  if (on_cpu()) {
    threads = torch().get_num_threads().cast<int>();
  } else {
    device = device_index_;
    // torch.cuda.current_stream() gives the same handle, but builds an object on every call.
    const py::object handle = torch().module.attr("_C").attr("_cuda_getCurrentRawStream")(device);
    stream = reinterpret_cast<void*>(handle.cast<uintptr_t>());
  }
}

Call::View Call::view(py::handle tensor, const char* name, size_t dimensions) const {
  require(device_index_of(tensor, name) == device_index_, name, "is on another device");
  const py::tuple shape = tensor.attr(torch().shape), strides = call_method(tensor, torch().stride);
  const bool is_column = takes_columns && dimensions == 2 && shape.size() == 1;
  require(is_column || shape.size() == dimensions, name, "has the wrong number of dimensions");
  const auto rows = shape[0].cast<int64_t>();
  const auto last = is_column ? 1 : shape[dimensions - 1].cast<int64_t>();
  require(rows <= kMaxCount && last <= kMaxCount, name, "exceeds 2^31 - 2 along one dimension");

  const auto address = call_method(tensor, torch().data_ptr).cast<uintptr_t>();
  const Dtype dtype = dtype_of(tensor);
  require(dtype != Dtype::kOther, name,
          "has an unsupported dtype: use int32 indices, float values");
  if (rows > 0 && last > 0) {
    require(address != 0, name, "has no storage");
    require(address % size_of(dtype) == 0, name, "is not aligned to its element size");
    require(last == 1 || strides[dimensions - 1].cast<int64_t>() == 1, name,
            "must be contiguous in its last dimension");
  }
  return {reinterpret_cast<void*>(address), dtype, static_cast<Index>(rows), last,
          strides[0].cast<int64_t>()};
}

void Call::set_layout(const View& matrix, const char* name) {
  require(matrix.dtype < Dtype::kInt32, name, "must be floating point");
  dtype_ = matrix.dtype;
  width_ = matrix.width;
}

Index Call::set_layout(py::handle tensor, const char* name) {
  const View matrix = view(tensor, name, 2);
  set_layout(matrix, name);
  return matrix.rows;
}

Matrix Call::layout_matrix(py::handle tensor, const char* name, Index rows) {
  const View matrix = view(tensor, name, 2);
  set_layout(matrix, name);
  require(matrix.rows == rows, name, "has the wrong number of rows");
  return {matrix.data, matrix.stride};
}

Matrix Call::item_matrix(py::handle tensor, const char* name, Index rows) const {
  const View matrix = view(tensor, name, 2);
  require(matrix.dtype == Dtype::kInt64, name, "must be int64");
  require(matrix.rows == rows && matrix.width == width_, name, "has the wrong shape");
  require(rows <= 1 || matrix.stride >= width_, name, "has overlapping rows");
  if (on_cpu()) cpu::prefer_huge_pages(matrix.data, rows * width_ * sizeof(int64_t));
  return {matrix.data, matrix.stride};
}

Dtype Call::set_dtype(py::handle vector, const char* name) {
  return dtype_ = view(vector, name, 1).dtype;
}

Matrix Call::matrix(py::handle tensor, const char* name, Index rows) const {
  const View matrix = view(tensor, name, 2);
  require(matrix.dtype == dtype_, name, "has another dtype than the other inputs");
  require(matrix.width == width_, name, "has another width than the other inputs");
  require(matrix.rows == rows, name, "does not have one row for each node of the graph");
  return {matrix.data, matrix.stride};
}

Matrix Call::output_matrix(py::handle tensor, Index rows) const {
  const Matrix out = matrix(tensor, "out", rows);
  require(rows <= 1 || out.stride >= width_, "out", "has overlapping rows");
  if (on_cpu()) cpu::prefer_huge_pages(out.data, rows * width_ * size_of(dtype_));
  return out;
}

Matrix Call::accumulators(py::handle tensor, const char* name, Index rows, int64_t width) const {
  const View matrix = view(tensor, name, 2);
  require_accumulator(matrix, name);
  require(matrix.rows == rows && matrix.width == width, name, "has the wrong shape");
  return {matrix.data, matrix.stride};
}

void* Call::vector(py::handle tensor, const char* name, int64_t size) const {
  const View array = view(tensor, name, 1);
  require_accumulator(array, name);
  require(array.rows == size, name, "has the wrong length");
  return array.data;
}

void Call::require_accumulator(const View& view, const char* name) const {
  require(view.dtype == (dtype_ == Dtype::kFloat64 ? dtype_ : Dtype::kFloat32), name,
          "must be float64 for float64 features, and float32 otherwise");
}

IndexArray Call::indices(py::handle tensor, const char* name) const {
  if (tensor.is_none()) return {nullptr, 0};
  const View array = view(tensor, name, 1);
  require(array.dtype == Dtype::kInt32, name, "must be int32");
  return {static_cast<Index*>(array.data), array.rows};
}

IntegerArray Call::integers(py::handle tensor, const char* name) const {
  const View array = view(tensor, name, 1);
  require(array.dtype >= Dtype::kInt32, name, "must be int32 or int64");
  return {array.data, array.dtype, array.rows};
}

IntegerRows Call::integer_rows(py::handle tensor, const char* name) const {
  if (py::len(tensor.attr(torch().shape)) != 2) return {integers(tensor, name), 1, 0};
  const View matrix = view(tensor, name, 2);
  require(matrix.dtype >= Dtype::kInt32, name, "must be int32 or int64");
  const Index size = matrix.width;
  return {{matrix.data, matrix.dtype, size}, matrix.rows, size > 0 ? matrix.stride : 0};
}

void* Call::per_edge(py::handle tensor, const char* name, const Csr& csr) const {
  if (tensor.is_none()) return nullptr;
  const View array = view(tensor, name, 1);
  require_accumulator(array, name);
  require(array.rows == csr.entries, name, "must have one value for each edge");
  require(csr.edge || csr.entries == 0, name, "needs a graph that numbers its edges");
  return array.data;
}

Csr Call::csr(const py::tuple& arrays, Index columns) const {
  require(arrays.size() == 3 && !arrays[1].is_none(), "the graph", "must be (ptr, index, edge)");
  const IndexArray ptr = indices(arrays[0], "ptr"), index = indices(arrays[1], "index"),
                   edge = indices(arrays[2], "edge");
  require(arrays[0].is_none() || ptr.size > 0, "ptr", "must not be empty");
  require(arrays[2].is_none() || edge.size == index.size, "edge", "must be as long as index");
  const Index rows = ptr.data ? ptr.size - 1 : index.size;
  require(index.size == 0 || (rows > 0 && columns > 0), "the graph", "has edges but no nodes");
  return {ptr.data, index.data, edge.data, rows, columns, index.size};
}

Csr Call::batch(const py::tuple& arrays, const Csr& perm, Index nodes) const {
  const Csr batch = csr(arrays, perm.rows);
  require(!batch.ptr && batch.rows == nodes && perm.entries == nodes, "the graph",
          "does not match the rows of the inputs");
  return batch;
}

AllPairs Call::all_pairs(const py::tuple& arrays, Index sources, Index targets,
                         bool self_pairs) const {
  require(arrays.size() == 6, "the graph", "must be (ptr, perm, batch) for each end");
  const auto node_set = [&](size_t first, Index nodes) {
    const Csr perm = csr(py::make_tuple(arrays[first], arrays[first + 1], py::none()), nodes);
    return NodeSet{perm,
                   batch(py::make_tuple(py::none(), arrays[first + 2], py::none()), perm, nodes)};
  };
  const NodeSet from = node_set(0, sources);
  bool is_same = sources == targets;
  for (size_t i = 0; i < 3; ++i) is_same = is_same && arrays[i].is(arrays[i + 3]);
  const AllPairs pairs{from, is_same ? from : node_set(3, targets), self_pairs};
  require(from.perm.rows == pairs.graphs(), "the graph", "must have as many graphs at each end");
  require(self_pairs || sources == targets, "the graph", "needs one set to leave out self pairs");
  return pairs;
}

Ties Call::ties(const py::tuple& tensors, Reduce reduce, const Csr& csr, bool transposed) const {
  if (reduce != Reduce::kTied) return {};
  require(tensors.size() == 3, "ties", "must be (x, weight, best)");
  require(size_of(dtype_) > 2, "ties", "are compared in float32 or float64 only");
  return {matrix(tensors[0], "tie_x", transposed ? csr.rows : csr.columns),
          matrix(tensors[2], "tie_best", transposed ? csr.columns : csr.rows),
          per_edge(tensors[1], "tie_weight", csr)};
}

const Kernels& Call::kernels() const {
  if (on_cpu()) return *current_variant().load()->kernels;
#ifdef OX_CUDA
  return cuda::kKernels;
#else
  throw std::runtime_error("oversquash-ext was built without CUDA");
#endif
}

void* Call::scratch(size_t bytes) {
  const py::gil_scoped_acquire locked;
  scratch_.push_back(out_.attr("new_empty")(bytes, py::arg("dtype") = torch().uint8));
  void* const data =
      reinterpret_cast<void*>(scratch_.back().attr(torch().data_ptr)().cast<uintptr_t>());
  if (on_cpu()) cpu::prefer_huge_pages(data, bytes);
  return data;
}

}  // namespace ox::bindings
