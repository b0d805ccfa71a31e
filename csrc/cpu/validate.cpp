#include "cpu/validate.h"

#include <stdexcept>
#include <string>

namespace ox::cpu {

void reject_graph(const char* fault) {
  throw std::invalid_argument(std::string("the graph's arrays are corrupt: ") + fault);
}

}  // namespace ox::cpu
