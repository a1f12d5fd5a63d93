// Many processes that save one checkpoint together. docs/distributed.md describes the protocol.
#pragma once

#include "dscheckpoint/error.hpp"

#include <chrono>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

namespace dscheckpoint {

namespace checkpoint {
struct CallId;
}

// A table of keys that all ranks reach, such as torch.distributed's store. Each call is atomic, and
// throws if it fails. Several threads call it at once, and one that hangs is left behind.
class KeyValueStore {
public:
  virtual ~KeyValueStore() = default;
  virtual void set(const std::string& key, const std::string& value) = 0;
  virtual void append(const std::string& key, const std::string& value) = 0; // it may be missing
  virtual std::optional<std::string> get(const std::string& key) = 0;        // it does not wait
  virtual void remove(const std::string& key) = 0;                           // it may be missing
};

// One rank's membership of a job. Every rank must see the same file system or bucket. The ranks
// talk through the checkpoint's folder, or through a key-value store. Threads may share it.
//
// Give it to a save in SaveOptions::group. Every rank then makes the same calls for a path, in the
// same order: its n-th call meets the others' n-th. A return on any rank means that the whole
// checkpoint is committed and durable, and an exception on one makes the others throw. So a call
// that throws an earlier background save's failure has made, or started, its own save all the same.
class Group {
public:
  // `job` is any text that is the same on all ranks, and that no other group or earlier launch has
  // used: a random number that rank 0 broadcasts, say. A rank that has not come, or has given no
  // sign of life, for `timeout` is named in an ErrorKind::incomplete. Slow work is a sign of life.
  Group(std::uint32_t rank, std::uint32_t size, std::string_view job,
        std::chrono::milliseconds timeout = std::chrono::minutes(10));

  [[nodiscard]] std::uint32_t rank() const { return rank_; }
  [[nodiscard]] std::uint32_t size() const { return size_; }
  // How many calls this rank has made for `path`, failed ones too.
  [[nodiscard]] std::uint64_t call_count(const std::filesystem::path& path) const;

  // Calls from now on talk through `store`; if it is null, through the checkpoint's folder. All
  // ranks must set it between the same two calls. In a store, calls are matched by the last part of
  // their path.
  void set_store(std::shared_ptr<KeyValueStore> store);

  // Stands in for a call that this rank cannot make, so that the others throw `why` at once and
  // not after the timeout. It waits for nobody.
  void withdraw(const std::filesystem::path& path, const Fault& why, const IoOptions& options = {});

private:
  friend struct checkpoint::CallId;

  std::uint32_t rank_;
  std::uint32_t size_;
  std::string job_id_;
  std::chrono::milliseconds timeout_;
  mutable std::mutex mutex_;
  std::map<std::filesystem::path, std::uint64_t> call_counts_;
  std::shared_ptr<KeyValueStore> store_;
  std::map<std::filesystem::path, std::uint64_t> counts_by_name_;
};

} // namespace dscheckpoint
