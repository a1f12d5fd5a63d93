// A key-value store cannot be listed, so each note is set under its own key and then announced by a
// line in a log. Every rank reads the log `news`. Only rank 0 reads the log `ranks`, whose size
// grows with the group.
#include "checkpoint/group/key_value_board.hpp"

#include "aio/ticker.hpp"
#include "base/failure.hpp"
#include "checkpoint/group/liveness.hpp"
#include "store/saves.hpp"

#include <future>
#include <sstream>

namespace dscheckpoint::checkpoint {
namespace {

constexpr std::chrono::seconds parting_timeout(10);

// A parsed log. Maps the first word of a line to the ranks on such lines, in the log's order.
using Log = std::map<std::string, std::vector<std::uint32_t>>;

Log parse_log(const std::string& lines) {
  Log log;
  std::istringstream in(lines);
  std::string word;
  for (std::uint32_t rank = 0; in >> word >> rank;) log[word].push_back(rank);
  return log;
}

// Sends one call's requests to the key-value store. Each request runs on a detached thread, so that
// the caller can give up on a store that hangs.
class Keys {
public:
  explicit Keys(const CallId& call) : call_(call) {}

  using Stop = std::function<void()>; // throws to end the wait for an answer

  template <class Request> auto ask(Clock::duration timeout, const Stop& stop, Request request) {
    using Result = decltype(request(*call_.key_value_store, std::string()));
    if (is_down_) fail_with("it has failed before");
    std::packaged_task<Result()> task(
        [store = call_.key_value_store, prefix = call_.key_prefix, request = std::move(request)] {
          return request(*store, prefix);
        });
    std::future<Result> answer = task.get_future();
    aio::start_thread(std::move(task)).detach();
    // Count wait intervals, not elapsed time, so that suspending the job causes no timeout.
    for (Clock::duration waited{};
         answer.wait_for(aio::report_interval) != std::future_status::ready;
         waited += aio::report_interval) {
      if (waited > timeout) fail_with("it does not answer");
      try {
        stop();
      } catch (...) {
        is_down_ = is_down_ || waited > std::chrono::milliseconds(500);
        throw;
      }
    }
    try {
      return answer.get();
    } catch (const std::exception& error) {
      fail_with(error.what());
    }
  }

  [[nodiscard]] bool is_down() const { return is_down_; }

private:
  [[noreturn]] void fail_with(std::string_view why) {
    is_down_ = true;
    throw Error(Fault{.kind = ErrorKind::incomplete,
                      .cause = text("the group's key-value store is gone: {}", why),
                      .path = to_utf8(call_.directory),
                      .advice = "The process that holds it, often rank 0, may have ended; see its "
                                "own error"});
  }

  const CallId& call_;
  bool is_down_ = false;
};

class KeyValueBoard final : public store::NoteBoard {
public:
  KeyValueBoard(aio::Context& context, CallId call)
      : context_(context), call_(std::move(call)), keys_(call_) {}

  [[nodiscard]] const aio::Path& path() const override { return call_.directory; }

  // Poll less often, as a request to a store implemented in Python takes the training loop's GIL.
  [[nodiscard]] std::chrono::milliseconds least_poll_interval() const override {
    return std::chrono::milliseconds(10);
  }

  bool enter() override {
    const std::string alive = key_of(call_.rank, "alive");
    const std::string nonce = store::new_id();
    append(alive, nonce);
    if (!get(alive).value_or("").starts_with(nonce)) return false;
    if (call_.rank != 0) announce("ranks", "entered");
    // Each heartbeat appends a different value, as a store may implement append by compare-and-set.
    heartbeat_.emplace(Clock::duration(call_.timeout) / store::heartbeats_per_timeout,
                       [this, alive, count = 0U](const std::atomic<bool>& ending) mutable {
                         const auto stop = [&] {
                           if (ending) fail(ErrorKind::interrupted, "the call has ended");
                         };
                         Keys(call_).ask(call_.timeout, stop,
                                         appending(alive, text(" {}", ++count)));
                       });
    return true;
  }

  // After a failed call, the logs and the verdict stay in the store for ranks that arrive late.
  void leave(const Departure& departure) override {
    heartbeat_.reset();
    if (keys_.is_down()) return;
    is_parting_ = true;
    remove(key_of(call_.rank, "alive"));
    remove(note_key(call_.rank == 0 ? Slot::broadcast : Slot::report, call_.rank));
    if (!departure.last) return announce(call_.rank == 0 ? "news" : "ranks", "left");
    remove(note_key(Slot::verdict, 0));
    remove("news");
    remove("ranks");
  }

  void draft(const format::Note& note) override {
    draft_ = format::encode_note(note);
    is_parting_ = is_parting_ || !note.faults.empty();
  }
  void discard_draft() override { draft_.clear(); }

  void post(Slot slot) override {
    is_parting_ = is_parting_ || slot == Slot::verdict;
    ask([key = note_key(slot, call_.rank), note = std::move(draft_)](
            KeyValueStore& store, const std::string& prefix) { store.set(prefix + key, note); });
    if (slot == Slot::report) return announce("ranks", "part");
    announce("news", slot == Slot::broadcast ? "call" : "verdict");
    if (slot == Slot::broadcast || first_judge() == call_.rank) return;
    throw Error(Fault{.kind = ErrorKind::exists,
                      .cause = "another rank's verdict is there",
                      .path = to_utf8(call_.directory)});
  }

  std::optional<Listing> list() override {
    Log news = read_log("news");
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
    const std::optional<std::string> note = author ? get(note_key(slot, *author)) : std::nullopt;
    if (!note) return std::nullopt;
    return parsing(call_.directory, "Check the group's key-value store",
                   [&] { return format::decode_note(*note); });
  }

  std::optional<std::uint64_t> heartbeat(std::uint32_t rank) override {
    const std::optional<std::string> beats = get(key_of(rank, "alive"));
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

  using Change = std::function<void(KeyValueStore&, const std::string&)>;

  static Change appending(std::string key, std::string value) {
    return [key = std::move(key), value = std::move(value)](KeyValueStore& store,
                                                            const std::string& prefix) {
      store.append(prefix + key, value);
    };
  }

  // Checks only the caller's token while waiting. Context::poll() would also look for other ranks'
  // failures, and so make further requests to the store.
  template <class Request>
  std::invoke_result_t<Request, KeyValueStore&, std::string> ask(Request request) {
    const auto stop = [&] {
      if (const auto& token = context_.options().cancellation; token && !is_parting_)
        token->check();
    };
    return keys_.ask(is_parting_ ? std::min<Clock::duration>(call_.timeout, parting_timeout)
                                 : call_.timeout,
                     stop, std::move(request));
  }

  std::optional<std::string> get(const std::string& key) {
    return ask(
        [key](KeyValueStore& store, const std::string& prefix) { return store.get(prefix + key); });
  }
  void append(const std::string& key, const std::string& value) { ask(appending(key, value)); }
  void remove(const std::string& key) {
    ask([key](KeyValueStore& store, const std::string& prefix) { store.remove(prefix + key); });
  }

  void announce(const std::string& log, std::string_view word) {
    append(log, text("{} {}\n", word, call_.rank));
  }
  Log read_log(const std::string& log) { return parse_log(get(log).value_or("")); }

  std::optional<std::uint32_t> first_judge() {
    const std::vector<std::uint32_t> judges = read_log("news")["verdict"];
    return judges.empty() ? std::nullopt : std::optional(judges.front());
  }

  aio::Context& context_;
  CallId call_;
  Keys keys_;
  std::string draft_;
  bool is_parting_ = false; // the outcome is settled, so cancellation is ignored
  std::optional<aio::Ticker> heartbeat_;
};

} // namespace

std::unique_ptr<store::NoteBoard> make_key_value_board(aio::Context& context, const CallId& call) {
  return std::make_unique<KeyValueBoard>(context, call);
}

} // namespace dscheckpoint::checkpoint
