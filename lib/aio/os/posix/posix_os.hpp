// The calls that Linux and macOS make in the same way.
#pragma once

#include "aio/os.hpp"

#include <cerrno>

namespace dscheckpoint::aio {

inline Status checked(long result, const char* call) {
  return result < 0 ? status_of(errno, call) : Status{};
}

inline int fd(Handle handle) { return static_cast<int>(handle); }

class PosixOs : public Os {
public:
  Status open(const Path& path, Access access, bool direct, Handle& out,
              Status& direct_status) override;
  Completion transfer(const Operation& operation) override;
  Status resize(Handle handle, std::uint64_t size_bytes) override;
  Status try_lock(Handle handle) override;
  Status test_lock(Handle handle) override;
  Status status(Handle handle, FileStatus& out) override;
  Status flush(Handle handle) override;
  Status close(Handle handle) override;
  Status status(const Path& path, bool follow_link, FileStatus& out) override;
  Status list(const Path& directory, std::vector<std::string>& names) override;
  Status make_directory(const Path& path) override;
  Status link(const Path& from, const Path& to) override;
  Status read_link(const Path& path, Path& out) override;
  Status remove(const Path& path) override;
  Status remove_directory(const Path& path) override;
  Status sync_directory(const Path& path) override;
  Status create_limited(const Path& path, Sharing sharing, bool direct, Handle& out,
                        Status& direct_status) override;
  Status make_limited_directory(const Path& path, Sharing sharing) override;
  Status permissions(const Path& path, Permissions& out) override;
  Status real_path(const Path& path, Path& out) override;
  Status set_owner(Handle handle, std::uint32_t owner, std::uint32_t group) override;
  Status set_mode(Handle handle, const Permissions& permissions) override;

private:
  Status open_with_mode(const Path& path, Access access, unsigned mode, bool direct, Handle& out,
                        Status& direct_status);
  // Like leave_direct(), it sets all of the file's status flags.
  virtual Status enter_direct(Handle handle) = 0;
};

} // namespace dscheckpoint::aio
