#include "audit/sweep.hpp"

#include "aio/worker_group.hpp"
#include "audit/chunk_sink.hpp"
#include "base/numbers.hpp"
#include "dscheckpoint/aio.hpp"

#include <algorithm>
#include <deque>
#include <utility>

namespace dscheckpoint::auditing {
namespace {

constexpr std::size_t most_window_chunks = std::size_t{1} << 16;
constexpr unsigned lane_count = 3;

using Visit = std::function<void(const Chunk&)>;

// The chunks that are in memory together. Where it can be, the second side is not kept: its chunks
// are visited as their blocks arrive, which saves a copy and half of the memory.
class Window {
public:
  Window(std::uint64_t size_bytes, const Visit& visit) : memory_(size_bytes), visit_(visit) {}

  [[nodiscard]] std::uint64_t room() const {
    return chunks_.size() < most_window_chunks ? memory_.size() - used_bytes_ : 0;
  }
  [[nodiscard]] bool empty() const { return chunks_.empty(); }

  // `sizes` are the bytes of those chunks on each side.
  void add(std::size_t index, const SweepItem& item, std::uint64_t first, std::uint64_t count,
           std::array<std::uint64_t, 2> sizes, bool streams_second) {
    const std::size_t start = chunks_.size();
    for (std::uint64_t i = 0; i < count; ++i) {
      chunks_.push_back({index, first + i});
      if (!streams_second) unvisited_.push_back(start + i);
    }
    for (std::size_t side = 0; side < sizes.size() && sizes[side] > 0; ++side) {
      const Cut& cut = item[side];
      const bool is_kept = side == 0 || !streams_second;
      ranges_[side].push_back(
          {cut.tensor, first * cut.chunk_bytes,
           is_kept ? keep(side, start, cut, sizes[side]) : pass(start, cut, sizes[side])});
      read_bytes_ += sizes[side];
    }
  }

  // Returns the bytes, and leaves the window empty.
  std::uint64_t visit_all(aio::Context& context, const std::vector<TensorSet*>& sets) {
    for (std::size_t side = 0; side < sets.size(); ++side) {
      sets[side]->read(std::exchange(ranges_[side], {}));
    }
    aio::WorkerGroup(context, {}, 0).for_each(unvisited_.size(), 0, [&](std::size_t i, auto) {
      visit_(chunks_[unvisited_[i]]);
    });
    chunks_.clear();
    unvisited_.clear();
    used_bytes_ = 0;
    return std::exchange(read_bytes_, 0);
  }

private:
  // Both return the target for one side of the chunks from `start` on.
  Target keep(std::size_t side, std::size_t start, const Cut& cut, std::uint64_t size_bytes) {
    const std::span all = memory_.bytes().subspan(used_bytes_, size_bytes);
    used_bytes_ += size_bytes;
    for (std::span rest = all; Chunk & chunk : std::span(chunks_).subspan(start)) {
      chunk.bytes[side] = rest.first(std::min(rest.size(), cut.chunk_bytes));
      rest = rest.subspan(chunk.bytes[side].size());
    }
    return {all.data(), all.size()};
  }

  Target pass(std::size_t start, const Cut& cut, std::uint64_t size_bytes) {
    const auto take = [this, start](std::uint64_t number, std::span<const std::byte> bytes) {
      Chunk chunk = chunks_[start + number];
      chunk.bytes[1] = bytes;
      visit_(chunk);
    };
    return {std::make_shared<ChunkSink>(size_bytes, cut.chunk_bytes, take), 0, size_bytes};
  }

  aio::Buffer memory_;
  const Visit& visit_;
  std::size_t used_bytes_ = 0;
  std::uint64_t read_bytes_ = 0;
  std::array<std::vector<TensorRange>, 2> ranges_;
  std::vector<Chunk> chunks_;
  std::vector<std::size_t> unvisited_; // those that the reading does not visit, in `chunks_`
};

// A set that is alone needs no windows to keep in step with another.
bool is_streamed(const std::vector<TensorSet*>& sets, const SweepItem& item) {
  return sets.size() == 1 && sets[0]->can_stream(item[0].tensor);
}

// Deals the chunks out to windows, in order. Threads may share it.
class Dealer {
public:
  Dealer(const std::vector<TensorSet*>& sets, std::span<const SweepItem> items)
      : sets_(sets), items_(items) {}

  void fill(Window& window) {
    const std::lock_guard lock(mutex_);
    for (; next_item_ < items_.size(); ++next_item_, next_chunk_ = 0) {
      const SweepItem& item = items_[next_item_];
      if (is_streamed(sets_, item)) continue;
      const std::uint64_t count =
          divide_up(sets_[0]->size_bytes(item[0].tensor), item[0].chunk_bytes);
      const bool streams_second = sets_.size() == 2 && sets_[1]->can_stream(item[1].tensor);
      const auto needed = [&](std::uint64_t chunks) {
        const auto [one, other] = sizes_of(chunks);
        return streams_second ? one : one + other;
      };
      while (next_chunk_ < count) {
        if (needed(1) > window.room()) return;
        const std::uint64_t left = count - next_chunk_;
        const std::uint64_t taken =
            needed(left) <= window.room() ? left : window.room() / needed(1);
        window.add(next_item_, item, next_chunk_, taken, sizes_of(taken), streams_second);
        next_chunk_ += taken;
      }
    }
  }

private:
  [[nodiscard]] std::array<std::uint64_t, 2> sizes_of(std::uint64_t chunks) const {
    std::array<std::uint64_t, 2> sizes{};
    for (std::size_t side = 0; side < sets_.size(); ++side) {
      const Cut& cut = items_[next_item_][side];
      sizes[side] = std::min(chunks * cut.chunk_bytes,
                             sets_[side]->size_bytes(cut.tensor) - next_chunk_ * cut.chunk_bytes);
    }
    return sizes;
  }

  const std::vector<TensorSet*>& sets_;
  std::span<const SweepItem> items_;
  std::mutex mutex_;
  std::size_t next_item_ = 0;
  std::uint64_t next_chunk_ = 0;
};

} // namespace

void sweep(Session& session, std::string_view phase, const std::vector<TensorSet*>& sets,
           std::span<const SweepItem> items, const std::function<void(const Chunk&)>& visit,
           std::uint64_t window_bytes) {
  std::uint64_t total = 0;
  for (const SweepItem& item : items) {
    for (std::size_t side = 0; side < sets.size(); ++side) {
      total = std::min(total + sets[side]->size_bytes(item[side].tensor), limits::max_total_bytes);
    }
  }
  // While one window is being visited, the others keep the storage busy.
  const unsigned lanes =
      total > window_bytes && window_bytes >= usual_window_bytes ? lane_count : 1;
  Dealer dealer(sets, items);
  aio::WorkerGroup group(session.context, phase, total);
  std::deque<Target> sinks;
  std::vector<checkpoint::Wanted> streamed;
  for (std::size_t index = 0; index < items.size(); ++index) {
    if (!is_streamed(sets, items[index])) continue;
    const auto take = [&, index](std::uint64_t number, std::span<const std::byte> bytes) {
      visit({index, number, {bytes}});
      group.advance(bytes.size());
    };
    const Cut& cut = items[index][0];
    const std::uint64_t size = sets[0]->size_bytes(cut.tensor);
    sinks.emplace_back(std::make_shared<ChunkSink>(size, cut.chunk_bytes, take), 0, size);
    streamed.push_back({nullptr, &sets[0]->tensors()[cut.tensor], &sinks.back(), 0});
  }
  if (!streamed.empty())
    group.run(1, [&](unsigned /*lane*/) { sets[0]->load(streamed, std::nullopt); });
  group.run(total == 0 ? 0 : lanes, [&](unsigned /*lane*/) {
    Window window(std::min(window_bytes / lanes, total), visit);
    for (dealer.fill(window); !window.empty(); dealer.fill(window)) {
      group.advance(window.visit_all(session.context, sets));
    }
  });
  session.overall = Progress{phase, total, total};
  for (const TensorSet* set : sets) set->confirm();
  session.context.report({});
  session.overall.reset();
}

} // namespace dscheckpoint::auditing
