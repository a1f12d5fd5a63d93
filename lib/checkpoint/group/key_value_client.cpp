#include "checkpoint/group/key_value_client.hpp"

#include "aio/threads.hpp"
#include "base/failure.hpp"

#include <condition_variable>
#include <deque>
#include <utility>

namespace dscheckpoint::checkpoint {

struct KeyValueClient::Requests {
  std::mutex mutex;
  std::condition_variable sent;
  std::condition_variable finished;
  std::deque<Request> waiting;
  std::size_t unfinished = 0;
  std::optional<std::string> failure; // no request runs after one has failed
  bool is_closed = false;

  void serve(KeyValueStore& store) {
    std::unique_lock lock(mutex);
    while (!failure) {
      sent.wait(lock, [&] { return is_closed || !waiting.empty(); });
      if (is_closed) return;
      const Request request = std::move(waiting.front());
      waiting.pop_front();
      lock.unlock();
      std::optional<std::string> why;
      try {
        request(store);
      } catch (const std::exception& error) {
        why = error.what();
      } catch (...) {
        why = "it has thrown an exception of an unknown type";
      }
      lock.lock();
      failure = std::move(why);
      if (--unfinished == 0 || failure) finished.notify_one();
    }
  }
};

KeyValueClient::KeyValueClient(const CallId& call, std::function<void()> stop)
    : call_(call), timeout_(call.timeout), stop_(std::move(stop)) {}

KeyValueClient::~KeyValueClient() {
  if (!requests_) return;
  const std::lock_guard lock(requests_->mutex);
  requests_->is_closed = true;
  requests_->sent.notify_one();
}

std::vector<KeyValueClient::Value> KeyValueClient::get_all(const std::vector<std::string>& keys) {
  const auto values = std::make_shared<std::vector<Value>>(); // the request may outlive the wait
  send([values, keys, prefix = call_.key_prefix](KeyValueStore& store) {
    for (const std::string& key : keys) values->push_back(store.get(prefix + key));
  });
  flush();
  return std::move(*values);
}

void KeyValueClient::set(const std::string& key, std::string value) {
  send([whole = call_.key_prefix + key, value = std::move(value)](KeyValueStore& store) {
    store.set(whole, value);
  });
}

void KeyValueClient::append(const std::string& key, std::string value) {
  send([whole = call_.key_prefix + key, value = std::move(value)](KeyValueStore& store) {
    store.append(whole, value);
  });
}

void KeyValueClient::remove(const std::vector<std::string>& keys) {
  for (const std::string& key : keys) {
    send([whole = call_.key_prefix + key](KeyValueStore& store) { store.remove(whole); });
  }
}

void KeyValueClient::begin_parting() {
  timeout_ = std::min<std::chrono::milliseconds>(timeout_, std::chrono::seconds(10));
  stop_ = nullptr;
}

void KeyValueClient::send(Request request) {
  if (is_down_) fail_with("it has failed before");
  if (!requests_) {
    const auto requests = std::make_shared<Requests>();
    aio::start_thread([requests, store = call_.key_value_store] {
      requests->serve(*store);
    }).detach();
    requests_ = requests;
  }
  const std::lock_guard lock(requests_->mutex);
  requests_->waiting.push_back(std::move(request));
  ++requests_->unfinished;
  requests_->sent.notify_one();
}

void KeyValueClient::flush() {
  if (is_down_) fail_with("it has failed before");
  if (!requests_) return;
  Requests& requests = *requests_;
  // Count wait intervals, not elapsed time, so that suspending the job causes no timeout. The count
  // starts again whenever a request finishes.
  std::chrono::milliseconds waited{};
  std::unique_lock lock(requests.mutex);
  for (std::size_t unfinished = requests.unfinished;
       !requests.finished.wait_for(lock, aio::report_interval,
                                   [&] { return requests.unfinished == 0 || requests.failure; });
       lock.lock()) {
    const bool is_stuck = std::exchange(unfinished, requests.unfinished) == requests.unfinished;
    waited = is_stuck ? waited + aio::report_interval : std::chrono::milliseconds();
    lock.unlock();
    if (waited > timeout_) fail_with("it does not answer");
    try {
      if (stop_) stop_();
    } catch (...) {
      is_down_ = waited > std::chrono::milliseconds(500);
      throw;
    }
  }
  if (requests.failure) fail_with(*requests.failure);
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
