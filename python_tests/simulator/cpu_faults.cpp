// Runs a CPU kernel on faulty memory, to show that the sanitizers watch each instruction set.
// Takes the set and the fault from the command line.
#include <string>
#include <vector>

#include "cpu/variants.h"

struct NoScratch : ox::Context {
  void* scratch(size_t) override { return nullptr; }
};

int main(int, char** arguments) {
  const std::string instruction_set = arguments[1], fault = arguments[2];
  constexpr int kWidth = 64;
  std::vector<float> x(kWidth - (fault == "short_input")), out(kWidth);
  std::vector<char> zeros(2 * sizeof(ox::Index));

  ox::AggregateArgs args{};
  args.dtype = ox::Dtype::kFloat32;
  args.width = kWidth;
  args.csr.index = reinterpret_cast<ox::Index*>(zeros.data() + (fault == "odd_address"));
  args.csr.rows = args.csr.columns = args.csr.entries = 1;
  args.x = {x.data(), kWidth};
  args.out = {out.data(), kWidth};
  for (const ox::cpu::Variant& variant : ox::cpu::supported_variants()) {
    if (variant.name != instruction_set) continue;
    NoScratch context;
    variant.kernels->aggregate(args, context);
    return 0;
  }
  return 1;
}
