// The base of an Os that changes a few calls of another, and passes on the rest.
#pragma once

#include "aio/os.hpp"

namespace dscheckpoint::aio {

class ForwardingOs : public Os {
public:
  explicit ForwardingOs(std::shared_ptr<Os> inner) : inner_(std::move(inner)) {}

  [[nodiscard]] Backend preferred_backend() const override { return inner_->preferred_backend(); }
  Status make_queue(Backend backend, unsigned depth, std::unique_ptr<Queue>& out) override {
    return inner_->make_queue(backend, depth, out);
  }

  Status open(const Path& path, Access access, bool direct, Handle& out,
              Status& direct_status) override {
    return inner_->open(forwarded(path), access, direct, out, direct_status);
  }
  Status leave_direct(Handle handle) override { return inner_->leave_direct(handle); }
  Completion transfer(const Operation& operation) override { return inner_->transfer(operation); }
  Status allocate(Handle handle, std::uint64_t size_bytes) override {
    return inner_->allocate(handle, size_bytes);
  }
  Status resize(Handle handle, std::uint64_t size_bytes) override {
    return inner_->resize(handle, size_bytes);
  }
  Status advise(Handle handle, Advice advice, std::uint64_t offset,
                std::uint64_t size_bytes) override {
    return inner_->advise(handle, advice, offset, size_bytes);
  }
  Status try_lock(Handle handle) override { return inner_->try_lock(handle); }
  Status test_lock(Handle handle) override { return inner_->test_lock(handle); }
  Status status(Handle handle, FileStatus& out) override { return inner_->status(handle, out); }
  bool is_cached(Handle handle, std::uint64_t size_bytes) override {
    return inner_->is_cached(handle, size_bytes);
  }
  Status sync(Handle handle) override { return inner_->sync(handle); }
  Status flush(Handle handle) override { return inner_->flush(handle); }
  Status close(Handle handle) override { return inner_->close(handle); }

  Status status(const Path& path, bool follow_link, FileStatus& out) override {
    return inner_->status(forwarded(path), follow_link, out);
  }
  Status volume_status(const Path& path, VolumeStatus& out) override {
    return inner_->volume_status(forwarded(path), out);
  }
  Status list(const Path& directory, std::vector<std::string>& names) override {
    return inner_->list(forwarded(directory), names);
  }
  Status make_directory(const Path& path) override {
    return inner_->make_directory(forwarded(path));
  }
  Status rename(const Path& from, const Path& to, bool replace) override {
    return inner_->rename(forwarded(from), forwarded(to), replace);
  }
  Status exchange(const Path& one, const Path& other) override {
    return inner_->exchange(forwarded(one), forwarded(other));
  }
  Status link(const Path& from, const Path& to) override {
    return inner_->link(forwarded(from), forwarded(to));
  }
  Status read_link(const Path& path, Path& out) override {
    return inner_->read_link(forwarded(path), out);
  }
  Status remove(const Path& path) override { return inner_->remove(forwarded(path)); }
  Status remove_directory(const Path& path) override {
    return inner_->remove_directory(forwarded(path));
  }
  Status sync_directory(const Path& path) override {
    return inner_->sync_directory(forwarded(path));
  }

  Status create_limited(const Path& path, Sharing sharing, bool direct, Handle& out,
                        Status& direct_status) override {
    return inner_->create_limited(forwarded(path), sharing, direct, out, direct_status);
  }
  Status make_limited_directory(const Path& path, Sharing sharing) override {
    return inner_->make_limited_directory(forwarded(path), sharing);
  }
  Status permissions(const Path& path, Permissions& out) override {
    return inner_->permissions(forwarded(path), out);
  }
  Status real_path(const Path& path, Path& out) override {
    return inner_->real_path(forwarded(path), out);
  }
  Status set_owner(Handle handle, std::uint32_t owner, std::uint32_t group) override {
    return inner_->set_owner(handle, owner, group);
  }
  Status set_mode(Handle handle, const Permissions& permissions) override {
    return inner_->set_mode(handle, permissions);
  }

  void pause(std::chrono::milliseconds duration) override { inner_->pause(duration); }

protected:
  // What the inner Os is given for each path.
  [[nodiscard]] virtual Path forwarded(const Path& path) const { return path; }

private:
  std::shared_ptr<Os> inner_;
};

} // namespace dscheckpoint::aio
