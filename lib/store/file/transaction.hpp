// One save's hold on a directory, from its marker to the commit. See docs/architecture.md.
#pragma once

#include "aio/file.hpp"
#include "aio/paths.hpp"
#include "checkpoint/distributed/call_id.hpp"
#include "store/file/ownership.hpp"

namespace dscheckpoint::checkpoint {

// Unless the commit may have happened, the destructor removes all that the transaction made.
class Transaction {
public:
  // Refuses a destination that is taken, or on which a commit could not work.
  Transaction(aio::Context& context, const aio::Path& directory, bool overwrite);
  // Rank 0's, for a group. On failure it removes the shards of all ranks, and leaves a dead marker
  // for the last of them to remove.
  Transaction(aio::Context& context, const CallId& turn, bool overwrite);
  // Another rank's, which joins that one. It only adds files.
  Transaction(aio::Context& context, const CallId& turn, std::string id);
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;
  ~Transaction();

  [[nodiscard]] const std::string& id() const { return id_; }
  [[nodiscard]] const aio::Path& directory() const { return directory_; }

  // The path for a shard that the caller is about to create. Threads may call this side by side.
  // Of a group, rank r has the numbers r, r + size, r + 2 size and so on.
  aio::Path claim_shard(std::uint64_t number);
  aio::Path claim(std::string_view name); // the same for another file of this save's data
  // Whether this rank would give a shard that number. A base's other shards are other ranks'.
  [[nodiscard]] bool is_in_lane(std::string_view shard_name) const;
  void hand_over() { keep_files_ = true; } // to rank 0, which commits them or removes them

  // With every shard synced and closed: makes them and the manifest durable, still uncommitted.
  void stage(std::string_view manifest, bool read_back);
  void allow_overwrite() { overwrite_ = true; }
  void commit();

private:
  void begin();
  void check_destination();
  bool place_marker();
  [[noreturn]] void fail_fenced() const;
  void remove_files() noexcept;
  void remove_for_all() noexcept;
  [[nodiscard]] bool is_committed();

  aio::Context& context_;
  aio::Path directory_;
  bool overwrite_ = false;
  std::optional<CallId> call_;
  std::optional<aio::NewDirectories> new_directories_;
  std::string id_;
  aio::Path marker_;
  std::unique_ptr<aio::File> lock_; // the marker, open until the commit
  bool has_marker_ = false;
  FileNames vouched_; // by the manifest that is to be replaced
  std::string seal_;
  bool keep_files_ = false;
  std::mutex mutex_;
  std::vector<aio::Path> shards_;
};

} // namespace dscheckpoint::checkpoint
