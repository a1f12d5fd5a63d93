// One save's hold on a directory, from its marker to the commit. See docs/architecture.md.
#pragma once

#include "aio/file.hpp"
#include "aio/paths.hpp"

namespace dscheckpoint::checkpoint {

std::string new_id();

// Unless the commit may have happened, the destructor removes all that the attempt made.
class Attempt {
public:
  // Refuses a destination that is taken, or on which a commit could not work.
  Attempt(aio::Context& context, const aio::Path& directory, bool overwrite);
  Attempt(const Attempt&) = delete;
  Attempt& operator=(const Attempt&) = delete;
  ~Attempt();

  [[nodiscard]] const std::string& id() const { return id_; }
  [[nodiscard]] const aio::Path& directory() const { return directory_; }

  // The path for a shard that the caller is about to create. Threads may call this side by side.
  aio::Path claim_shard(std::uint64_t number);
  aio::Path claim(std::string_view name); // the same for another file of this save's data

  // With every shard synced and closed: makes them and the manifest durable, still uncommitted.
  void stage(std::string_view manifest, bool read_back);
  void commit();

private:
  void check_destination();
  bool place_marker();
  void remove_files() noexcept;
  [[nodiscard]] bool is_committed();

  aio::Context& context_;
  aio::Path directory_;
  bool overwrite_;
  aio::NewDirectories new_directories_;
  std::string id_;
  aio::Path marker_;
  std::unique_ptr<aio::File> lock_;
  std::string seal_;
  bool keep_files_ = false;
  std::mutex mutex_;
  std::vector<aio::Path> shards_;
};

} // namespace dscheckpoint::checkpoint
