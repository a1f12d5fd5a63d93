// The background thread that uploads committed steps to a mirror, with its queue and its warnings.
#pragma once

#include "aio/context.hpp"

#include <condition_variable>
#include <deque>
#include <thread>

namespace dscheckpoint::checkpoint {

// An Uploader takes the latest step first, so that a mirror that is slower than the saves stays as
// fresh as it can. A failed upload is retried, unless the step itself is damaged or gone. Threads
// may share an Uploader.
class Uploader {
public:
  using Upload = std::function<void(aio::Context&, std::uint64_t step)>;

  // A waiting step that is older than the last `keep_last` saves is one that `keep_every` or
  // `keep_best` retains. Such steps alternate with the latest step, so a slow mirror gets them too.
  // In a forked child the result's deleter does nothing, because there is no thread to join.
  static std::shared_ptr<Uploader> make(aio::Path mirror, IoOptions io, std::uint64_t keep_last,
                                        Upload upload);
  Uploader(const Uploader&) = delete;
  Uploader& operator=(const Uploader&) = delete;
  // Waits for the uploads and prints any failure, unless wait() or stop() was the last call.
  ~Uploader();

  void add(const std::vector<std::uint64_t>& steps); // in the order of saving
  // Removes a step from the queue before retention deletes it. Returns false if the step is being
  // uploaded, and so must stay for now.
  [[nodiscard]] bool release(std::uint64_t step);
  [[nodiscard]] bool has_yet_to_send(std::uint64_t step);

  // The latest that a resume saw in the mirror.
  void note_arrived(std::optional<std::uint64_t> step);
  [[nodiscard]] std::optional<std::uint64_t> latest(); // of the steps that have arrived
  std::vector<std::string> take_warnings();
  // Returns when every step has arrived, or throws at the first attempt that fails from now on.
  void wait(const std::function<void()>& on_wait);
  void stop(); // cancels the uploads until the next add() or wait()

private:
  struct Entry {
    std::uint64_t serial;
    std::uint64_t step;
  };

  Uploader(aio::Path mirror, IoOptions io, std::uint64_t keep_last, Upload upload);
  void start();
  void take_next();
  void run(const IoOptions& io);
  bool settle(const std::optional<Error>& failure);
  void note_failure(const Error& error);
  [[nodiscard]] std::string describe_latest() const;

  const aio::Path mirror_;
  const IoOptions io_;
  const std::uint64_t keep_last_;
  const Upload upload_;

  std::mutex mutex_; // guards all members below
  std::condition_variable changed_;
  std::deque<Entry> waiting_; // in the order of saving
  std::optional<Entry> current_;
  std::optional<Entry> arrived_;
  std::uint64_t serial_ = 0;
  std::uint64_t late_count_ = 0; // consecutive saves that found earlier steps waiting
  std::uint64_t failure_count_ = 0;
  bool took_latest_ = false;
  bool running_ = false;
  bool stopping_ = false;
  bool hurried_ = false;
  bool given_up_ = false;
  std::optional<Error> failure_;                // the most recent
  std::map<std::uint64_t, Fault> lost_;         // steps that are damaged or gone locally
  std::map<std::string, std::string> warnings_; // the latest on each subject
  std::shared_ptr<CancellationToken> token_;
  std::thread thread_;
};

} // namespace dscheckpoint::checkpoint
