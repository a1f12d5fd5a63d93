// Requests to a group's key-value store that the caller can give up on if the store hangs.
#pragma once

#include "checkpoint/group/call_id.hpp"

namespace dscheckpoint::checkpoint {

// The requests run in order on the client's own detached thread. Only get() and flush() wait, for
// all requests so far. They throw ErrorKind::incomplete if the store fails or does not answer
// within the timeout, and after that every wait fails at once. Keys are relative to the call's
// `key_prefix`. Only one thread may use a client.
class KeyValueClient {
public:
  using Value = std::optional<std::string>;

  // `stop` is called during a wait, and may throw to end it.
  KeyValueClient(const CallId& call, std::function<void()> stop);
  KeyValueClient(const KeyValueClient&) = delete;
  KeyValueClient& operator=(const KeyValueClient&) = delete;
  ~KeyValueClient(); // drops the requests that have not begun

  Value get(const std::string& key) { return get_all({key}).front(); }
  std::vector<Value> get_all(const std::vector<std::string>& keys);
  void set(const std::string& key, std::string value);
  // A store may append by compare-and-set, and then loses a value that equals the key's own.
  void append(const std::string& key, std::string value);
  void remove(const std::vector<std::string>& keys);
  void flush();

  // For the last requests of a call whose outcome is settled: their waits ignore `stop`, and last
  // for ten seconds at most.
  void begin_parting();
  [[nodiscard]] bool is_down() const { return is_down_; }

private:
  using Request = std::function<void(KeyValueStore&)>;
  struct Requests;

  void send(Request request);
  [[noreturn]] void fail_with(std::string_view why);

  const CallId& call_;
  std::chrono::milliseconds timeout_;
  std::function<void()> stop_;
  std::shared_ptr<Requests> requests_; // shared with the thread, which starts at the first request
  bool is_down_ = false;
};

// A `stop` function that checks only the caller's cancellation token. Context::poll() would also
// look for other ranks' failures, and so make further requests to the store.
std::function<void()> stop_on_cancellation(const IoOptions& options);

} // namespace dscheckpoint::checkpoint
