#include "checkpoint/group/key_value_client.hpp"

#include "aio/threads.hpp"
#include "base/failure.hpp"

#include <future>

namespace dscheckpoint::checkpoint {

std::optional<std::string> KeyValueClient::get(const std::string& key) {
  return ask(key, [](KeyValueStore& store, const std::string& whole) { return store.get(whole); });
}

void KeyValueClient::set(const std::string& key, std::string value) {
  ask(key, [value = std::move(value)](KeyValueStore& store, const std::string& whole) {
    store.set(whole, value);
    return Answer();
  });
}

void KeyValueClient::append(const std::string& key, std::string value) {
  ask(key, [value = std::move(value)](KeyValueStore& store, const std::string& whole) {
    store.append(whole, value);
    return Answer();
  });
}

void KeyValueClient::remove(std::vector<std::string> keys) {
  ask("", [keys = std::move(keys)](KeyValueStore& store, const std::string& prefix) {
    for (const std::string& key : keys) store.remove(prefix + key);
    return Answer();
  });
}

void KeyValueClient::begin_parting() {
  timeout_ = std::min<std::chrono::milliseconds>(timeout_, std::chrono::seconds(10));
  stop_ = nullptr;
}

KeyValueClient::Answer KeyValueClient::ask(const std::string& key, Request request) {
  if (is_down_) fail_with("it has failed before");
  std::packaged_task<Answer()> task(
      [store = call_.key_value_store, whole = call_.key_prefix + key,
       request = std::move(request)] { return request(*store, whole); });
  std::future<Answer> answer = task.get_future();
  aio::start_thread(std::move(task)).detach();
  // Count wait intervals, not elapsed time, so that suspending the job causes no timeout.
  for (std::chrono::milliseconds waited{};
       answer.wait_for(aio::report_interval) != std::future_status::ready;
       waited += aio::report_interval) {
    if (waited > timeout_) fail_with("it does not answer");
    try {
      if (stop_) stop_();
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

void KeyValueClient::fail_with(std::string_view why) {
  is_down_ = true;
  throw Error(Fault{
      .kind = ErrorKind::incomplete,
      .cause = text("the group's key-value store is gone: {}", why),
      .path = to_utf8(call_.directory),
      .advice = "The process that holds it, often rank 0, may have ended; see its own error"});
}

std::function<void()> stop_on_cancellation(const IoOptions& options) {
  if (!options.cancellation) return nullptr;
  return [token = options.cancellation] { token->check(); };
}

} // namespace dscheckpoint::checkpoint
