// One rank's side of a save that a group makes together.
#pragma once

#include "checkpoint/background/save_queue.hpp"
#include "checkpoint/distributed/call_id.hpp"
#include "checkpoint/distributed/replica_assignment.hpp"
#include "checkpoint/write/writer.hpp"

namespace dscheckpoint::checkpoint {

class Rendezvous;

// Whether the options ask for more than the ordinary save.
inline bool has_group(const SaveOptions& options) {
  return options.group && options.group->size() > 1;
}

// Making one takes the group's turn for the path. However it fails, the other ranks are told.
class GroupSave : public std::enable_shared_from_this<GroupSave> {
public:
  GroupSave(const aio::Path& path, SaveOptions options, Duties duties = {});

  // Both throw an earlier failure in the queue only after they have made their own save. The ranks
  // notice one at different calls, and would else fail each other's saves by turns for ever.
  SaveResult run(Contents contents, SaveQueue* queue = nullptr);
  PendingSave start(SaveQueue& queue, Contents contents, const Deferred& deferred);

private:
  void withdrawing(const std::function<void()>& work);
  void divide(Contents& contents);
  SaveResult write(const Contents& contents);
  SaveResult lead(Rendezvous& rendezvous, const Contents& contents);
  SaveResult follow(Rendezvous& rendezvous, const Contents& contents);

  CallId call_;
  SaveOptions options_;
  Duties duties_;
  Holdings holdings_;
  std::atomic<bool> has_base_{false}; // rank 0 may name one after the capture has begun
  std::atomic<bool> attended_{false}; // by the writer or by a withdrawal, whichever came first
};

} // namespace dscheckpoint::checkpoint
