// Runs a job (see common/aggregate.h) over every row of a CSR matrix. Threads share the work by
// entries, and heavy rows are split as common/pieces.h describes.
#pragma once

#include "common/kernels.h"
#include "common/pack.h"
#include "common/pieces.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "cpu/validate.h"

namespace ox::cpu::OX_ISA {

template <class Job>
class RowReduction {
 public:
  RowReduction(const Job& job, const Csr& csr) : job_(job), csr_(csr) {}

  void run(Context& context) {
    const bool has_heavy_rows = validate_offsets(csr_.ptr, csr_.rows, csr_.entries) > kPiece;
    const Index slots = has_heavy_rows ? slot_count(csr_) : 0;
    if (has_heavy_rows) {
      partials_ = static_cast<State*>(context.scratch(slots * tiles() * sizeof(State)));
    }
    const int threads = threads_for(int64_t{csr_.entries + csr_.rows} * width(), context.threads);
    const int64_t tasks = tasks_for(threads);
    const char* fault = nullptr;
    parallel_for(tasks, threads, [&](int64_t task) {
      const Span rows = share_of_rows(csr_, task, tasks);
      // Each task checks the entries that it is about to read. Reads are clamped meanwhile.
      if (auto found = fault_among(csr_, {csr_.offset(rows.begin), csr_.offset(rows.end)})) {
        __atomic_store_n(&fault, found, __ATOMIC_RELAXED);
      }
      reduce_light_rows(rows);
      reduce_pieces(share(slots, task, tasks));
    });
    if (fault) reject_graph(fault);
    if (has_heavy_rows) {
      parallel_spans(slots, 16 * width(), threads, [&](Span some) { finish_heavy_rows(some); });
    }
  }

 private:
  using Tile = typename Job::Tile;
  using State = typename Job::State;

  int64_t width() const { return job_.args.width; }
  int64_t tiles() const { return tile_count<Tile>(width()); }
  State& partial(Index slot, int64_t tile) const { return partials_[slot * tiles() + tile]; }

  OX_INLINE State reduce(Index row, Span entries, int64_t tile) const {
    const int64_t channel = tile_start<Tile>(tile, width());
    State state;
    state.reset();
    for (Index entry = entries.begin; entry < entries.end; ++entry) {
      look_ahead(job_, csr_, lesser(entry + kEntriesAhead, csr_.entries - 1), channel);
      state.add(job_.message(job_.link(row, entry), channel));
    }
    return state;
  }

  OX_INLINE void reduce_light_row(Index row, Span entries, int64_t tiles) const {
    const Index ahead = lesser(row + kOutputsAhead, csr_.rows - 1);
    for (int64_t tile = 0; tile < tiles; ++tile) {
      prefetch_tile<Tile, true>(job_.args.out, ahead, tile_start<Tile>(tile, width()));
      job_.finish(row, entries.size(), tile, reduce(row, entries, tile));
    }
  }

  __attribute__((noinline)) void reduce_light_rows(Span rows) const {
    // A private copy, which stores through the output pointer cannot be taken to change.
    const RowReduction self = *this;
    const Index* const ptr = csr_.ptr;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Span entries = ptr ? Span{ptr[row], ptr[row + 1]} : Span{row, row + 1};
      if (!is_heavy(entries)) self.reduce_light_row(row, entries, self.tiles());
    }
  }

  OX_INLINE void reduce_pieces(Span slots) const {
    each_piece(csr_, slots, [&](Index row, Span entries, Index slot) {
      for (int64_t tile = 0; tile < tiles(); ++tile) {
        partial(slot, tile) = reduce(row, piece_in(entries, slot), tile);
      }
    });
  }

  // Finishes the rows whose first slot is among `slots`.
  void finish_heavy_rows(Span slots) const {
    each_piece(csr_, slots, [&](Index row, Span entries, Index slot) {
      const Span own = slots_of(entries);
      if (slot != own.begin) return;
      for (int64_t tile = 0; tile < tiles(); ++tile) {
        State state = reduce(row, remainder_of(entries), tile);
        for (Index other = own.begin; other < own.end; ++other) state.merge(partial(other, tile));
        job_.finish(row, entries.size(), tile, state);
      }
    });
  }

  Job job_;
  Csr csr_;
  State* partials_ = nullptr;
};

template <class Job>
void reduce_rows(const Job& job, const Csr& csr, Context& context) {
  RowReduction<Job>(job, csr).run(context);
}

}  // namespace ox::cpu::OX_ISA
