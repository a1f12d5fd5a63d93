// Requests to a group's key-value store that the caller can give up on if the store hangs.
#pragma once

#include "checkpoint/group/call_id.hpp"

namespace dscheckpoint::checkpoint {

// Each request runs on a detached thread, and throws ErrorKind::incomplete if the store fails or
// does not answer within the timeout. After that, every request fails at once. Keys are relative
// to the call's `key_prefix`. Only one thread may use a client.
class KeyValueClient {
public:
  // `stop` is called while a request waits for its answer, and may throw to end the wait.
  KeyValueClient(const CallId& call, std::function<void()> stop)
      : call_(call), timeout_(call.timeout), stop_(std::move(stop)) {}

  std::optional<std::string> get(const std::string& key);
  void set(const std::string& key, std::string value);
  // A store may append by compare-and-set, and then loses a value that equals the key's own.
  void append(const std::string& key, std::string value);
  void remove(std::vector<std::string> keys);

  // For the last requests of a call whose outcome is settled: they ignore `stop`, and wait for ten
  // seconds at most.
  void begin_parting();
  [[nodiscard]] bool is_down() const { return is_down_; }

private:
  using Answer = std::optional<std::string>;
  using Request = std::function<Answer(KeyValueStore&, const std::string& key)>;

  Answer ask(const std::string& key, Request request);
  [[noreturn]] void fail_with(std::string_view why);

  const CallId& call_;
  std::chrono::milliseconds timeout_;
  std::function<void()> stop_;
  bool is_down_ = false;
};

// A `stop` function that checks only the caller's cancellation token. Context::poll() would also
// look for other ranks' failures, and so make further requests to the store.
std::function<void()> stop_on_cancellation(const IoOptions& options);

} // namespace dscheckpoint::checkpoint
