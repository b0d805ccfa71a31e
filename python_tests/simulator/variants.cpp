// Replaces csrc/cpu/variants.cpp: host tensors go to the CUDA launchers, and the "instruction sets"
// are the orders in which simulated threads run.
#include "cpu/variants.h"

#include <cuda_runtime.h>

#include "cuda/kernels.h"

namespace ox::cpu {
namespace {

using simulator::Order;

template <Order order, auto kernel, class Args>
void in_order(const Args& args, Context& context) {
  simulator::order = order;
  kernel(args, context);
}

template <Order order>
constexpr Kernels kSimulated{
    in_order<order, cuda::aggregate>,
    in_order<order, cuda::aggregate_complete>,
    in_order<order, cuda::edge_dot>,
    in_order<order, cuda::film_sum>,
    in_order<order, cuda::messages>,
    in_order<order, cuda::attend_edges>,
    in_order<order, cuda::attend_pairs>,
    in_order<order, cuda::attend_radial>,
    in_order<order, cuda::attend_sorted>,
    nullptr,
    in_order<order, cuda::add_self_loops>,
    in_order<order, cuda::check_batch>,
    in_order<order, cuda::sort_keys>,
    nullptr,
    nullptr,
    in_order<order, cuda::summarize_groups>,
    in_order<order, cuda::spread_groups>,
};

}  // namespace

std::vector<Variant> supported_variants() {
  return {{"forward", &kSimulated<Order::kForward>},
          {"reverse", &kSimulated<Order::kReverse>},
          {"random", &kSimulated<Order::kRandom>}};
}

}  // namespace ox::cpu
