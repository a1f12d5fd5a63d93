// Work in progress that is known by a locked file, so that others can clear it away after a kill.
#pragma once

#include "aio/file.hpp"

namespace dscheckpoint::store {

// A lock can lie, as on NFS, so it is only a hint. Safety comes from the fence: the work ends by
// renaming one path, and whoever clears it away first renames that same path. Only one succeeds.
class Lease {
public:
  struct Terms {
    std::string_view work; // for messages: "save"
    aio::Path folder;
    std::function<std::string(const std::string& id)> lock_name;
    // Runs with the lock held. Returns false if the file was cleared away before it was locked.
    std::function<bool()> confirm;
    std::function<void()> give_back; // removes what a try that has failed has made
  };

  // Draws an ID, and creates and locks its file, until nobody has come between those two.
  void acquire(aio::Context& context, const Terms& terms);
  void release() { file_.reset(); } // the file stays

  [[nodiscard]] const std::string& id() const { return id_; } // empty until a file is created
  [[nodiscard]] aio::File& file() const { return *file_; }

  // Whether a process holds the lock, or the file system cannot tell.
  static bool may_be_held(aio::Context& context, const aio::Path& lock);

  enum class Fence { held, gone, fenced };
  // Unless the lock may be held, renames `from`, so that its owner can no longer finish.
  static Fence fence(aio::Context& context, const aio::Path& lock, const aio::Path& from,
                     const aio::Path& to);

private:
  bool try_to_acquire(aio::Context& context, const Terms& terms);

  std::string id_;
  std::unique_ptr<aio::File> file_;
};

} // namespace dscheckpoint::store
