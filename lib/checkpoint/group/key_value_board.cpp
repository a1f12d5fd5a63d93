// A key-value store cannot be listed, so each note is set under its own key and then announced by a
// line in a log. Every rank reads the log `news`. Only rank 0 reads the log `ranks`, whose size
// grows with the group.
#include "checkpoint/group/key_value_board.hpp"

#include "aio/ticker.hpp"
#include "base/failure.hpp"
#include "checkpoint/group/key_value_client.hpp"
#include "checkpoint/group/liveness.hpp"
#include "store/saves.hpp"

#include <sstream>

namespace dscheckpoint::checkpoint {
namespace {

// A parsed log. Maps the first word of a line to the ranks on such lines, in the log's order.
using Log = std::map<std::string, std::vector<std::uint32_t>>;

Log parse_log(const std::string& lines) {
  Log log;
  std::istringstream in(lines);
  std::string word;
  for (std::uint32_t rank = 0; in >> word >> rank;) log[word].push_back(rank);
  return log;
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
                         KeyValueClient(call_, stop).append(alive, text(" {}", ++count));
                       });
    return true;
  }

  // After a failed call, the logs and the verdict stay in the store for ranks that arrive late.
  void leave(const Departure& departure) override {
    heartbeat_.reset();
    if (keys_.is_down()) return;
    keys_.begin_parting();
    std::vector own{key_of(call_.rank, "alive"), key_of(call_.rank, "note")};
    if (departure.last) own.insert(own.end(), {note_key(Slot::verdict, 0), "news", "ranks"});
    keys_.remove(std::move(own));
    if (!departure.last) announce(call_.rank == 0 ? "news" : "ranks", "left");
  }

  void draft(const format::Note& note) override {
    draft_ = format::encode_note(note);
    if (!note.faults.empty()) keys_.begin_parting();
  }
  void discard_draft() override { draft_.clear(); }

  void post(Slot slot) override {
    if (slot == Slot::verdict) keys_.begin_parting();
    keys_.set(note_key(slot, call_.rank), std::move(draft_));
    if (slot == Slot::report) return announce("ranks", "part");
    announce("news", slot == Slot::broadcast ? "call" : "verdict");
    if (slot == Slot::broadcast || first_judge() == call_.rank) return;
    throw Error(Fault{.kind = ErrorKind::exists,
                      .cause = "another rank's verdict is there",
                      .path = to_utf8(call_.directory)});
  }

  std::optional<Listing> list() override {
    Log news = read_log("news");
    if (news.contains("verdict")) judge_ = news["verdict"].front();
    Listing listing{news.contains("call"), news.contains("verdict"), {}, news["left"]};
    if (call_.rank != 0) return listing;
    Log ranks = read_log("ranks");
    listing.reported = ranks["part"];
    listing.left = ranks["left"];
    listing.entered = ranks["entered"];
    return listing;
  }

  std::optional<format::Note> read(Slot slot, std::uint32_t rank) override {
    const std::optional<std::uint32_t> author = slot == Slot::verdict ? first_judge() : rank;
    const std::optional<std::string> note =
        author ? keys_.get(note_key(slot, *author)) : std::nullopt;
    if (!note) return std::nullopt;
    return parsing(call_.directory, "Check the group's key-value store",
                   [&] { return format::decode_note(*note); });
  }

  std::optional<std::uint64_t> heartbeat(std::uint32_t rank) override {
    const std::optional<std::string> beats = keys_.get(key_of(rank, "alive"));
    return beats ? std::optional(beats->size()) : std::nullopt;
  }

  bool others_have_left() override { return read_log("ranks")["left"].size() + 1 >= call_.size; }

private:
  static std::string key_of(std::uint32_t rank, std::string_view what) {
    return text("{}.{}", rank, what);
  }

  static std::string note_key(Slot slot, std::uint32_t rank) {
    return key_of(rank, slot == Slot::verdict ? "verdict" : "note");
  }

  void announce(const std::string& log, std::string_view word) {
    keys_.append(log, text("{} {}\n", word, call_.rank));
  }
  Log read_log(const std::string& log) { return parse_log(keys_.get(log).value_or("")); }

  std::optional<std::uint32_t> first_judge() {
    if (judge_) return judge_;
    const std::vector<std::uint32_t> judges = read_log("news")["verdict"];
    return judges.empty() ? std::nullopt : std::optional(judges.front());
  }

  CallId call_;
  KeyValueClient keys_;
  std::string draft_;
  std::optional<std::uint32_t> judge_; // the rank whose verdict holds, once that is known
  std::optional<aio::Ticker> heartbeat_;
};

} // namespace

std::unique_ptr<store::NoteBoard> make_key_value_board(aio::Context& context, const CallId& call) {
  return std::make_unique<KeyValueBoard>(context, call);
}

} // namespace dscheckpoint::checkpoint
