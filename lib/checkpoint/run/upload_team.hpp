// Lets each rank of a group upload its own shards of a step to the mirror.
//
// Rank 0's Uploader alone decides which step goes when. Each save has a call of its own, named by
// its ID, which rank 0 makes at most once. The other ranks look for the calls of their last few
// saves from a thread. Nothing depends on them: if one does not come within about ten seconds,
// rank 0 uploads the step alone.
#pragma once

#include "checkpoint/group/call_id.hpp"
#include "dscheckpoint/manager.hpp"

#include <condition_variable>
#include <deque>
#include <thread>

namespace dscheckpoint::checkpoint {

// Every rank has one. Threads may share it.
class UploadTeam {
public:
  // Returns null without a mirror, or without a group of several ranks. In a forked child the
  // result's deleter does nothing, because there is no thread to join.
  static std::shared_ptr<UploadTeam> make(const store::Place& root, const ManagerOptions& options);
  UploadTeam(const UploadTeam&) = delete;
  UploadTeam& operator=(const UploadTeam&) = delete;
  ~UploadTeam(); // calls finish()

  // Every rank calls it after each commit, and rank 0 before it queues the step. A step of fewer
  // than 32 blocks is not worth the messages, and is left to rank 0.
  void note_saved(const std::string& id, std::uint64_t stored_bytes);
  // For rank 0. Returns the call in which to offer that save, unless it has returned it before.
  std::optional<CallId> take_call(const std::string& id);

  // These two do nothing on rank 0. finish() waits for an upload that is under way, and briefly for
  // one that is expected. stop() cancels it. Afterwards only later saves are expected.
  void finish(const std::function<void()>& on_wait);
  void stop();

private:
  using Clock = std::chrono::steady_clock;

  UploadTeam(store::Place root, const ManagerOptions& options);
  [[nodiscard]] CallId call_for(const std::string& id) const;
  [[nodiscard]] Clock::duration group_interval() const;
  void serve(const IoOptions& io);

  const store::Place root_;
  const store::Place mirror_;
  const std::shared_ptr<Group> group_;
  const IoOptions io_;

  std::mutex mutex_; // guards all members below
  std::condition_variable changed_;
  std::deque<std::string> expected_; // the IDs of saves, the latest first
  Clock::time_point last_event_;     // a save, or the end of an upload
  bool is_running_ = false;
  std::atomic<bool> is_uploading_{false}; // set without the mutex
  std::shared_ptr<CancellationToken> token_;
  std::thread thread_;
};

} // namespace dscheckpoint::checkpoint
