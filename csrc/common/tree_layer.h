// One whole layer of the Tree-NeighborsMatch network, at the paper's width.
#pragma once

#include "common/kernels.h"

namespace ox {

constexpr int kTreeWidth = 32, kTreeHeads = 4;
constexpr int kTreeSources = 3;  // A row's own earlier row, and up to two children.

enum class TreeType { kGcn, kGat, kGin, kGgnn };

// The parameters are the rows of one matrix, with each linear map as torch.nn.Linear stores it:
//   kGcn    the map and its bias, then LayerNorm's weight and bias
//   kGat    the map, the source's and the target's attention vectors, the bias, then LayerNorm's
//   kGin    twice a map, its bias, and BatchNorm's weight and bias, then LayerNorm's
//   kGgnn   the GRU cell's three maps of the sum, its three of the state, and their six biases
constexpr Index parameter_rows(TreeType type) {
  constexpr Index kRows[] = {kTreeWidth + 3, kTreeWidth + 5, 2 * kTreeWidth + 8,
                             6 * kTreeWidth + 6};
  return kRows[static_cast<int>(type)];
}

struct TreeLayerArgs {
  Dtype dtype;  // float32 or float64
  TreeType type;
  Index rows, columns;   // after and before the layer
  Index first_root;      // GCN weighs the edges into a root differently
  const Index* sources;  // [rows, kTreeSources]; -1 for a missing child
  // The nodes that each row stands for, or null for ones. A row without any is skipped, and zero.
  const void* counts;
  Matrix x, parameters, out;
  // For GIN, which is in training: the inputs of one BatchNorm and then of the other, and for each
  // its mean and its variance. They lack the maps' biases, which BatchNorm cancels.
  Matrix hidden, statistics;

  // Going backward, there is no `out`, and `hidden` and `statistics` are inputs.
  bool backward;
  Matrix grad, grad_x, grad_parameters;
};

}  // namespace ox
