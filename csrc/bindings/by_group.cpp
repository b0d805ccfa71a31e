// The functions that reduce items by group, and hand each item something of its group.
#include <algorithm>
#include <memory>
#include <numeric>

#include "bindings/call.h"
#include "bindings/functions.h"
#include "cpu/counting_sort.h"

namespace ox::bindings {
namespace {

// Items sorted into groups on the CPU. On a small input, three tensors for these arrays would take
// longer to allocate and to read than the kernels do to run.
struct HostGroups {
  Index size = 0, items = 0;
  std::unique_ptr<Index[]> ptr, perm, group_of;

  explicit HostGroups(Index count)
      : items(count), perm(new Index[count]), group_of(new Index[count]) {}

  // Returns false for an index out of range. A negative `bound` asks for the least that fits.
  bool sort(const IntegerArray& index, int64_t bound, Context& context) {
    if (index.size != items) return false;
    const auto [low, high] =
        cpu::narrow_keys(index.dtype, index.data, group_of.get(), items, context.threads);
    if (low < 0 || high >= (bound < 0 ? kMaxCount : bound) || bound >= kMaxCount) return false;
    size = static_cast<Index>(bound < 0 ? high + 1 : bound);
    ptr.reset(new Index[size + 1]);
    cpu::counting_sort({items, size, group_of.get(), nullptr, ptr.get(), perm.get(), nullptr},
                       context);
    return true;
  }

  // Returns false unless the offsets climb from 0 to `items`.
  bool cut(const IntegerArray& offsets, Context& context) {
    if (offsets.size == 0) return false;
    size = offsets.size - 1;
    ptr.reset(new Index[offsets.size]);
    const auto [low, high] =
        cpu::narrow_keys(offsets.dtype, offsets.data, ptr.get(), offsets.size, context.threads);
    if (low != 0 || high != items || !std::is_sorted(&ptr[0], &ptr[size] + 1)) return false;
    // Marks where each group starts, and carries that on, with no branch for a group's length.
    std::fill_n(group_of.get(), items, 0);
    for (Index group = 0; group < size && ptr[group] < items; ++group) group_of[ptr[group]] = group;
    for (Index item = 0, group = 0; item < items; ++item) {
      group_of[item] = group = max(group, group_of[item]);
    }
    std::iota(perm.get(), perm.get() + items, 0);
    return true;
  }
};

// Groups `items` by a 1-D index, or by offsets. Returns None for any that Python must look into.
// A negative `items` or `size` is read from the index.
py::object host_groups(py::handle index, bool is_offsets, int64_t items, int64_t size) {
  Call call(index);
  require(call.on_cpu(), "index", "must be on the CPU");
  const IntegerArray keys = call.integers(index, "index");
  if (items < 0 && is_offsets && keys.size > 0) {
    const Index last = keys.size - 1;
    items = keys.dtype == Dtype::kInt64 ? static_cast<int64_t*>(keys.data)[last]
                                        : static_cast<int32_t*>(keys.data)[last];
  }
  if (items < 0 || items > kMaxCount) return py::none();
  HostGroups groups(static_cast<Index>(items));
  const bool is_sound = [&] {
    const py::gil_scoped_release unlocked;
    return is_offsets ? groups.cut(keys, call) : groups.sort(keys, size, call);
  }();
  return is_sound ? py::cast(std::move(groups)) : py::none();
}

// The items of each group, and the group of each item.
struct Groups {
  Csr members, group_of;

  // Reads a HostGroups, or a tuple (ptr, perm, group_of).
  Groups(const Call& call, py::handle given) {
    if (py::isinstance<py::tuple>(given)) {
      const auto arrays = given.cast<py::tuple>();
      require(arrays.size() == 3 && !arrays[0].is_none(), "groups", "must be three arrays");
      const Index items = call.indices(arrays[1], "perm").size;
      members = call.csr(py::make_tuple(arrays[0], arrays[1], py::none()), items);
      group_of = call.batch(py::make_tuple(py::none(), arrays[2], py::none()), members, items);
      return;
    }
    require(call.on_cpu(), "groups", "are on another device");
    const auto& own = given.cast<const HostGroups&>();
    members = {own.ptr.get(), own.perm.get(), nullptr, own.size, own.items, own.items};
    group_of = {nullptr, own.group_of.get(), nullptr, own.items, own.size, own.items};
  }
};

void copy_groups(const HostGroups& groups, py::handle group_of) {
  const Call call(group_of);
  const IndexArray to = call.indices(group_of, "group_of");
  require(call.on_cpu() && to.size == groups.items, "group_of", "does not fit the groups");
  std::copy_n(groups.group_of.get(), groups.items, to.data);
}

// Sums or averages the items of each group. Transposed, each item gets its share of its group.
void sum_groups(py::handle out, py::handle x, py::handle given, bool is_mean, bool transposed) {
  Call call(out);
  call.takes_columns = true;
  const Groups groups(call, given);
  AggregateArgs args{};
  args.csr = transposed ? groups.group_of : groups.members;
  args.x = call.layout_matrix(x, "x", args.csr.columns);
  args.dtype = call.dtype();
  args.width = call.width();
  args.reduce = is_mean ? Reduce::kMean : Reduce::kSum;
  args.out = call.output_matrix(out, args.csr.rows);
  args.transposed = transposed;
  if (is_mean && transposed) args.column_ptr = groups.members.ptr;
  if (args.width > 0 && args.csr.rows > 0) call.run(&Kernels::aggregate, args);
}

// Returns the enumerator at the place of `name`.
template <class Enum>
Enum named(const std::string& name, std::initializer_list<const char*> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  require(found != names.end(), name.c_str(), "is no kind that this kernel knows");
  return static_cast<Enum>(found - names.begin());
}

void summarize_groups(py::handle out, py::handle second, py::handle x, py::handle given,
                      const std::string& summary, double limit, bool keeps_limit) {
  Call call(out);
  call.takes_columns = true;
  SummarizeArgs args{};
  args.summary =
      named<Summary>(summary, {"max", "min", "softmax", "logsumexp", "moments", "factors"});
  args.csr = Groups(call, given).members;
  args.x = call.layout_matrix(x, "x", args.csr.columns);
  require(size_of(call.dtype()) > 2, "x", "must be float32 or float64");
  args.dtype = call.dtype();
  args.width = call.width();
  args.limit = limit;
  args.keeps_limit = keeps_limit;
  const Index rows = args.csr.rows;
  args.out = call.output_matrix(out, rows);
  args.second = args.summary <= Summary::kMin ? call.item_matrix(second, "second", rows)
                                              : call.output_matrix(second, rows);
  if (args.width > 0 && rows > 0) call.run(&Kernels::summarize_groups, args);
}

void spread_groups(py::handle out, py::handle first, py::handle second, py::handle x, py::handle y,
                   py::handle given, const std::string& spread) {
  Call call(out);
  call.takes_columns = true;
  SpreadArgs args{};
  args.spread = named<Spread>(spread, {"to_winner", "scaled", "shifted", "other_factors",
                                       "exp_plus", "exp_times", "exp_of_numbers"});
  args.group_of = Groups(call, given).group_of;
  const Index items = args.group_of.rows, size = args.group_of.columns;
  args.first = call.layout_matrix(first, "first", size);
  require(size_of(call.dtype()) > 2, "first", "must be float32 or float64");
  args.dtype = call.dtype();
  args.width = call.width();
  if (args.spread == Spread::kToWinner) {
    args.second = call.item_matrix(second, "second", size);
  } else {
    args.second = call.matrix(second, "second", size);
    args.x = call.matrix(x, "x", items);
    if (!y.is_none()) args.y = call.matrix(y, "y", items);
  }
  args.out = call.output_matrix(out, items);
  if (args.width > 0 && items > 0) call.run(&Kernels::spread_groups, args);
}

}  // namespace

void define_by_group(py::module_& module) {
  py::class_<HostGroups>(module, "HostGroups", py::module_local())
      .def_readonly("size", &HostGroups::size)
      .def_readonly("items", &HostGroups::items)
      .def("copy_to", copy_groups);
  module.def("host_groups", host_groups);
  module.def("sum_groups", sum_groups);
  module.def("summarize_groups", summarize_groups);
  module.def("spread_groups", spread_groups);
}

}  // namespace ox::bindings
