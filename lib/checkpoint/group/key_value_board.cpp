// A key-value store cannot be listed, so each note is announced by an entry in a log. A short note
// is part of its entry, and a long one has a key of its own. Every rank reads the log `news`. Only
// rank 0 reads the log `ranks`, in which all ranks enter and leave, and its children report. Any
// other rank R that has children reads their reports in the log `R.inbox`.
#include "checkpoint/group/key_value_board.hpp"

#include "aio/ticker.hpp"
#include "base/failure.hpp"
#include "checkpoint/group/key_value_client.hpp"
#include "checkpoint/group/liveness.hpp"
#include "store/saves.hpp"

#include <algorithm>
#include <sstream>
#include <utility>

namespace dscheckpoint::checkpoint {
namespace {

// All ranks read the logs again and again, so the notes in them may fill only this much.
constexpr std::size_t logged_note_bytes = 32 << 10;

struct LogEntry {
  std::uint32_t rank = 0;
  std::string note; // empty if there is none, or if it has a key of its own
};

// A parsed log. Maps the first word of an entry to such entries, in the log's order.
using Log = std::map<std::string, std::vector<LogEntry>>;

// An entry is a line with a word, a rank and a size, and then a note of that size.
Log parse_log(const KeyValueClient::Value& value) {
  Log log;
  std::istringstream in(value.value_or(""));
  std::string word;
  std::size_t size = 0;
  for (LogEntry entry; in >> word >> entry.rank >> size && size <= logged_note_bytes;) {
    entry.note.resize(size);
    if (!in.ignore().read(entry.note.data(), static_cast<std::streamsize>(size))) break;
    log[word].push_back(entry);
  }
  return log;
}

std::vector<std::uint32_t> ranks_in(const std::vector<LogEntry>& entries) {
  std::vector<std::uint32_t> ranks;
  ranks.reserve(entries.size());
  for (const LogEntry& entry : entries) ranks.push_back(entry.rank);
  return ranks;
}

class KeyValueBoard final : public store::NoteBoard {
public:
  KeyValueBoard(aio::Context& context, CallId call)
      : call_(std::move(call)), keys_(call_, stop_on_cancellation(context.options())) {}

  [[nodiscard]] const aio::Path& path() const override { return call_.directory; }

  // Poll less often, as a request to a store implemented in Python takes the training loop's GIL.
  [[nodiscard]] std::chrono::milliseconds least_poll_interval() const override {
    return std::chrono::milliseconds(10);
  }

  bool is_in_use() override { return keys_.get("news") || keys_.get("ranks"); }

  bool enter() override {
    const std::string alive = key_of(call_.rank, "alive");
    const std::string nonce = store::new_id();
    keys_.append(alive, nonce);
    if (!keys_.get(alive).value_or("").starts_with(nonce)) return false;
    if (call_.rank != 0) announce("ranks", "entered");
    heartbeat_.emplace(Clock::duration(call_.timeout) / store::heartbeats_per_timeout,
                       [this, alive, count = 0U](const std::atomic<bool>& ending) mutable {
                         const auto stop = [&] {
                           if (ending) fail(ErrorKind::interrupted, "the call has ended");
                         };
                         KeyValueClient client(call_, stop);
                         client.append(alive, text(" {}", ++count));
                         client.flush();
                       });
    return true;
  }

  // After a failed call, the logs and the verdict stay in the store for ranks that arrive late.
  void leave(const Departure& departure) override {
    heartbeat_.reset();
    if (keys_.is_down()) return;
    keys_.begin_parting();
    keys_.remove({key_of(call_.rank, "alive")});
    for (const Slot slot : keyed_notes_) {
      if (slot.kind != Slot::verdict || departure.last) keys_.remove({note_key(slot, call_.rank)});
    }
    if (departure.last) keys_.remove({"news", "ranks"});
    if (call_.rank != 0 && has_children_) keys_.remove({inbox_of(call_.rank)});
    if (!departure.last) announce(call_.rank == 0 ? "news" : "ranks", "left");
    keys_.flush();
  }

  void draft(const format::Note& note) override {
    draft_ = format::encode_note(note);
    if (!note.faults.empty()) keys_.begin_parting();
  }
  void discard_draft() override { draft_.clear(); }

  void post(Slot slot) override {
    if (slot.kind == Slot::verdict) keys_.begin_parting();
    std::string note = std::exchange(draft_, {});
    if (note.size() > logged_note_bytes / call_.size) {
      keys_.set(note_key(slot, call_.rank), std::exchange(note, {}));
      keyed_notes_.push_back(slot);
    }
    announce(slot.kind == Slot::report ? inbox_of(call_.parent()) : "news", slot.word(), note);
    if (slot.kind != Slot::verdict) return;
    const LogEntry* first = find_entry(slot, 0);
    if (first != nullptr && first->rank == call_.rank) return;
    throw Error(Fault{.kind = ErrorKind::exists,
                      .cause = "another rank's verdict is there",
                      .path = to_utf8(call_.directory)});
  }

  std::optional<Listing> list(unsigned round) override {
    const auto logs =
        has_children_ ? keys_.get_all({"news", inbox_of(call_.rank)}) : keys_.get_all({"news"});
    news_ = parse_log(logs.front());
    Listing listing{.left = ranks_in(news_["left"])};
    listing.note_words([&](Slot slot) { return !news_[slot.word()].empty(); });
    if (!has_children_) return listing;
    inbox_ = parse_log(logs.back());
    listing.reported = ranks_in(inbox_[Slot{Slot::report, round}.word()]);
    if (call_.rank != 0) return listing;
    listing.left = ranks_in(inbox_["left"]);
    listing.entered = ranks_in(inbox_["entered"]);
    return listing;
  }

  std::optional<format::Note> read(Slot slot, std::uint32_t rank) override {
    const LogEntry* entry = find_entry(slot, rank);
    if (entry == nullptr) return std::nullopt;
    const KeyValueClient::Value note =
        entry->note.empty() ? keys_.get(note_key(slot, entry->rank)) : entry->note;
    if (!note) return std::nullopt;
    return parsing(call_.directory, "Check the group's key-value store",
                   [&] { return format::decode_note(*note); });
  }

  std::optional<std::uint64_t> heartbeat(std::uint32_t rank) override {
    const std::optional<std::string> beats = keys_.get(key_of(rank, "alive"));
    return beats ? std::optional(beats->size()) : std::nullopt;
  }

  bool others_have_left() override {
    return parse_log(keys_.get("ranks"))["left"].size() + 1 >= call_.size;
  }

private:
  static std::string key_of(std::uint32_t rank, std::string_view what) {
    return text("{}.{}", rank, what);
  }

  static std::string note_key(Slot slot, std::uint32_t rank) { return key_of(rank, slot.word()); }
  static std::string inbox_of(std::uint32_t rank) {
    return rank == 0 ? "ranks" : key_of(rank, "inbox");
  }

  void announce(const std::string& log, std::string_view word, std::string_view note = {}) {
    keys_.append(log, text("{} {} {}\n{}", word, call_.rank, note.size(), note));
  }

  // Only a verdict may be asked for before a listing has shown it.
  const LogEntry* find_entry(Slot slot, std::uint32_t rank) {
    const std::string word = slot.word();
    if (slot.kind == Slot::report) {
      const auto found = std::ranges::find(inbox_[word], rank, &LogEntry::rank);
      return found == inbox_[word].end() ? nullptr : &*found;
    }
    if (slot.kind == Slot::verdict && news_[word].empty()) news_ = parse_log(keys_.get("news"));
    return news_[word].empty() ? nullptr : &news_[word].front();
  }

  CallId call_;
  bool has_children_ = !call_.children().empty();
  KeyValueClient keys_;
  std::string draft_;
  std::vector<Slot> keyed_notes_; // this rank's notes that have keys of their own
  Log news_;                      // as it was last read
  Log inbox_;                     // likewise
  std::optional<aio::Ticker> heartbeat_;
};

} // namespace

std::unique_ptr<store::NoteBoard> make_key_value_board(aio::Context& context, const CallId& call) {
  return std::make_unique<KeyValueBoard>(context, call);
}

} // namespace dscheckpoint::checkpoint
