#include "audit/sweep.hpp"

#include "aio/worker_group.hpp"
#include "base/numbers.hpp"
#include "dscheckpoint/aio.hpp"

#include <algorithm>
#include <utility>

namespace dscheckpoint::auditing {
namespace {

constexpr std::size_t most_window_chunks = std::size_t{1} << 16;

// The chunks that are in memory together.
class Window {
public:
  Window(Session& session, const std::vector<TensorSet*>& sets,
         const std::function<void(const Chunk&)>& visit, std::uint64_t size_bytes)
      : session_(session), sets_(sets), visit_(visit), memory_(size_bytes) {}

  void add(std::size_t index, const SweepItem& item) {
    std::array<std::uint64_t, 2> sizes{};
    for (std::size_t side = 0; side < sets_.size(); ++side) {
      sizes[side] = sets_[side]->size_bytes(item[side].tensor);
    }
    const std::uint64_t count = divide_up(sizes[0], item[0].chunk_bytes);
    for (std::uint64_t first = 0; first < count;) {
      const auto bytes_of_next = [&](std::size_t side, std::uint64_t chunks) {
        const std::uint64_t step = item[side].chunk_bytes;
        return side < sets_.size() ? std::min(chunks * step, sizes[side] - first * step) : 0;
      };
      const auto needed = [&](std::uint64_t chunks) {
        return bytes_of_next(0, chunks) + bytes_of_next(1, chunks);
      };
      if (needed(1) > room() || chunks_.size() >= most_window_chunks) flush();
      const std::uint64_t taken =
          needed(count - first) <= room() ? count - first : room() / needed(1);
      const std::size_t start = chunks_.size();
      for (std::uint64_t i = 0; i < taken; ++i) chunks_.push_back({index, first + i});
      for (std::size_t side = 0; side < sets_.size(); ++side) {
        place(side, item[side], bytes_of_next(side, taken), std::span(chunks_).subspan(start));
      }
      first += taken;
    }
  }

  void flush() {
    if (chunks_.empty()) return;
    for (std::size_t side = 0; side < sets_.size(); ++side) {
      sets_[side]->read(ranges_[side]);
      ranges_[side].clear();
    }
    aio::WorkerGroup(session_.context, {}, 0).for_each(chunks_.size(), 0, [&](std::size_t i, auto) {
      visit_(chunks_[i]);
    });
    chunks_.clear();
    session_.overall->bytes_done += std::exchange(used_bytes_, 0);
  }

private:
  [[nodiscard]] std::uint64_t room() const { return memory_.size() - used_bytes_; }

  void place(std::size_t side, const Cut& cut, std::size_t size, std::span<Chunk> chunks) {
    std::span rest = memory_.bytes().subspan(used_bytes_, size);
    used_bytes_ += size;
    ranges_[side].push_back({cut.tensor, chunks.front().number * cut.chunk_bytes, rest});
    for (Chunk& chunk : chunks) {
      chunk.bytes[side] = rest.first(std::min(rest.size(), cut.chunk_bytes));
      rest = rest.subspan(chunk.bytes[side].size());
    }
  }

  Session& session_;
  const std::vector<TensorSet*>& sets_;
  const std::function<void(const Chunk&)>& visit_;
  aio::Buffer memory_;
  std::size_t used_bytes_ = 0;
  std::array<std::vector<TensorRange>, 2> ranges_;
  std::vector<Chunk> chunks_;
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
  session.overall = Progress{phase, 0, total};
  {
    Window window(session, sets, visit, std::min(window_bytes, total));
    for (std::size_t i = 0; i < items.size(); ++i) window.add(i, items[i]);
    window.flush();
  }
  for (const TensorSet* set : sets) set->confirm();
  session.context.report({});
  session.overall.reset();
}

} // namespace dscheckpoint::auditing
