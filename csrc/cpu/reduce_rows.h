// Runs a job (see common/aggregate.h) over every row of a CSR matrix. Threads share the work by
// entries, and heavy rows are split as common/splits.h describes.
#pragma once

#include "common/kernels.h"
#include "common/pack.h"
#include "common/splits.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "cpu/streaming.h"
#include "cpu/validate.h"

namespace ox::cpu::OX_ISA {
namespace {

// Schedules the work of any job.
class RowSchedule {
 public:
  OX_COMPILED_ONCE void run(const Csr& csr, int64_t width, size_t partial_bytes, Context& context) {
    const bool has_heavy_rows = validate_offsets(csr.ptr, csr.rows, csr.entries) > kSplitSize;
    const Index splits = has_heavy_rows ? split_count(csr) : 0;
    if (has_heavy_rows) partials_ = context.scratch(splits * partial_bytes);
    const int threads = threads_for(int64_t{csr.entries + csr.rows} * width, context.threads);
    const int64_t tasks = tasks_for(threads);
    const char* fault = nullptr;
    parallel_for(tasks, threads, [&](int64_t task) {
      const Span rows = share_of_rows(csr, task, tasks);
      // Each task checks the entries that it is about to read. Reads are clamped meanwhile.
      if (auto found = fault_among(csr, {csr.offset(rows.begin), csr.offset(rows.end)})) {
        __atomic_store_n(&fault, found, __ATOMIC_RELAXED);
      }
      reduce_light_rows(rows);
      for_each_split(csr, share(splits, task, tasks), [&](Index row, Span entries, Index split) {
        reduce_split(row, split_entries(entries, split), split);
      });
    });
    if (fault) reject_graph(fault);
    if (!has_heavy_rows) return;
    parallel_spans(splits, 16 * width, threads, [&](Span some) {
      for_each_split(csr, some, [&](Index row, Span entries, Index split) {
        if (split == splits_of(entries).begin) finish_heavy_row(row, entries);
      });
    });
  }

 protected:
  virtual void reduce_light_rows(Span rows) const = 0;
  virtual void reduce_split(Index row, Span entries, Index split) const = 0;
  virtual void finish_heavy_row(Index row, Span entries) const = 0;

  void* partials_ = nullptr;
};

template <class Job>
class RowReduction final : RowSchedule {
 public:
  RowReduction(const Job& job, const Csr& csr) : job_(job), csr_(csr) {}

  void run(Context& context) { RowSchedule::run(csr_, width(), tiles() * sizeof(State), context); }

 private:
  using Tile = typename Job::Tile;
  using State = typename Job::State;

  int64_t width() const { return job_.args.width; }
  int64_t tiles() const { return tile_count<Tile>(width()); }

  State& partial(Index split, int64_t tile) const {
    return static_cast<State*>(partials_)[split * tiles() + tile];
  }

  OX_INLINE State reduce(Index row, Span entries, int64_t tile) const {
    const int64_t channel = tile_start<Tile>(tile, width());
    State state;
    state.reset();
    for (Index entry = entries.begin; entry < entries.end; ++entry) {
      look_ahead(job_, csr_, min(entry + kEntriesAhead, csr_.entries - 1), channel);
      state.add(job_.message(job_.operands(row, entry), channel));
    }
    return state;
  }

  OX_COMPILED_ONCE State reduce_heavy(Index row, Span entries, int64_t tile) const {
    State result;  // Summing in the result itself would store it after every entry.
    result = reduce(row, entries, tile);
    return result;
  }

  OX_INLINE void reduce_light_row(Index row, Span entries, int64_t tiles) const {
    const Index ahead = min(row + kOutputsAhead, csr_.rows - 1);
    for (int64_t tile = 0; tile < tiles; ++tile) {
      if constexpr (!kIsStreamed<Tile>)
        prefetch_tile<Tile, true>(job_.args.out, ahead, tile_start<Tile>(tile, width()));
      job_.finish(row, entries.size(), tile, reduce(row, entries, tile));
    }
  }

  void reduce_light_rows(Span rows) const override {
    // A private copy, which no store can alias.
    const RowReduction self = *this;
    const Index* const ptr = csr_.ptr;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Span entries = ptr ? Span{ptr[row], ptr[row + 1]} : Span{row, row + 1};
      if (!is_heavy(entries)) self.reduce_light_row(row, entries, self.tiles());
    }
    if constexpr (kIsStreamed<Tile>) finish_streaming();
  }

  void reduce_split(Index row, Span entries, Index split) const override {
    for (int64_t tile = 0; tile < tiles(); ++tile) {
      partial(split, tile) = reduce_heavy(row, entries, tile);
    }
  }

  void finish_heavy_row(Index row, Span entries) const override {
    const Span splits = splits_of(entries);
    for (int64_t tile = 0; tile < tiles(); ++tile) {
      State state = reduce_heavy(row, remainder_of(entries), tile);
      for (Index split = splits.begin; split < splits.end; ++split)
        state.merge(partial(split, tile));
      job_.finish(row, entries.size(), tile, state);
    }
    if constexpr (kIsStreamed<Tile>) finish_streaming();
  }

  Job job_;
  Csr csr_;
};

template <class Job>
void reduce_rows(const Job& job, const Csr& csr, Context& context) {
  RowReduction<Job>(job, csr).run(context);
}

}  // namespace
}  // namespace ox::cpu::OX_ISA
