// Sorts the events of each graph and head. See common/attend_sorted.h.
#include "common/attend_sorted.h"
#include "cpu/graph_items.h"
#include "cpu/heads.h"
#include "cpu/kernels.h"

namespace ox::cpu::OX_ISA {
namespace {

template <class T>
class EventSort {
 public:
  using Key = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

  struct Item {
    Key key;
    Index event;
  };

  // Sorts one head of one graph. `items` has room for twice the graph's events.
  static void run(const AttendPairsArgs& args, GraphSpans graph, Index head, Item* items) {
    const AllPairs pairs = args.pairs;
    const Matrix sources = args.key, targets = args.query;
    const Index first_target = args.sources;
    Index count = 0;
    for (Index i = graph.sources.begin; i < graph.sources.end; ++i) {
      const Index node = pairs.sources.perm.column(i);
      items[count++] = {key_of(sources.row<T>(node)[head]), node};
    }
    for (Index i = graph.targets.begin; i < graph.targets.end; ++i) {
      const Index node = pairs.targets.perm.column(i);
      items[count++] = {key_of(-targets.row<T>(node)[head]), first_target + node};
    }
    Index* const events =
        args.events + int64_t{head} * (args.sources + args.targets) + events_of(graph).begin;
    if (count <= kCountingLimit) {
      rank_by_counting(events, items, count);
    } else if (count < 2048) {
      radix_sort<8>(events, items, count);
    } else {
      radix_sort<11>(events, items, count);
    }
  }

 private:
  static constexpr int L = kWide<T>, kBits = 8 * sizeof(Key);
  static constexpr Index kCountingLimit = 10 * L;
  static constexpr Key kHighest = ~std::make_unsigned_t<Key>{} >> 1;

  // Returns an integer that orders as the score does. Both zeros get the same, and none is
  // kHighest.
  static OX_INLINE Key key_of(T score) {
    const Key bits = read<Key>(&score), magnitude = min<Key>(bits & kHighest, kHighest - 1);
    return bits < 0 ? -magnitude : magnitude;
  }

  // Sorts by rank: an item's place is the number of lower keys, and of equal keys before it.
  static void rank_by_counting(Index* events, const Item* items, Index count) {
    using Keys = Vector<Key, L>;
    Key keys[kCountingLimit];
    write(keys + (count - 1) / L * L, Keys{});
    for (Index i = 0; i < count; ++i) keys[i] = items[i].key;
    Keys lane{};
    for (int i = 0; i < L; ++i) lane[i] = i;
    for (Index first = 0; first < count; first += L) {
      const Index last = min(first + L, count);
      const Keys own = load<L>(keys + first);
      Keys place{};
      for (Index j = 0; j < first; ++j) place -= keys[j] < own + 1;
      for (Index j = first; j < last; ++j) place -= keys[j] < own - (lane > Key(j - first));
      for (Index j = last; j < count; ++j) place -= keys[j] < own;
      for (Index i = first; i < last; ++i) events[place[i - first]] = items[i].event;
    }
  }

  template <int Digit>
  static void radix_sort(Index* events, Item* items, Index count) {
    constexpr int kPasses = (kBits + Digit - 1) / Digit, kBuckets = 1 << Digit;
    const auto digit = [](Key key, int pass) {
      return (static_cast<std::make_unsigned_t<Key>>(key ^ ~kHighest) >> (pass * Digit)) % kBuckets;
    };
    Index cursors[kPasses][kBuckets] = {}, starts[kPasses] = {};
    for (Index i = 0; i < count; ++i) {
      const Key key = items[i].key;
      OX_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) ++cursors[pass][digit(key, pass)];
    }
    for (int bucket = 0; bucket < kBuckets; ++bucket) {
      OX_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const Index size = cursors[pass][bucket];
        cursors[pass][bucket] = starts[pass];
        starts[pass] += size;
      }
    }
    OX_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const Item* const from = items + pass % 2 * size_t{count};
      Item* const to = items + (pass + 1) % 2 * size_t{count};
      for (Index i = 0; i < count; ++i) {
        const Item item = from[i];
        const Index place = cursors[pass][digit(item.key, pass)]++;
        if (pass + 1 < kPasses) {
          to[place] = item;
        } else {
          events[place] = item.event;
        }
      }
    }
  }
};

template <class T>
void sort_all(const AttendPairsArgs& args, Context& context) {
  using Item = typename EventSort<T>::Item;
  const int64_t events = args.sources + args.targets;
  const int64_t largest = min(int64_t{2} * validate(args.pairs), events);
  // Room for each thread, or for each graph and head, whichever is less.
  const bool by_thread = context.threads * largest <= args.heads * events;
  const PerThread<Item> room(by_thread ? context.threads : 1,
                             2 * (by_thread ? largest : args.heads * events), context);
  GraphItems(args.pairs, context)
      .run(
          [&](GraphSpans graph) {
            return Items{args.heads, int64_t{32} * events_of(graph).size()};
          },
          [&](GraphSpans graph, int64_t first, int64_t last) {
            for (int64_t head = first; head < last; ++head) {
              Item* const items =
                  room.mine() + (by_thread ? 0 : 2 * (head * events + events_of(graph).begin));
              EventSort<T>::run(args, graph, head, items);
            }
          });
}

}  // namespace

void sort_events(const AttendPairsArgs& args, Context& context) {
  (args.dtype == Dtype::kFloat64 ? sort_all<double> : sort_all<float>)(args, context);
}

}  // namespace ox::cpu::OX_ISA
