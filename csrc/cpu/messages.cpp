// Cuts a pass into parts by its shapes alone, and streams each part's edges through a block (see
// cpu/message_block.h). Each part has its own partial sum of the maps' gradients, so no result
// depends on the thread that took it. Heavy rows are split as common/splits.h describes.
#include "common/splits.h"
#include "cpu/kernels.h"
#include "cpu/message_prefetch.h"
#include "cpu/message_steps.h"
#include "cpu/parallel.h"
#include "cpu/validate.h"

namespace ox::cpu::OX_ISA {
namespace {

constexpr int64_t kPartWork = 1 << 16, kMostParts = 256;

inline int64_t rounded_up(int64_t count, int64_t step) { return ceil_div(count, step) * step; }

// Hands out padded rows from one allocation. Without `memory` it only measures.
template <class S>
struct Arena {
  S* memory = nullptr;
  int64_t used = 0;

  Padded<S> take(bool is_needed, int64_t rows, int64_t stride) {
    if (!is_needed) return {nullptr, stride};
    const Padded<S> taken{memory ? memory + used : nullptr, stride};
    used += rounded_up(rows * stride + kLanesOf<S>, 64 / sizeof(S));
    return taken;
  }
};

template <class S>
class MessagePass {
 public:
  // With `of_edges`, a backward pass also finds the gradients that belong to no node.
  MessagePass(const MessagesArgs& args, Pass pass, bool of_edges)
      : args_(args),
        csr_(pass == Pass::kBySource ? args.by_source : args.by_target),
        terms_{&args.value, &args.gate},
        term_count_(1 + args.is_gated),
        by_source_(pass == Pass::kBySource),
        of_edges_(of_edges),
        width_(args.width),
        stride_(rounded_up(args.width, kLanesOf<S>)),
        fields_(args.backward ? 1 : fields_of(args.combine)),
        ahead_(args, pass, of_edges) {
    for (int t = 0; t < term_count_ && args.backward; ++t) {
      sums_[t] = by_source_ ? terms_[t]->grad.source : terms_[t]->grad.target;
    }
    if (!args.backward && args.combine != Combine::kNone) {
      sums_[0] = fields_ > 1 ? args.stats : args.out;
    }
  }

  void run(Context& context) {
    const bool has_heavy_rows = validate_offsets(csr_.ptr, csr_.rows, csr_.entries) > kSplitSize;
    splits_ = has_heavy_rows ? split_count(csr_) : 0;
    const int64_t work = (int64_t{csr_.entries} + csr_.rows) * width_;
    parts_ = min(ceil_div(work, kPartWork), kMostParts);
    if (of_edges_) parts_ = min(parts_, most_map_partials(args_));
    const int threads = threads_for(work, context.threads);
    allocate(threads, context);

    const char* fault = nullptr;
    parallel_for(parts_, threads, [&](int64_t part) {
      const Span rows = share_of_rows(csr_, part, parts_);
      if (auto found = fault_among(csr_, {csr_.offset(rows.begin), csr_.offset(rows.end)})) {
        __atomic_store_n(&fault, found, __ATOMIC_RELAXED);
      }
      run_part(part, rows, thread_number(threads));
    });
    if (fault) reject_graph(fault);
    if (has_heavy_rows) {
      parallel_spans(splits_, 16 * width_, threads, [&](Span some) {
        for_each_split(csr_, some, [&](Index row, Span entries, Index split) {
          if (split == splits_of(entries).begin) finish_heavy_row(row, entries);
        });
      });
    }
    for (int t = 0; t < term_count_; ++t) {
      if (map_partials_[t].data) sum_map_partials(t, threads);
    }
  }

 private:
  // What one thread works on.
  struct Block {
    BlockEdges edges;
    BlockTerm<S> terms[2];
    Padded<S> weights, map_sums[2];
    const Matrix* sums;
  };

  bool is_mapped(int t) const { return terms_[t]->edge_kind == EdgeKind::kMapped; }
  bool sums_map(int t) const { return of_edges_ && terms_[t]->grad.map.data; }
  int64_t map_rows(int t) const { return rounded_up(terms_[t]->map_rows, kProductRows); }

  int64_t feature_stride(int t) const {
    return rounded_up(terms_[t]->features, max(kLanesOf<S>, kProductRows));
  }

  bool maps_back(int t) const {
    return of_edges_ && is_mapped(t) && terms_[args_.shares_edge ? 0 : t]->grad.edge.data;
  }

  void lay_out_shared(Arena<S>& arena) {
    for (int t = 0; t < term_count_; ++t) {
      maps_[t] = arena.take(is_mapped(t), terms_[t]->features, stride_);
      transposed_maps_[t] = arena.take(maps_back(t), width_, feature_stride(t));
      map_partials_[t] = arena.take(sums_map(t), parts_ * map_rows(t), stride_);
      const Padded<S> splits = arena.take(sums_[t].data, splits_, fields_ * width_);
      split_sums_[t] = {splits.data, splits.stride};
    }
  }

  void lay_out_block(Block& block, Arena<S>& arena) const {
    for (int t = 0; t < term_count_; ++t) {
      const Activation activation = terms_[t]->activation;
      const bool has_derivatives = activation != Activation::kIdentity &&
                                   (args_.backward || activation != Activation::kRelu);
      block.terms[t] = {terms_[t],
                        width_,
                        maps_[t],
                        transposed_maps_[t],
                        arena.take(is_mapped(t), kBlockEdges, feature_stride(t)),
                        arena.take(maps_back(t), kBlockEdges, feature_stride(t)),
                        arena.take(true, kBlockEdges, stride_),
                        arena.take(has_derivatives, kBlockEdges, stride_)};
    }
    if (args_.shares_edge) block.terms[1].features = block.terms[0].features;
    const bool takes_grad = args_.backward && args_.combine == Combine::kNone;
    block.weights = arena.take(args_.weight.data || takes_grad, kBlockEdges, stride_);
  }

  void allocate(int threads, Context& context) {
    Arena<S> shared, own;
    Block block{};
    lay_out_shared(shared);
    lay_out_block(block, own);
    block_size_ = own.used;
    blocks_ = static_cast<S*>(context.scratch((threads * own.used + shared.used) * sizeof(S)));
    shared = {blocks_ + threads * own.used};
    lay_out_shared(shared);
    // Padding is computed with, and a stray subnormal number there would be slow.
    __builtin_memset(blocks_, 0, threads * own.used * sizeof(S));
    for (int t = 0; t < term_count_; ++t) {
      if (is_mapped(t)) copy_map(*terms_[t], maps_[t], transposed_maps_[t]);
    }
  }

  void copy_map(const TermArgs& term, Padded<S> map, Padded<S> transposed) const {
    __builtin_memset(map.data, 0, term.features * map.stride * sizeof(S));
    if (transposed.data)
      __builtin_memset(transposed.data, 0, width_ * transposed.stride * sizeof(S));
    for (Index k = 0; k < term.features; ++k) {
      __builtin_memcpy(map.row(k), term.in.map.row<S>(k), width_ * sizeof(S));
      for (int64_t c = 0; transposed.data && c < width_; ++c) transposed.row(c)[k] = map.row(k)[c];
    }
  }

  void run_part(int64_t part, Span rows, int thread) const {
    Block block{};
    Arena<S> arena{blocks_ + thread * block_size_};
    lay_out_block(block, arena);
    for (int t = 0; t < term_count_; ++t) {
      if (!map_partials_[t].data) continue;
      block.map_sums[t] = {map_partials_[t].row(part * map_rows(t)), stride_};
      __builtin_memset(block.map_sums[t].data, 0, map_rows(t) * stride_ * sizeof(S));
    }
    block.sums = sums_;
    for (Index row = rows.begin; row < rows.end; ++row) {
      ahead_.of_row(row);
      const Span all = csr_.span(row), entries = is_heavy(all) ? remainder_of(all) : all;
      entries.size() > 0 ? push(block, row, entries, row) : clear_row(row);
    }
    flush(block);
    if (fields_ > 1 || (!args_.backward && args_.combine == Combine::kMean)) {
      for (Index row = rows.begin; row < rows.end; ++row) {
        const Span entries = csr_.span(row);
        if (entries.size() > 0 && !is_heavy(entries)) finish_row(row, entries.size());
      }
    }
    block.sums = split_sums_;
    for_each_split(csr_, share(splits_, part, parts_), [&](Index row, Span entries, Index split) {
      push(block, row, split_entries(entries, split), split);
    });
    flush(block);
  }

  OX_COMPILED_ONCE void clear_row(Index row) const {
    for (const Matrix& sums : sums_) {
      if (sums.data) __builtin_memset(sums.row<S>(row), 0, fields_ * width_ * sizeof(S));
    }
    if (fields_ > 1) __builtin_memset(args_.out.row<S>(row), 0, width_ * sizeof(S));
  }

  OX_INLINE void push(Block& block, Index row, Span entries, Index slot) const {
    const Csr csr = csr_;
    BlockEdges& edges = block.edges;
    Index* const own = by_source_ ? edges.source : edges.target;
    Index* const neighbours = by_source_ ? edges.target : edges.source;
    int count = edges.count;
    for (Index entry = entries.begin; entry < entries.end; ++entry) {
      own[count] = row;
      neighbours[count] = csr.column(entry);
      edges.edge[count] = csr.edge_id(entry);
      edges.slot[count] = slot;
      edges.resumes[count] = -(entry != entries.begin);
      if (++count == kBlockEdges) {
        edges.count = count;
        ahead_.of_block(entry + 1 + kBlockEdges);
        flush(block);
        count = 0;
      }
    }
    edges.count = count;
  }

  OX_COMPILED_ONCE void flush(Block& block) const {
    if (block.edges.count == 0) return;
    const BlockEdges& edges = block.edges;
    for (int t = 0; t < term_count_; ++t) block.terms[t].evaluate(edges, t && args_.shares_edge);
    if (args_.weight.data) {
      EdgeRows<S>::spread(edges, block.weights, args_.weight, args_.heads, width_);
    }
    const bool is_own_score = !args_.is_gated && args_.combine == Combine::kSoftmax;
    const Factors<S> factors{block.weights, block.terms[!is_own_score].values,
                             block.terms[0].values};
    args_.backward ? backward(block, factors) : forward(block, factors);
    block.edges.count = 0;
  }

  OX_INLINE void forward(const Block& block, const Factors<S>& factors) const {
    const BlockEdges& edges = block.edges;
    if (args_.combine != Combine::kNone) {
      return with_combine(args_.combine, [&](auto kind) {
        Reduction<kind.kValue, S>::add(edges, factors, block.sums[0], width_);
      });
    }
    if (args_.is_gated) multiply_by_gate(factors, edges.count);
    if (args_.heads) {
      return EdgeRows<S>::sum_heads(edges, args_.out, factors.value, args_.heads, width_);
    }
    EdgeRows<S>::scatter(edges, args_.out, args_.out_dtype, factors.value, width_);
  }

  OX_INLINE void backward(const Block& block, const Factors<S>& factors) const {
    const BlockEdges& edges = block.edges;
    if (args_.combine == Combine::kNone && args_.heads) {
      EdgeRows<S>::spread(edges, block.weights, args_.out, args_.heads, width_);
    } else if (args_.combine == Combine::kNone) {
      EdgeRows<S>::gather(edges, block.weights, args_.out, args_.out_dtype, width_);
    }
    S shares[kBlockEdges];
    const bool is_mean = args_.combine == Combine::kMean;
    for (int i = 0; is_mean && i < edges.count; ++i) {
      shares[i] = S{1} / args_.by_target.span(edges.target[i]).size();
    }
    const Factors<S> derivatives{{}, block.terms[1].derivatives, block.terms[0].derivatives};
    const bool of_weight = of_edges_ && args_.grad_weight.data;
    // The gradient of a minimum is that of a maximum.
    with_combine(args_.combine, [&](auto kind) {
      constexpr Combine kKind = kind.kValue == Combine::kMin ? Combine::kMax : kind.kValue;
      Reduction<kKind, S>::differentiate(edges, factors, derivatives, is_mean ? shares : nullptr,
                                         args_, of_weight);
    });
    if (of_weight) {
      EdgeRows<S>::sum_heads(edges, args_.grad_weight, block.weights, args_.heads, width_);
    }
    for (int t = 0; t < term_count_; ++t) {
      const BlockTerm<S>& term = block.terms[t];
      if (block.sums[t].data) {
        Reduction<Combine::kSum, S>::add(edges, {{}, {}, term.values}, block.sums[t], width_);
      }
      if (block.map_sums[t].data) term.add_map_gradient(edges, block.map_sums[t]);
      if (of_edges_ && term.args->grad.edge.data) {
        const Padded<S> grad =
            term.edge_gradient(edges.count, args_.shares_edge ? &block.terms[1] : nullptr);
        EdgeRows<S>::scatter(edges, term.args->grad.edge, term.args->edge_dtype, grad,
                             term.args->features);
      }
    }
  }

  OX_INLINE void finish_row(Index row, Index count) const {
    const S divisor = args_.combine == Combine::kMean ? count : 1;
    with_combine(args_.combine, [&](auto kind) {
      Reduction<kind.kValue, S>::finish(args_.out.row<S>(row), sums_[0].row<S>(row), width_,
                                        divisor, static_cast<S>(args_.eps));
    });
  }

  // The row's own slot holds its remainder, if it has one.
  OX_COMPILED_ONCE void finish_heavy_row(Index row, Span entries) const {
    const Span splits = splits_of(entries);
    for (int t = 0; t < term_count_; ++t) {
      for (Index split = splits.begin; sums_[t].data && split < splits.end; ++split) {
        S *const to = sums_[t].row<S>(row), *const from = split_sums_[t].row<S>(split);
        if (split == splits.begin && remainder_of(entries).size() == 0) {
          __builtin_memcpy(to, from, fields_ * width_ * sizeof(S));
          continue;
        }
        with_combine(args_.backward ? Combine::kSum : args_.combine,
                     [&](auto kind) { Reduction<kind.kValue, S>::merge(to, from, width_); });
      }
    }
    if (!args_.backward && sums_[0].data) finish_row(row, entries.size());
  }

  void sum_map_partials(int t, int threads) const {
    parallel_spans(terms_[t]->map_rows, parts_ * width_, threads, [&](Span rows) {
      for (Index row = rows.begin; row < rows.end; ++row) {
        for_each_chunk<S>(width_, [&](auto chunk) {
          auto sum = chunk.filled(0);
          for (int64_t part = 0; part < parts_; ++part) {
            chunk.add(sum, chunk.get(map_partials_[t].row(part * map_rows(t) + row)));
          }
          chunk.store(terms_[t]->grad.map.template row<S>(row), sum);
        });
      }
    });
  }

  const MessagesArgs& args_;
  const Csr csr_;
  const TermArgs* const terms_[2];
  const int term_count_;
  const bool by_source_, of_edges_;
  const int64_t width_, stride_, fields_;
  const MessagePrefetcher ahead_;
  // For each term, where a row's sum goes, and where a split's does. Going forward there is one.
  Matrix sums_[2] = {}, split_sums_[2] = {};
  Padded<S> maps_[2] = {}, transposed_maps_[2] = {}, map_partials_[2] = {};
  Index splits_ = 0;
  int64_t parts_ = 0, block_size_ = 0;
  S* blocks_ = nullptr;
};

void validate_table(const TermArgs& term, Index edges) {
  if (term.edge_kind != EdgeKind::kTable || term.features == 0) return;
  const Matrix& rows = term.in.edge;
  const Index run = rows.stride == term.features ? max(kMaxCount / term.features, 1u) : 1;
  for (Index edge = 0; edge < edges; edge += run) {
    if (largest(rows.row<Index>(edge), min(run, edges - edge) * term.features) >= term.map_rows) {
      reject_graph("a table's row number is out of range");
    }
  }
}

void run_pass(const MessagesArgs& args, Pass pass, bool of_edges, Context& context) {
  if (args.dtype == Dtype::kFloat64) return MessagePass<double>(args, pass, of_edges).run(context);
  MessagePass<float>(args, pass, of_edges).run(context);
}

}  // namespace

void messages(const MessagesArgs& args, Context& context) {
  validate_table(args.value, args.by_target.entries);
  validate_table(args.gate, args.by_target.entries);
  if (!args.backward) return run_pass(args, Pass::kForward, false, context);
  const bool of_sources = args.value.grad.source.data || args.gate.grad.source.data;
  const bool of_targets = args.value.grad.target.data || args.gate.grad.target.data;
  const bool of_edges = wants_edge_gradients(args);
  if (of_targets || !of_sources) run_pass(args, Pass::kByTarget, of_edges, context);
  if (of_sources) run_pass(args, Pass::kBySource, of_edges && !of_targets, context);
}

}  // namespace ox::cpu::OX_ISA
