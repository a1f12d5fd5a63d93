// Many processes that save one checkpoint together. docs/distributed.md describes the protocol.
#pragma once

#include "dscheckpoint/error.hpp"

#include <chrono>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

namespace dscheckpoint {

namespace checkpoint {
struct CallId;
}

// A key-value store that all ranks can reach, such as torch.distributed's. Each method must be
// atomic, and throw if it fails. Several threads call the store at once, and the library abandons a
// call that hangs.
class KeyValueStore {
public:
  virtual ~KeyValueStore() = default;
  virtual void set(const std::string& key, const std::string& value) = 0;
  // Appends to the key's value, creating the key if it is missing.
  virtual void append(const std::string& key, const std::string& value) = 0;
  virtual std::optional<std::string> get(const std::string& key) = 0; // never waits for the key
  virtual void remove(const std::string& key) = 0;                    // the key may be missing
};

// One rank's membership of a job. Every rank must see the same file system or bucket. The ranks
// communicate through the checkpoint's folder or a key-value store. Threads may share a Group.
//
// Pass the Group to a save in SaveOptions::group. All ranks must make the same calls for a path in
// the same order, because each rank's n-th call is matched with the others' n-th. A return on any
// rank means that the whole checkpoint is committed and durable, and an exception on one rank makes
// the others throw. To keep the ranks in step, a call that throws an earlier background save's
// failure has still made, or started, its own save.
class Group {
public:
  // `job` is any text that is the same on all ranks, and that no other group or earlier launch has
  // used, such as a random number that rank 0 broadcasts. If a rank has not joined a call, or has
  // sent no heartbeat, for `timeout`, the call throws an ErrorKind::incomplete that names the rank.
  // A rank that is only slow keeps sending heartbeats.
  Group(std::uint32_t rank, std::uint32_t size, std::string_view job,
        std::chrono::milliseconds timeout = std::chrono::minutes(10));
  // Makes a group that communicates through `store`, and needs no job name: the ranks agree on a
  // new one, even if the store still holds an earlier launch's keys. Returns when every rank has
  // made this call. Of `options`, only the cancellation token is used.
  Group(std::uint32_t rank, std::uint32_t size, std::shared_ptr<KeyValueStore> store,
        std::chrono::milliseconds timeout = std::chrono::minutes(10),
        const IoOptions& options = {});

  [[nodiscard]] std::uint32_t rank() const { return rank_; }
  [[nodiscard]] std::uint32_t size() const { return size_; }
  // Returns how many calls this rank has made for `path`, including failed calls.
  [[nodiscard]] std::uint64_t call_count(const std::filesystem::path& path) const;

  // Makes later calls communicate through `store`, or through the checkpoint's folder if `store` is
  // null. Every rank must do this at the same point in its sequence of calls. With a store, calls
  // are matched by the last component of their path.
  void set_store(std::shared_ptr<KeyValueStore> store);

  // Takes the place of a call that this rank cannot make, so that the other ranks throw `why` at
  // once instead of timing out. Does not wait for the other ranks.
  void withdraw(const std::filesystem::path& path, const Fault& why, const IoOptions& options = {});

  // The next two methods pass small messages between the ranks. Every rank must call them in the
  // same order, whatever saves it makes in between. `work` may take any time, since its rank sends
  // heartbeats meanwhile. If it throws, the other ranks throw as soon as their own work is done.
  // A group without a key-value store meets in `place`, a folder or a bucket that all ranks see.
  using Work = std::function<std::string()>;
  // Runs `work` on every rank, and returns the results of all ranks in rank order.
  std::vector<std::string> gather(const std::filesystem::path& place, const Work& work,
                                  const IoOptions& options = {});
  // Waits until every rank has called, runs `work` on rank 0 only, and returns its result.
  std::string broadcast(const std::filesystem::path& place, const Work& work,
                        const IoOptions& options = {});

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
  std::map<std::pair<std::uint32_t, std::filesystem::path>, std::uint64_t> counts_by_topic_;
};

} // namespace dscheckpoint
