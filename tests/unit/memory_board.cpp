#include "unit/memory_board.hpp"

#include "base/failure.hpp"

#include <map>
#include <set>

namespace dscheckpoint::testing {
namespace {

class MemoryBoard final : public store::NoteBoard {
public:
  MemoryBoard(store::Path path, store::Call call)
      : path_(std::move(path)), call_(std::move(call)) {}

  [[nodiscard]] const store::Path& path() const override { return path_; }

  bool enter() override {
    const std::lock_guard lock(mutex());
    return boards()[path_].heartbeats.try_emplace(call_.rank).second;
  }

  void leave(const Departure& departure) override {
    const std::lock_guard lock(mutex());
    const auto board = boards().find(path_);
    if (board == boards().end()) return;
    std::set<std::uint32_t>& left = board->second.left;
    left.insert(call_.rank);
    left.insert(departure.given_up_on.begin(), departure.given_up_on.end());
    if (left.size() == call_.size) boards().erase(board);
  }

  void draft(const format::Note& note) override { draft_ = note; }
  void discard_draft() override { draft_.reset(); }

  void post(Slot slot) override {
    const std::lock_guard lock(mutex());
    if (!boards()[path_].notes.try_emplace(key(slot, call_.rank), draft_.value()).second) {
      fail(ErrorKind::exists, "another note is there");
    }
  }

  std::optional<Listing> list(unsigned round) override {
    const std::lock_guard lock(mutex());
    if (!boards().contains(path_)) return std::nullopt;
    const Board& board = boards()[path_];
    Listing listing;
    listing.note_words([&](Slot slot) { return board.notes.contains(key(slot, 0)); });
    for (std::uint32_t rank = 0; rank < call_.size; ++rank) {
      if (board.notes.contains(key({Slot::report, round}, rank))) listing.reported.push_back(rank);
      if ((rank == 0) == (call_.rank == 0)) continue;
      if (board.left.contains(rank)) listing.left.push_back(rank);
    }
    return listing;
  }

  std::optional<format::Note> read(Slot slot, std::uint32_t rank) override {
    const std::lock_guard lock(mutex());
    if (!boards().contains(path_) || !boards()[path_].notes.contains(key(slot, rank))) return {};
    return boards()[path_].notes[key(slot, rank)];
  }

  // The ranks are threads of this process, so one that has entered lives until it leaves.
  std::optional<std::uint64_t> heartbeat(std::uint32_t rank) override {
    const std::lock_guard lock(mutex());
    if (!boards().contains(path_)) return std::nullopt;
    Board& board = boards()[path_];
    if (!board.heartbeats.contains(rank) || board.left.contains(rank)) return std::nullopt;
    return ++board.heartbeats[rank];
  }

  bool others_have_left() override {
    const std::lock_guard lock(mutex());
    return boards().contains(path_) && boards()[path_].left.size() + 1 >= call_.size;
  }

private:
  using Key = std::pair<std::string, std::uint32_t>;
  struct Board {
    std::map<Key, format::Note> notes;
    std::map<std::uint32_t, std::uint64_t> heartbeats;
    std::set<std::uint32_t> left;
  };

  static Key key(Slot slot, std::uint32_t rank) {
    return {slot.word(), slot.kind == Slot::report ? rank : 0};
  }
  static std::mutex& mutex() {
    static std::mutex shared;
    return shared;
  }
  static std::map<store::Path, Board>& boards() {
    static std::map<store::Path, Board> shared;
    return shared;
  }

  store::Path path_;
  store::Call call_;
  std::optional<format::Note> draft_;
};

} // namespace

std::unique_ptr<store::NoteBoard> make_memory_board(const store::Path& path,
                                                    const store::Call& call) {
  return std::make_unique<MemoryBoard>(path, call);
}

} // namespace dscheckpoint::testing
