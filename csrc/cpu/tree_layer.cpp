// The four types of tree layer. Going backward, a tile first computes its forward pass again, which
// is faster than keeping the values in memory.
#include "cpu/kernels.h"
#include "cpu/tree_passes.h"

namespace ox::cpu::OX_ISA {
namespace {

using namespace tree;

constexpr int kMap = kTreeWidth;   // The parameter rows of a linear map.
constexpr double kEpsilon = 1e-5;  // torch's default, for both kinds of norm.

// Adds each row's own state to `z`, and takes the LayerNorm, whose parameters start at row `at`.
// Going forward that is the result. Going backward, `z` becomes the gradient of that sum.
template <class T>
void add_and_norm(const Passes<T>& passes, const Tile& tile, Row<T>* z, Index at, Row<T>* sums) {
  using R = Row<T>;
  const R weight = passes.parameters[at], bias = passes.parameters[at + 1];
  T inverse[kTileRows];  // Short loops let the rows' long chains of steps overlap.
  for (int i = 0; i < tile.size; ++i) {
    const R x = z[i] + passes.state(tile.rows[i], 0);
    z[i] = x - mean_of(x);
  }
  for (int i = 0; i < tile.size; ++i) inverse[i] = mean_of(z[i] * z[i])[0] + T{kEpsilon};
  for (int i = 0; i < tile.size; ++i) inverse[i] = 1 / static_cast<T>(__builtin_sqrt(inverse[i]));
  if (!sums) {
    for (int i = 0; i < tile.size; ++i)
      (inverse[i] * z[i] * weight + bias).store(passes.args.out, tile.rows[i]);
    return;
  }
  R grad_weight{}, grad_bias{};
  for (int i = 0; i < tile.size; ++i) {
    const R grad = R::of(passes.args.grad, tile.rows[i]), normed = inverse[i] * z[i];
    const R scaled = grad * weight;
    grad_weight += grad * normed;
    grad_bias += grad;
    z[i] = inverse[i] * (scaled - mean_of(scaled) - normed * mean_of(scaled * normed));
  }
  sums[at] += grad_weight;
  sums[at + 1] += grad_bias;
}

template <class T>
void gcn(const Passes<T>& passes) {
  using R = Row<T>;
  R* const map = passes.maps(0);
  const R bias = passes.parameters[kMap];
  // PyG 1.4 normalises by the edges that leave a node: one for the root, two for the rest.
  const auto share = [&](Index row, int slot) -> T {
    return row < passes.args.first_root ? 0.5 : slot == 0 ? 1 : 0.70710678118654752;
  };
  passes.run({passes.results()}, kTreeSources, [&](const Tile& tile, R* sums) {
    R total[kTileRows], mapped[kTileRows], z[kTileRows];
    for (int i = 0; i < tile.size; ++i) {
      const Index row = tile.rows[i];
      total[i] = share(row, 0) * passes.state(row, 0) +
                 share(row, 1) * (passes.state(row, 1) + passes.state(row, 2));
    }
    times(mapped, total, map, tile.size);
    for (int i = 0; i < tile.size; ++i) z[i] = if_positive(mapped[i] + bias, mapped[i] + bias);
    add_and_norm(passes, tile, z, kMap + 1, sums);
    if (!sums) return;

    R grad_bias{};
    for (int i = 0; i < tile.size; ++i)
      grad_bias += mapped[i] = if_positive(mapped[i] + bias, z[i]);
    sums[kMap] += grad_bias;
    add_map_gradient(sums, mapped, total, tile.size);
    times(total, mapped, passes.parameters, tile.size);
    for (int i = 0; i < tile.size; ++i) {
      const Index row = tile.rows[i];
      passes.send(row, 0, share(row, 0) * total[i] + z[i]);
      for (const int slot : {1, 2}) passes.send(row, slot, share(row, slot) * total[i]);
    }
  });
}

// Every channel of a head holds that head's score.
template <class T>
void gat(const Passes<T>& passes) {
  using R = Row<T>;
  constexpr int S = kTreeSources;
  constexpr T kSlope = 0.2;
  R *const map = passes.maps(0), *const vectors = passes.parameters + kMap;
  const R of_source = vectors[0], of_target = vectors[1], bias = vectors[2];
  passes.run({passes.results()}, kTreeSources, [&](const Tile& tile, R* sums) {
    R states[S * kTileRows], values[S * kTileRows], scores[S * kTileRows], shares[S * kTileRows];
    R z[kTileRows];
    const int edges = S * tile.size;
    // A row often has a source in common with the row before it, and that is mapped once.
    int place[S * kTileRows], distinct = 0;
    for (int i = 0; i < tile.size; ++i) {
      const Index row = tile.rows[i], before = tile.rows[max(i - 1, 0)];
      OX_UNROLL
      for (int slot = 0; slot < S; ++slot) {
        const bool is_new = i == 0 || passes.source(row, slot) != passes.source(before, slot);
        place[S * i + slot] = is_new ? distinct : place[S * (i - 1) + slot];
        states[distinct] = passes.state(row, slot);
        distinct += is_new;
      }
    }
    times(values, states, map, distinct);
    for (int i = 0; i < tile.size; ++i) {
      const R target = values[place[S * i]] * of_target;
      OX_UNROLL
      for (int slot = 0; slot < S; ++slot) {
        const R score = head_sums(values[place[S * i + slot]] * of_source + target);
        const bool is_there = slot == 0 || passes.has(tile.rows[i], slot);
        scores[S * i + slot] = is_there ? larger(score, kSlope * score) : -__builtin_inf() + R{};
      }
    }
    for (int e = 0; e < edges; e += S) {
      const R highest = larger(scores[e], larger(scores[e + 1], scores[e + 2]));
      OX_UNROLL
      for (int slot = 0; slot < S; ++slot) shares[e + slot] = exp(scores[e + slot] - highest);
    }
    for (int i = 0; i < tile.size; ++i) {
      R *const share = shares + S * i, sum = bias;
      const R inverse = 1 / (share[0] + share[1] + share[2]);
      OX_UNROLL
      for (int slot = 0; slot < S; ++slot)
        sum += (share[slot] = share[slot] * inverse) * values[place[S * i + slot]];
      z[i] = sum;
    }
    add_and_norm(passes, tile, z, kMap + 3, sums);
    if (!sums) return;

    R grad_source{}, grad_target{}, grad_bias{}, grad_values[S * kTileRows];
    for (int n = 0; n < distinct; ++n) grad_values[n] = {};
    for (int i = 0; i < tile.size; ++i) {
      const int* const at = place + S * i;
      const R *const share = shares + S * i,
                     value[] = {values[at[0]], values[at[1]], values[at[2]]};
      const R mean = share[0] * value[0] + share[1] * value[1] + share[2] * value[2];
      R through_target{};
      OX_UNROLL
      for (int slot = 0; slot < S; ++slot) {
        const R leaked = share[slot] * head_sums(z[i] * (value[slot] - mean));
        const R grad_score = if_positive(scores[S * i + slot], leaked, kSlope * leaked);
        through_target += grad_score;
        grad_source += grad_score * value[slot];
        grad_values[at[slot]] += share[slot] * z[i] + grad_score * of_source;
      }
      grad_values[at[0]] += through_target * of_target;
      grad_target += through_target * value[0];
      grad_bias += z[i];
    }
    sums[kMap] += grad_source;
    sums[kMap + 1] += grad_target;
    sums[kMap + 2] += grad_bias;
    add_map_gradient(sums, grad_values, states, distinct);
    times(states, grad_values, passes.parameters, distinct);
    for (int i = 0; i < tile.size; ++i) {
      OX_UNROLL
      for (int slot = 0; slot < S; ++slot) {
        R& grad = states[place[S * i + slot]];
        passes.send(tile.rows[i], slot, slot == 0 ? grad + z[i] : grad);
        grad = {};  // The first of the edges that share it has sent it all.
      }
    }
  });
}

template <class T>
void ggnn(const Passes<T>& passes) {
  using R = Row<T>;
  constexpr int kGates = 6;  // To reset, to keep and the new state: of the sum, then of the state.
  R *const maps = passes.maps(0, kGates), *const biases = passes.parameters + kGates * kMap;
  passes.run({passes.results()}, kTreeSources, [&](const Tile& tile, R* sums) {
    R inputs[2][kTileRows], gates[kGates][kTileRows];
    for (int i = 0; i < tile.size; ++i) {
      inputs[0][i] = passes.total(tile.rows[i]);
      inputs[1][i] = passes.state(tile.rows[i], 0);
    }
    for (int g = 0; g < kGates; ++g) times(gates[g], inputs[g / 3], maps + g * kMap, tile.size);
    for (const int g : {0, 1}) {
      const R bias = biases[g] + biases[g + 3];
      for (int i = 0; i < tile.size; ++i)
        gates[g][i] = sigmoid(gates[g][i] + gates[g + 3][i] + bias);
    }
    for (int i = 0; i < tile.size; ++i) {
      gates[5][i] += biases[5];
      const R before_tanh = gates[2][i] + biases[2] + gates[0][i] * gates[5][i];
      gates[2][i] = -1 + 2 * sigmoid(2 * before_tanh);
    }
    R grad_own[kTileRows];
    for (int i = 0; i < tile.size; ++i) {
      const R reset = gates[0][i], keep = gates[1][i], fresh = gates[2][i];
      const R kept = keep * (inputs[1][i] - fresh);
      if (!sums) {
        (fresh + kept).store(passes.args.out, tile.rows[i]);
        continue;
      }
      const R grad = R::of(passes.args.grad, tile.rows[i]), grad_fresh = grad * (1 - keep);
      grad_own[i] = grad * keep;
      gates[1][i] = gates[4][i] = grad_fresh * kept;
      gates[2][i] = grad_fresh * (1 - fresh * fresh);
      gates[0][i] = gates[3][i] = gates[2][i] * gates[5][i] * reset * (1 - reset);
      gates[5][i] = gates[2][i] * reset;
    }
    if (!sums) return;

    R grad_total[kTileRows];
    for (int g = 0; g < kGates; ++g) {
      R grad_bias{};
      for (int i = 0; i < tile.size; ++i) grad_bias += gates[g][i];
      sums[kGates * kMap + g] += grad_bias;
      add_map_gradient(sums + g * kMap, gates[g], inputs[g / 3], tile.size);
      times(g < 3 ? grad_total : grad_own, gates[g], passes.parameters + g * kMap, tile.size,
            g > 0);
    }
    for (int i = 0; i < tile.size; ++i) {
      passes.send(tile.rows[i], 0, grad_total[i] + grad_own[i]);
      for (const int slot : {1, 2}) passes.send(tile.rows[i], slot, grad_total[i]);
    }
  });
}

// One of GIN's two stages: a linear map, BatchNorm and ReLU.
template <class T>
class Stage {
  using R = Row<T>;

 public:
  static constexpr Index kWeight = kMap + 1, kBias = kMap + 2, kRows = kMap + 3;

  Stage(const Passes<T>& passes, int number, double nodes)
      : hidden{passes.args.hidden.template row<T>(number * passes.args.rows),
               passes.args.hidden.stride},
        passes_(passes),
        at_(number * kRows),
        nodes_(nodes),
        statistics_{passes.args.statistics.template row<T>(2 * number),
                    passes.args.statistics.stride} {}

  const Matrix hidden;

  // Maps each row's `input`, and finds the statistics. In float, their two sums could cancel.
  template <class Input>
  void measure(std::initializer_list<Matrix> streams, int slots, const Input& input) const {
    using Moments = double[2][kTreeWidth];
    Moments* const moments = passes_.template allocate<Moments>(passes_.splits);
    __builtin_memset(moments, 0, passes_.splits * sizeof(Moments));
    R* const map = passes_.maps(at_);
    passes_.run(streams, slots, [&](const Tile& tile, R*) {
      R x[kTileRows], mapped[kTileRows];
      for (int i = 0; i < tile.size; ++i) x[i] = input(tile.rows[i]);
      times(mapped, x, map, tile.size);
      for (int i = 0; i < tile.size; ++i) mapped[i].store(hidden, tile.rows[i]);
      constexpr int L = Row<double>::kLanes;
      using Wide = Vector<double, L>;
      for (int c = 0; c < kTreeWidth; c += L) {
        double *const first = moments[tile.split][0] + c, *const second = first + kTreeWidth;
        Wide sum = read<Wide>(first), squares = read<Wide>(second);
        for (int i = 0; i < tile.size; ++i) {
          const auto narrow = read<Vector<T, L>>(reinterpret_cast<T*>(mapped + i) + c);
          const Wide value = __builtin_convertvector(narrow, Wide);
          const Wide counted = double{passes_.count(tile.rows[i])} * value;
          sum += counted;
          squares += counted * value;
        }
        write(first, sum);
        write(second, squares);
      }
    });
    for (int c = 0; c < kTreeWidth; ++c) {
      double mean = 0, squares = 0;
      for (Index split = 0; split < passes_.splits; ++split) {
        mean += moments[split][0][c];
        squares += moments[split][1][c];
      }
      mean /= nodes_;
      statistics_.row<T>(0)[c] = mean;
      statistics_.row<T>(1)[c] = max(squares / nodes_ - mean * mean, 0.0);
    }
  }

  void read_statistics() {
    T inverse[kTreeWidth];
    for (int c = 0; c < kTreeWidth; ++c)
      inverse[c] = 1 / __builtin_sqrt(statistics_.row<T>(1)[c] + kEpsilon);
    mean_ = R::of(statistics_, 0);
    inverse_ = R::of({inverse, 0}, 0);
    weight_ = passes_.parameters[at_ + kWeight];
    bias_ = passes_.parameters[at_ + kBias];
  }

  OX_INLINE R output(Index row) const {
    const R y = normed(row) * weight_ + bias_;
    return if_positive(y, y);
  }

  // Adds to the gradients of BatchNorm's parameters, given those of the tile's outputs.
  void add_norm_gradients(const Tile& tile, const R* grads, R* sums) const {
    R grad_weight{}, grad_bias{};
    for (int i = 0; i < tile.size; ++i) {
      const R x = normed(tile.rows[i]), grad = if_positive(x * weight_ + bias_, grads[i]);
      grad_weight += grad * x;
      grad_bias += grad;
    }
    sums[at_ + kWeight] += grad_weight;
    sums[at_ + kBias] += grad_bias;
  }

  // Once those are complete: replaces the inputs `x` by their gradients, given all rows' `grads`.
  void go_back(const Tile& tile, R* x, const R* grads, R* sums) const {
    const Matrix& totals = passes_.args.grad_parameters;
    const R slope = 1 / nodes_ * R::of(totals, at_ + kWeight), scale = weight_ * inverse_;
    const R constant = 1 / nodes_ * R::of(totals, at_ + kBias);
    R mapped[kTileRows];
    for (int i = 0; i < tile.size; ++i) {
      const Index row = tile.rows[i];
      const R y = normed(row), grad = if_positive(y * weight_ + bias_, grads[row]);
      // Through the statistics, each row gets its share of the whole batch's gradient.
      mapped[i] = scale * (grad - passes_.count(row) * (constant + slope * y));
    }
    add_map_gradient(sums + at_, mapped, x, tile.size);
    times(x, mapped, passes_.parameters + at_, tile.size);
  }

 private:
  OX_INLINE R normed(Index row) const { return (R::of(hidden, row) - mean_) * inverse_; }

  const Passes<T>& passes_;
  const Index at_;
  const double nodes_;
  const Matrix statistics_;
  R mean_, inverse_, weight_, bias_;
};

// Each BatchNorm needs all rows before any can go on, so there are three passes each way.
template <class T>
void gin(const Passes<T>& passes) {
  using R = Row<T>;
  const bool backward = passes.args.backward;
  double nodes = 0;
  for (Index row = 0; row < passes.args.rows; ++row) nodes += passes.count(row);
  Stage<T> first(passes, 0, max(nodes, 1.0)), second(passes, 1, max(nodes, 1.0));
  if (!backward)
    first.measure({first.hidden}, kTreeSources, [&](Index row) { return passes.total(row); });
  first.read_statistics();
  if (!backward)
    second.measure({first.hidden, second.hidden}, 0, [&](Index row) { return first.output(row); });
  second.read_statistics();

  const auto grads = [&] {
    return backward ? passes.template allocate<R>(passes.args.rows) : nullptr;
  };
  R *const of_first = grads(), *const of_second = grads();
  passes.run({passes.results(), second.hidden}, 1, [&](const Tile& tile, R* sums) {
    R z[kTileRows];
    for (int i = 0; i < tile.size; ++i) z[i] = second.output(tile.rows[i]);
    add_and_norm(passes, tile, z, 2 * Stage<T>::kRows, sums);
    if (!sums) return;
    second.add_norm_gradients(tile, z, sums);
    for (int i = 0; i < tile.size; ++i) of_second[tile.rows[i]] = z[i];
  });
  if (!backward) return;
  passes.run({first.hidden, second.hidden, {of_second, kTreeWidth}}, 0,
             [&](const Tile& tile, R* sums) {
               R x[kTileRows];
               for (int i = 0; i < tile.size; ++i) x[i] = first.output(tile.rows[i]);
               second.go_back(tile, x, of_second, sums);
               first.add_norm_gradients(tile, x, sums);
               for (int i = 0; i < tile.size; ++i) of_first[tile.rows[i]] = x[i];
             });
  passes.run({first.hidden, {of_first, kTreeWidth}, {of_second, kTreeWidth}}, kTreeSources,
             [&](const Tile& tile, R* sums) {
               R x[kTileRows];
               for (int i = 0; i < tile.size; ++i) x[i] = passes.total(tile.rows[i]);
               first.go_back(tile, x, of_first, sums);
               for (int i = 0; i < tile.size; ++i) {
                 passes.send(tile.rows[i], 0, x[i] + of_second[tile.rows[i]]);
                 for (const int slot : {1, 2}) passes.send(tile.rows[i], slot, x[i]);
               }
             });
}

template <class T>
void run_as(const TreeLayerArgs& args, Context& context) {
  const Passes<T> passes(args, context);
  void (*const types[])(const Passes<T>&) = {gcn<T>, gat<T>, gin<T>, ggnn<T>};
  types[static_cast<int>(args.type)](passes);
  args.backward ? passes.deliver() : passes.clear_skipped();
}

}  // namespace

void tree_layer(const TreeLayerArgs& args, Context& context) {
  args.dtype == Dtype::kFloat64 ? run_as<double>(args, context) : run_as<float>(args, context);
}

}  // namespace ox::cpu::OX_ISA
