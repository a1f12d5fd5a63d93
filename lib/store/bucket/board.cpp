#include "store/bucket/board.hpp"

#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"
#include "format/names.hpp"
#include "store/bucket/heartbeat.hpp"
#include "store/saves.hpp"

#include <algorithm>
#include <charconv>

namespace dscheckpoint::store::bucket {
namespace {

// Ranks without children list only the top, which has rank 0's objects and the verdict.
constexpr std::string_view others_prefix = "ranks/";

std::string name_for(std::uint32_t rank, std::string_view what) {
  return text("{}{}.{}", rank == 0 ? "" : others_prefix, rank, what);
}

std::optional<std::uint32_t> rank_in(std::string_view name, std::string_view what) {
  std::uint32_t rank = 0;
  const std::size_t skipped = name.starts_with(others_prefix) ? others_prefix.size() : 0;
  std::from_chars(name.begin() + skipped, name.end(), rank);
  return name == name_for(rank, what) ? std::optional(rank) : std::nullopt;
}

bool belongs_on_board(const Entry& entry) {
  using Slot = NoteBoard::Slot;
  const auto is_broadcast = [&](Slot slot) { return entry.name == slot.word(); };
  const auto is_report = [&](Slot slot) { return rank_in(entry.name, slot.word()).has_value(); };
  return is_broadcast({Slot::verdict}) || rank_in(entry.name, "alive") ||
         rank_in(entry.name, "left") ||
         std::ranges::any_of(Slot::all_of(Slot::broadcast), is_broadcast) ||
         std::ranges::any_of(Slot::all_of(Slot::report), is_report);
}

void remove_board(const Folder& board, const std::vector<Entry>& entries) {
  std::vector<std::string> names;
  for (const Entry& entry : entries) {
    if (belongs_on_board(entry)) names.push_back(entry.name);
  }
  board.remove_all(names);
}

class BucketBoard final : public NoteBoard {
public:
  BucketBoard(Folder folder, Call call) : folder_(std::move(folder)), call_(std::move(call)) {}

  [[nodiscard]] const Path& path() const override { return folder_.path(); }

  // Each look is a request that is paid for, so a group makes about 40 a second, or one for each
  // rank in two seconds.
  [[nodiscard]] std::chrono::milliseconds least_poll_interval() const override {
    return std::chrono::milliseconds(std::min<std::uint64_t>(25ULL * call_.size, 2000));
  }

  bool is_in_use() override { return !folder_.list(true).empty(); }

  bool enter() override {
    const std::string name = name_for(call_.rank, "alive");
    if (!folder_.put_if(name, new_id(), "")) return false;
    const Clock::duration interval =
        std::min(Clock::duration(call_.timeout) / heartbeats_per_timeout,
                 Clock::duration(folder_.settings().lease) / heartbeats_per_lease);
    heartbeat_.emplace(folder_, interval,
                       [name](const Folder& own) { own.put(name, bytes_of(new_id())); });
    return true;
  }

  void leave(const Departure& departure) override {
    heartbeat_.reset();
    const Folder folder = folder_.with(Patience::Kind::clearing);
    if (departure.last) return remove_board(folder, folder.list(true));
    if (!folder.head(name_for(call_.rank, "alive"))) return; // the board is gone
    for (const std::uint32_t rank : departure.given_up_on) folder.put(name_for(rank, "left"), {});
    folder.put(name_for(call_.rank, "left"), {});
    if (!folder.head(name_for(0, "left"))) return;
    const std::vector<Entry> entries = folder.list(true);
    if (count_left(entries) >= call_.size) remove_board(folder, entries);
  }

  void draft(const format::Note& note) override {
    draft_ = format::encode_note(note);
    tells_of_failure_ = !note.faults.empty();
  }
  void discard_draft() override { draft_.clear(); }

  void post(Slot slot) override {
    using Kind = Patience::Kind;
    const Kind kind = slot.kind != Slot::verdict ? Kind::usual
                      : tells_of_failure_        ? Kind::clearing
                                                 : Kind::steady;
    if (folder_.with(kind).put_if(name_of(slot, call_.rank), draft_, "")) return;
    throw Error(Fault{.kind = ErrorKind::exists,
                      .cause = "another note is there",
                      .operation = "PutObject",
                      .path = to_utf8(folder_.path_of(name_of(slot, call_.rank))),
                      .advice = "Give each launch and each group a job name of its own"});
  }

  std::optional<Listing> list(unsigned round) override {
    const std::vector<Entry> entries = folder_.list(!call_.children().empty());
    if (entries.empty()) return std::nullopt;
    Listing listing;
    listing.note_words(
        [&](Slot slot) { return std::ranges::count(entries, slot.word(), &Entry::name) > 0; });
    const std::string report = Slot{Slot::report, round}.word();
    for (const Entry& entry : entries) {
      if (const auto rank = rank_in(entry.name, report)) listing.reported.push_back(*rank);
      const auto left = rank_in(entry.name, "left");
      if (left && (*left == 0) != (call_.rank == 0)) listing.left.push_back(*left);
    }
    return listing;
  }

  std::optional<format::Note> read(Slot slot, std::uint32_t rank) override {
    const std::string name = name_of(slot, rank);
    const std::optional<Head> head = folder_.head(name, limits::max_manifest_bytes);
    if (!head) return std::nullopt;
    return parsing(folder_.path_of(name), "Save again",
                   [&] { return format::decode_note(head->start); });
  }

  std::optional<std::uint64_t> heartbeat(std::uint32_t rank) override {
    const std::optional<Head> head = folder_.head(name_for(rank, "alive"));
    return head ? std::optional(std::hash<std::string>()(head->etag)) : std::nullopt;
  }

  bool others_have_left() override {
    return count_left(folder_.with(Patience::Kind::clearing).list(true)) + 1 >= call_.size;
  }

private:
  static std::string name_of(Slot slot, std::uint32_t rank) {
    return slot.kind == Slot::report ? name_for(rank, slot.word()) : slot.word();
  }

  static std::size_t count_left(const std::vector<Entry>& entries) {
    return std::ranges::count_if(
        entries, [](const Entry& entry) { return rank_in(entry.name, "left").has_value(); });
  }

  Folder folder_;
  Call call_;
  std::string draft_;
  bool tells_of_failure_ = false;
  std::optional<Heartbeat> heartbeat_;
};

} // namespace

std::unique_ptr<NoteBoard> make_bucket_board(const Folder& place, const Call& call) {
  return std::make_unique<BucketBoard>(
      place.inner(format::rendezvous_name(call.job_id, call.serial)), call);
}

void collect_board(const Folder& place, std::string_view name, Collection& collection) {
  if (!format::rendezvous_serial(name) || collection.spared.covers(name)) return;
  tidying(place.context(), [&] {
    const Folder board = place.inner(name);
    std::vector<Entry> entries = board.list(true);
    std::erase_if(entries, std::not_fn(belongs_on_board));
    const auto is_recent = [&](const Entry& entry) { return entry.age <= place.settings().lease; };
    if (entries.empty() || std::ranges::any_of(entries, is_recent)) return;
    if (!collection.dry_run) remove_board(board, entries);
    collection.garbage.files.push_back(board.path());
    for (const Entry& entry : entries) collection.garbage.size_bytes += entry.size_bytes;
  });
}

} // namespace dscheckpoint::store::bucket
