// A hidden folder for work that nobody may see half done, such as an export.
#pragma once

#include "store/file/lease.hpp"

namespace dscheckpoint::store {

// The folder is .dscheckpoint-ID, and a lock on .dscheckpoint-ID.lock shows that it is in use. The
// destructor removes both, with all that is still in the folder.
class Workspace {
public:
  // Fails if `home` cannot rename, so before any data is written. The folder keeps to `limit` as
  // well as to the context's privacy limit.
  Workspace(aio::Context& context, const aio::Path& home, aio::Audience limit = {});
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() { remove(); }

  [[nodiscard]] aio::Path path() const;
  void leave_behind() { left_behind_ = true; } // and say so in a warning

private:
  void remove() noexcept;

  aio::Context& context_;
  aio::Path home_;
  Lease lease_;
  bool left_behind_ = false;
};

// Removes the workspaces of processes that were killed, and nothing that only has such a name.
// Failures are warnings.
void clear_abandoned_workspaces(aio::Context& context, const aio::Path& home);

} // namespace dscheckpoint::store
