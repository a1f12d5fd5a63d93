#include "checkpoint/run/uploader.hpp"

#include "aio/system.hpp"
#include "aio/threads.hpp"
#include "base/failure.hpp"
#include "checkpoint/run/step.hpp"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <set>

namespace dscheckpoint::checkpoint {
namespace {

constexpr std::chrono::seconds shortest_pause(1);
constexpr std::chrono::seconds longest_pause(60);
constexpr std::size_t most_warnings = 16;

} // namespace

std::shared_ptr<Uploader> Uploader::make(aio::Path mirror, IoOptions io, std::uint64_t keep_last,
                                         Upload upload) {
  io.on_progress = nullptr; // that callback is for the caller's own operations
  return {new Uploader(std::move(mirror), std::move(io), keep_last, std::move(upload)),
          [process = aio::process_id()](Uploader* uploader) {
            if (process == aio::process_id()) delete uploader;
          }};
}

Uploader::Uploader(aio::Path mirror, IoOptions io, std::uint64_t keep_last, Upload upload)
    : mirror_(std::move(mirror)), io_(std::move(io)), keep_last_(keep_last),
      upload_(std::move(upload)) {}

Uploader::~Uploader() {
  std::unique_lock lock(mutex_);
  const bool given_up = given_up_;
  lock.unlock();
  try {
    if (!given_up) wait({});
  } catch (const std::exception& error) {
    static_cast<void>(std::fprintf(stderr, "dscheckpoint: %s\n", error.what()));
  }
  stop();
}

std::string Uploader::describe_latest() const {
  return arrived_ ? text("step {} was the last to arrive", arrived_->step)
                  : "no step has arrived since this launch";
}

void Uploader::add(const std::vector<std::uint64_t>& steps) {
  const std::lock_guard lock(mutex_);
  late_count_ = waiting_.empty() ? 0 : late_count_ + 1;
  const std::set<std::uint64_t> added(steps.begin(), steps.end());
  std::erase_if(waiting_, [&](const Entry& entry) { return added.contains(entry.step); });
  for (const std::uint64_t step : steps) {
    waiting_.push_back({++serial_, step});
    if (lost_.erase(step) != 0) warnings_.erase(std::to_string(step)); // it was saved again
  }
  if (std::has_single_bit(late_count_)) {
    warnings_["behind"] = text("the mirror {} is behind: step {} is saved, and {}. Steps that "
                               "retention deletes meanwhile are left out",
                               to_utf8(mirror_), waiting_.back().step, describe_latest());
  }
  given_up_ = false;
  start();
}

bool Uploader::release(std::uint64_t step) {
  const std::lock_guard lock(mutex_);
  if (current_ && current_->step == step) return false;
  std::erase_if(waiting_, [&](const Entry& entry) { return entry.step == step; });
  return true;
}

bool Uploader::has_yet_to_send(std::uint64_t step) {
  const std::lock_guard lock(mutex_);
  return (current_ && current_->step == step) ||
         std::ranges::count(waiting_, step, &Entry::step) > 0;
}

void Uploader::start() {
  hurried_ = true;
  changed_.notify_all();
  if (running_ || waiting_.empty()) return;
  if (thread_.joinable()) thread_.join();
  IoOptions io = io_;
  io.cancellation = token_ = std::make_shared<CancellationToken>();
  try {
    thread_ = aio::start_thread([this, io] { run(io); });
  } catch (const Error& error) {
    return note_failure(error);
  }
  running_ = true;
  stopping_ = false;
  take_next();
}

void Uploader::take_next() {
  const bool stays = serial_ - waiting_.front().serial >= keep_last_;
  const bool oldest = took_latest_ && stays;
  current_ = oldest ? waiting_.front() : waiting_.back();
  oldest ? waiting_.pop_front() : waiting_.pop_back();
  took_latest_ = !oldest && !waiting_.empty();
  hurried_ = false;
}

void Uploader::run(const IoOptions& io) {
  std::unique_lock lock(mutex_);
  for (std::chrono::seconds pause = shortest_pause; current_;) {
    const std::uint64_t step = current_->step;
    lock.unlock();
    std::optional<Error> failure;
    std::vector<std::string> warnings;
    try {
      aio::Context context(io);
      upload_(context, step);
      warnings = context.statistics().warnings;
    } catch (const Error& error) {
      failure = error;
    } catch (const std::exception& error) {
      failure = Error(ErrorKind::io, error.what());
    }
    lock.lock();
    for (const std::string& warning : warnings) {
      if (warnings_.size() < most_warnings) warnings_[warning] = "in the mirror: " + warning;
    }
    if (settle(failure)) {
      pause = shortest_pause;
    } else {
      hurried_ = false;
      changed_.notify_all();
      changed_.wait_for(lock, pause, [&] { return hurried_ || stopping_; });
      pause = std::min(2 * pause, longest_pause);
    }
    if (!stopping_ && !waiting_.empty()) take_next();
  }
  running_ = false;
  changed_.notify_all();
}

// Ends the current attempt. Returns false if the step has to be tried again.
bool Uploader::settle(const std::optional<Error>& failure) {
  const Entry entry = std::exchange(current_, std::nullopt).value();
  if (!failure) {
    if (!arrived_ || arrived_->serial < entry.serial) arrived_ = entry;
    return true;
  }
  const bool saved_again = std::ranges::count(waiting_, entry.step, &Entry::step) != 0;
  if (is_damage(*failure)) {
    if (saved_again) return true;
    Fault& fault = lost_[entry.step] = failure->fault();
    fault.cause = text("step {} could not be mirrored: {}", entry.step, fault.cause);
    warnings_[std::to_string(entry.step)] = fault.describe();
    return true;
  }
  if (!saved_again) {
    waiting_.insert(std::ranges::upper_bound(waiting_, entry.serial, {}, &Entry::serial), entry);
  }
  if (!stopping_) note_failure(*failure);
  return false;
}

void Uploader::note_failure(const Error& error) {
  failure_ = error;
  ++failure_count_;
  warnings_["failure"] = text("an upload to the mirror {} has failed, and is tried again; {}: {}",
                              to_utf8(mirror_), describe_latest(), error.fault().describe());
}

void Uploader::note_arrived(std::optional<std::uint64_t> step) {
  const std::lock_guard lock(mutex_);
  arrived_ = step ? std::optional(Entry{0, *step}) : std::nullopt;
}

std::optional<std::uint64_t> Uploader::latest() {
  const std::lock_guard lock(mutex_);
  return arrived_ ? std::optional(arrived_->step) : std::nullopt;
}

std::vector<std::string> Uploader::take_warnings() {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> all;
  for (auto& warning : std::exchange(warnings_, {})) all.push_back(std::move(warning.second));
  return all;
}

void Uploader::wait(const std::function<void()>& on_wait) {
  std::unique_lock lock(mutex_);
  const std::uint64_t earlier_failures = failure_count_;
  given_up_ = true; // the caller hears of a failure, so the destructor need not wait again
  start();
  while (running_ && failure_count_ == earlier_failures) {
    changed_.wait_for(lock, aio::report_interval);
    lock.unlock();
    if (on_wait) on_wait();
    lock.lock();
  }
  std::vector<Fault> faults;
  if (const std::size_t count = waiting_.size() + (current_ ? 1 : 0); count > 0) {
    Fault& fault = faults.emplace_back(
        failure_count_ != earlier_failures
            ? failure_.value().fault()
            : Fault{.kind = ErrorKind::interrupted, .cause = "the uploads were stopped"});
    fault.cause = text("the mirror {} lacks {}, and {}: {}", to_utf8(mirror_),
                       counted(count, "saved step"), describe_latest(), fault.cause);
    warnings_.erase("failure");
  }
  for (auto& [step, fault] : std::exchange(lost_, {})) {
    faults.push_back(std::move(fault));
    warnings_.erase(std::to_string(step));
  }
  if (!faults.empty()) throw Error(std::move(faults));
}

void Uploader::stop() {
  std::unique_lock lock(mutex_);
  given_up_ = stopping_ = true;
  if (token_) token_->cancel();
  changed_.notify_all();
  std::thread thread = std::move(thread_);
  lock.unlock();
  if (thread.joinable()) thread.join();
}

} // namespace dscheckpoint::checkpoint
