// One call from Python: turns its tensors into checked views, picks the backend, lends scratch.
// Tensors are read through their Python attributes, so the binary needs no libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <vector>

#include "common/kernels.h"

namespace ox::bindings {

namespace py = pybind11;

// Throws ValueError("<name> <complaint>") unless `condition` holds.
void require(bool condition, const char* name, const char* complaint);

Reduce parse_reduce(const std::string& name);

// Which build of the CPU kernels serves host tensors.
const char* cpu_variant();
void set_cpu_variant(const std::string& name);

struct IndexArray {
  Index* data;  // null for None
  Index size;
};

struct IntegerArray {
  void* data;
  Dtype dtype;
  Index size;
};

struct IntegerRows : IntegerArray {
  Index rows;
  int64_t stride;

  void* row(Index i) const { return static_cast<char*>(data) + i * stride * size_of(dtype); }
};

class Call final : public Context {
 public:
  // `out` is freshly allocated by the caller. Every other tensor must be on its device.
  explicit Call(py::handle out);

  bool takes_columns = false;  // Whether a vector may stand for a matrix of one column.

  bool on_cpu() const { return device_index_ < 0; }

  // Fixes the dtype and width that all matrices of this call share, and returns `tensor`'s rows.
  Index set_layout(py::handle tensor, const char* name);
  Dtype set_dtype(py::handle vector, const char* name);  // For a call without matrices.
  Dtype dtype() const { return dtype_; }
  int64_t width() const { return width_; }

  Matrix matrix(py::handle tensor, const char* name, Index rows) const;
  Matrix layout_matrix(py::handle tensor, const char* name, Index rows);  // Also sets the layout.
  Matrix item_matrix(py::handle tensor, const char* name, Index rows) const;  // of int64
  Matrix output_matrix(py::handle tensor, Index rows) const;
  Matrix accumulators(py::handle tensor, const char* name, Index rows, int64_t width) const;
  void* vector(py::handle tensor, const char* name, int64_t size) const;  // of accumulators
  IndexArray indices(py::handle tensor, const char* name) const;
  IntegerArray integers(py::handle tensor, const char* name) const;
  IntegerRows integer_rows(py::handle tensor, const char* name) const;  // A vector is one row.
  // Reads one accumulator for each entry of `csr`. Returns null for None.
  void* per_edge(py::handle tensor, const char* name, const Csr& csr) const;
  // Reads a tuple (ptr or None, index, edge or None).
  Csr csr(const py::tuple& arrays, Index columns) const;
  // Reads such a tuple that names the row of `perm` which holds each node.
  Csr batch(const py::tuple& arrays, const Csr& perm, Index nodes) const;
  // Reads a tuple (ptr, perm, batch) of the sources, followed by those three of the targets.
  AllPairs all_pairs(const py::tuple& arrays, Index sources, Index targets, bool self_pairs) const;
  // Reads a tuple (x, weight or None, best), for Reduce::kTied only.
  Ties ties(const py::tuple& tensors, Reduce reduce, const Csr& csr, bool transposed) const;

  const Kernels& kernels() const;

  template <class Args>
  void run(void (*Kernels::*kernel)(const Args&, Context&), const Args& args) {
    const auto function = kernels().*kernel;
    const py::gil_scoped_release unlocked;
    function(args, *this);
  }

  void* scratch(size_t bytes) override;

 private:
  struct View;
  View view(py::handle tensor, const char* name, size_t dimensions) const;
  void set_layout(const View& matrix, const char* name);
  void require_accumulator(const View& view, const char* name) const;

  py::handle out_;
  int device_index_;
  Dtype dtype_ = Dtype::kOther;
  int64_t width_ = 0;
  // Released once the work is queued: torch reuses a block only on the stream it was taken for.
  std::vector<py::object> scratch_;
};

}  // namespace ox::bindings
