// The threads, the staging memory and the failures behind BackgroundSaver and Manager.
#pragma once

#include "checkpoint/background/snapshot.hpp"

#include <atomic>
#include <deque>
#include <future>
#include <thread>

namespace dscheckpoint::checkpoint {

struct SaveTask {
  std::function<SaveResult(const Contents&)> write;
  unsigned threads = 0;
  std::function<bool()> rereads; // see Snapshot::adopt()
  // If set, add() neither validates the contents nor throws earlier failures. Its caller does both.
  bool in_group = false;
};

struct QueuedSave {
  void check_process() const;
  void wait_captured() const;
  void fence() const;
  void wait_done() const;

  std::uint64_t process = 0;
  std::function<void()> on_wait;
  std::shared_ptr<Snapshot> snapshot;
  std::shared_future<SaveResult> result;
  std::atomic<bool> noticed{false};
};

// While a method waits, `on_wait` may call any other method, as a Python signal handler can. So no
// reference into the queue may be held across a wait.
class SaveQueue {
public:
  // In a forked child the returned pointer's deleter does nothing, as there are no threads to join.
  static std::shared_ptr<SaveQueue> make(const BackgroundOptions& options);
  SaveQueue(const SaveQueue&) = delete;
  SaveQueue& operator=(const SaveQueue&) = delete;
  ~SaveQueue();

  void check_process() const;
  PendingSave add(Contents contents, const Deferred& deferred, SaveTask task);
  void check();
  void wait();
  // The two steps of check() and wait(). retire() joins the finished saves, or with `all` waits for
  // every save, and never throws a save's failure. throw_unnoticed() throws the unseen failures.
  void retire(bool all);
  void throw_unnoticed();

private:
  struct Entry {
    std::shared_ptr<QueuedSave> save;
    std::size_t buffer_count;
    std::thread thread;
  };

  explicit SaveQueue(const BackgroundOptions& options);
  void retire_oldest();
  std::vector<aio::Buffer> take_buffers(std::size_t count, bool checking);
  void start(Contents contents, SaveTask task, std::size_t buffer_count,
             const std::shared_ptr<QueuedSave>& save);

  std::uint64_t process_;
  std::function<void()> on_wait_;
  std::size_t buffer_bytes_;
  std::size_t most_buffers_;
  std::vector<aio::Buffer> idle_buffers_;
  std::deque<Entry> unfinished_;
  std::deque<std::shared_ptr<QueuedSave>> unchecked_;
};

} // namespace dscheckpoint::checkpoint
