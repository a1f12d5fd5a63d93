// A file system in memory that promises only what POSIX does, and can lose its power.
//
// A file's sync makes its bytes and size durable, and a directory's sync its entries; neither does
// anything for the other. Of the changes that were not synced, any may survive a cut and any may
// be lost, whatever their order, and a write may survive in some of its sectors only. A rename
// within one directory is atomic.
#pragma once

#include "aio/os.hpp"

#include <map>
#include <mutex>

namespace dscheckpoint::testing {

// All that a disk and its cache hold at one moment. Copies are cheap.
struct DiskImage {
  using Bytes = std::shared_ptr<const std::string>;
  using Entries = std::map<std::string, std::size_t>; // name -> index of its node
  static constexpr std::size_t no_node = SIZE_MAX;

  struct Content {
    Bytes bytes = std::make_shared<std::string>();
    Entries entries;
  };
  // A write of `bytes`, new `entries` (no_node removes one), or else a resize to `offset`.
  struct Change {
    std::uint64_t offset = 0;
    Bytes bytes;
    Entries entries;
  };
  struct Node {
    bool directory = false;
    Content cached;
    Content durable;
    std::vector<Change> unsynced;
  };

  std::vector<Node> nodes{Node{.directory = true}}; // the first is the root

  [[nodiscard]] DiskImage settled() const; // as after a long quiet time
  // What power cuts at this moment may leave: nothing unsynced, everything, all names without
  // data, each change alone, all but each change, and `random_count` torn and shuffled subsets.
  [[nodiscard]] std::vector<DiskImage> after_power_cuts(unsigned random_count,
                                                        std::uint64_t seed) const;
};

// Relative paths start at the root. There are no symbolic links.
class SimulatedDisk final : public aio::Os {
public:
  using Path = aio::Path;
  using Status = aio::Status;
  using Handle = aio::Handle;

  explicit SimulatedDisk(DiskImage image = {}) : image_(std::move(image)) {}

  [[nodiscard]] DiskImage image() const;
  [[nodiscard]] unsigned version() const; // grows with every change of the image
  [[nodiscard]] bool has_unsynced(const Path& path) const;

  [[nodiscard]] Backend preferred_backend() const override { return Backend::threads; }
  Status make_queue(Backend backend, unsigned depth, std::unique_ptr<aio::Queue>& out) override;
  Status open(const Path& path, aio::Access access, bool direct, Handle& out,
              Status& direct_status) override;
  Status leave_direct(Handle) override { return {}; }
  aio::Completion transfer(const aio::Operation& operation) override;
  Status allocate(Handle handle, std::uint64_t size_bytes) override;
  Status resize(Handle handle, std::uint64_t size_bytes) override;
  Status advise(Handle, aio::Advice, std::uint64_t, std::uint64_t) override { return {}; }
  Status try_lock(Handle handle) override;
  Status status(Handle handle, aio::FileStatus& out) override;
  Status sync(Handle handle) override;
  Status close(Handle handle) override;
  Status status(const Path& path, bool follow_link, aio::FileStatus& out) override;
  Status volume_status(const Path& path, aio::VolumeStatus& out) override;
  Status list(const Path& directory, std::vector<std::string>& names) override;
  Status make_directory(const Path& path) override;
  Status rename(const Path& from, const Path& to, bool replace) override;
  Status link(const Path& from, const Path& to) override;
  Status remove(const Path& path) override;
  Status remove_directory(const Path& path) override;
  Status sync_directory(const Path& path) override;

private:
  [[nodiscard]] std::size_t find(const Path& path) const;
  [[nodiscard]] aio::FileStatus status_of_node(std::size_t node) const;
  Status add_name(const Path& path, std::size_t node, const char* call);
  Status add_node(const Path& path, bool directory, const char* call);
  Status remove_name(const Path& path, bool directory, const char* call);
  void change(std::size_t node, DiskImage::Change change);
  void make_durable(std::size_t node);

  mutable std::mutex mutex_;
  DiskImage image_;
  unsigned version_ = 0;
  std::map<Handle, std::size_t> handles_;
  std::map<std::size_t, Handle> locks_;
  Handle next_handle_ = 1;
};

} // namespace dscheckpoint::testing
