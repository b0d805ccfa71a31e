// Building a graph takes one pass over its keys before torch sorts them, and one after. Keys that
// come sorted, as a batch does, need no sort at all.
#include "cuda/kernels.h"
#include "cuda/team.cuh"

namespace ox::cuda {
namespace {

struct Findings {
  int64_t low, high, descents, squares;

  __device__ void merge(const Findings& other) {
    low = lesser(low, other.low);
    high = greater(high, other.high);
    descents += other.descents;
    squares += other.squares;
  }
};

// How many sorted keys up to `last` equal it. Galloping keeps short runs cheap.
template <class Key>
__device__ __forceinline__ int64_t run_ending_at(const Key* keys, int64_t last) {
  int64_t known = 0, step = 1;
  const auto reaches = [&](int64_t back) {
    return back <= last && keys[last - back] == keys[last];
  };
  for (; reaches(known + step); step *= 2) known += step;
  for (step /= 2; step > 0; step /= 2) known += reaches(known + step) ? step : 0;
  return known + 1;
}

template <class Key>
__global__ void __launch_bounds__(kBlock) survey(const SurveyKeysArgs args) {
  const Key* const keys = static_cast<const Key*>(args.keys);
  Findings found{keys[0], keys[0], 0, 0};
  for (int64_t i = blockIdx.x * kBlock + threadIdx.x; i < args.count; i += args.parts * kBlock) {
    const bool is_last = i + 1 == args.count;
    const Key key = keys[i], next = keys[i + !is_last];
    args.copy[i] = static_cast<Index>(key);
    const bool ends_run = args.counts_squares && found.descents == 0 && (is_last || key < next);
    const int64_t run = ends_run ? run_ending_at(keys, i) : 0;
    found.merge({key, key, next < key, run * run});
  }
  merge_team(found, threadIdx.x, kBlock, 0);
  if (threadIdx.x == 0) reinterpret_cast<Findings*>(args.findings)[blockIdx.x] = found;
}

__global__ void __launch_bounds__(kBlock) place(const PlaceKeysArgs args) {
  const Index i = blockIdx.x * kBlock + threadIdx.x;
  if (i < args.count) {
    const Index from =
        args.permutation ? lesser(static_cast<Index>(args.permutation[i]), args.count - 1) : i;
    args.order[i] = from;
    if (args.payload) args.sorted_payload[i] = args.payload[from];
  }
  if (i > args.buckets) return;
  Index low = 0;
  for (Index high = args.count; low < high;) {
    const Index middle = (low + high) / 2;
    if (args.keys[middle] < i) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  args.ptr[i] = low;
}

}  // namespace

void survey_keys(const SurveyKeysArgs& args, Context& context) {
  launch(context, args.dtype == Dtype::kInt64 ? survey<int64_t> : survey<int32_t>, args.parts,
         kBlock * sizeof(Findings), args);
}

void place_keys(const PlaceKeysArgs& args, Context& context) {
  launch(context, place, ceil_div<int64_t>(greater(args.count, args.buckets + 1), kBlock), 0, args);
}

}  // namespace ox::cuda
