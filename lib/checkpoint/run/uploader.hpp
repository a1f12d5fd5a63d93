// The thread that brings committed steps to a mirror, and what it has to tell.
#pragma once

#include "aio/context.hpp"

#include <condition_variable>
#include <deque>
#include <thread>

namespace dscheckpoint::checkpoint {

// It takes the latest step first, so that a mirror that is slower than the saves stays as fresh as
// it can. A failed upload is tried again, unless the step itself is damaged or gone. Threads may
// share it.
class Uploader {
public:
  using Upload = std::function<void(aio::Context&, std::uint64_t step)>;

  // A step that has outlasted `keep_last` later ones is there to stay, and gets every second turn.
  // In a forked child the result's deleter does nothing, as there is no thread to join.
  static std::shared_ptr<Uploader> make(aio::Path mirror, IoOptions io, std::uint64_t keep_last,
                                        Upload upload);
  Uploader(const Uploader&) = delete;
  Uploader& operator=(const Uploader&) = delete;
  ~Uploader(); // waits, unless a wait has just failed, and prints what went wrong

  void add(const std::vector<std::uint64_t>& steps); // the latest one last
  // Before a step is deleted. Returns false if it is being uploaded, and so has to stay for now.
  [[nodiscard]] bool release(std::uint64_t step);

  void note_arrived(std::optional<std::uint64_t> step); // the latest that a resume found there
  [[nodiscard]] std::optional<std::uint64_t> latest();  // of the steps that have arrived
  std::vector<std::string> take_warnings();
  // Returns when every step has arrived, or throws at the first attempt that fails from now on.
  void wait(const std::function<void()>& on_wait);
  void stop(); // until the next add() or wait()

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

  std::mutex mutex_; // for all below
  std::condition_variable changed_;
  std::deque<Entry> waiting_; // the latest one last
  std::optional<Entry> current_;
  std::optional<Entry> arrived_;
  std::uint64_t serial_ = 0;
  std::uint64_t late_count_ = 0; // of the saves in a row that found others waiting
  std::uint64_t failure_count_ = 0;
  bool took_latest_ = false;
  bool running_ = false;
  bool stopping_ = false;
  bool hurried_ = false;
  bool given_up_ = false;
  std::optional<Error> failure_;                // the last one
  std::map<std::uint64_t, Fault> lost_;         // the steps that cannot be read here
  std::map<std::string, std::string> warnings_; // the latest on each subject
  std::shared_ptr<CancellationToken> token_;
  std::thread thread_;
};

} // namespace dscheckpoint::checkpoint
