#include "checkpoint/run/upload_team.hpp"

#include "aio/system.hpp"
#include "aio/threads.hpp"
#include "checkpoint/copy/shared_copy.hpp"
#include "checkpoint/group/exchange.hpp"
#include "format/checksum.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {
namespace {

using std::chrono::milliseconds;

constexpr std::size_t most_expected_saves = 8;
constexpr milliseconds longest_look_interval(2000);

IoOptions without_progress(IoOptions io) {
  io.on_progress = nullptr; // that callback is for the caller's own operations
  return io;
}

} // namespace

std::shared_ptr<UploadTeam> UploadTeam::make(const store::Place& root,
                                             const ManagerOptions& options) {
  const std::shared_ptr<Group>& group = options.save.group;
  if (options.mirror.empty() || !group || group->size() == 1) return nullptr;
  return {new UploadTeam(root, options), [process = aio::process_id()](UploadTeam* team) {
            if (process == aio::process_id()) delete team;
          }};
}

UploadTeam::UploadTeam(store::Place root, const ManagerOptions& options)
    : root_(std::move(root)), mirror_(options.mirror), group_(options.save.group),
      io_(without_progress(options.save.io)) {}

UploadTeam::~UploadTeam() { finish({}); }

// All ranks together look at most 2,000 times a second, as in a rendezvous.
UploadTeam::Clock::duration UploadTeam::group_interval() const {
  return milliseconds(5) + std::chrono::microseconds(500) * group_->size();
}

CallId UploadTeam::call_for(const std::string& id) const {
  CallId call(group_.get(), root_, Topic::exchange, CallId::Turn::peek);
  call.name_by(format::from_hex(id).value().high);
  call.timeout = std::min(call.timeout, std::chrono::ceil<milliseconds>(5 * longest_look_interval +
                                                                        8 * group_interval()));
  return call;
}

void UploadTeam::note_saved(const std::string& id, std::uint64_t stored_bytes) {
  constexpr std::uint64_t least_blocks = 32;
  if (stored_bytes < least_blocks * io_.block_size_bytes) return;
  const std::lock_guard lock(mutex_);
  expected_.push_front(id);
  if (expected_.size() > most_expected_saves) expected_.pop_back();
  last_event_ = Clock::now();
  changed_.notify_all();
  if (group_->rank() == 0 || is_running_) return;
  if (thread_.joinable()) thread_.join();
  IoOptions io = io_;
  io.cancellation = token_ = std::make_shared<CancellationToken>();
  try {
    thread_ = aio::start_thread([this, io] { serve(io); });
    is_running_ = true;
  } catch (const Error&) {} // rank 0 does without this rank
}

std::optional<CallId> UploadTeam::take_call(const std::string& id) {
  const std::lock_guard lock(mutex_);
  return std::erase(expected_, id) > 0 ? std::optional(call_for(id)) : std::nullopt;
}

void UploadTeam::serve(const IoOptions& io) {
  std::unique_lock lock(mutex_);
  // stop() takes the thread away. A save that ends meanwhile must not keep it running.
  while (!expected_.empty() && thread_.joinable()) {
    for (const std::string& id : std::deque(expected_)) {
      lock.unlock();
      bool is_offered = false;
      try {
        const CallId call = call_for(id);
        is_offered = is_awaited(call, io);
        if (is_offered) {
          is_uploading_ = true;
          aio::Context context(io);
          follow_shared_copy(context, call, root_, mirror_);
        }
      } catch (const std::exception&) {} // rank 0 learns of it, or times out, and warns
      lock.lock();
      if (!is_offered) continue;
      std::erase(expected_, id);
      last_event_ = Clock::now();
      is_uploading_ = false;
    }
    if (expected_.empty()) break;
    const Clock::duration pause = group_interval() * static_cast<int>(expected_.size());
    changed_.wait_for(lock, pause + std::min<Clock::duration>((Clock::now() - last_event_) / 8,
                                                              longest_look_interval));
  }
  is_running_ = false;
  changed_.notify_all();
}

void UploadTeam::finish(const std::function<void()>& on_wait) {
  const Clock::duration patience = longest_look_interval + 2 * group_interval();
  std::unique_lock lock(mutex_);
  while (is_running_ && (is_uploading_ || Clock::now() < last_event_ + patience)) {
    changed_.wait_for(lock, aio::report_interval);
    lock.unlock();
    if (on_wait) on_wait();
    lock.lock();
  }
  lock.unlock();
  stop();
}

void UploadTeam::stop() {
  if (group_->rank() == 0) return;
  std::unique_lock lock(mutex_);
  expected_.clear();
  if (token_) token_->cancel();
  changed_.notify_all();
  std::thread thread = std::move(thread_);
  lock.unlock();
  if (thread.joinable()) thread.join();
}

} // namespace dscheckpoint::checkpoint
