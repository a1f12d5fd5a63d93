#include "faults/watched_os.hpp"

#include "dscheckpoint/limits.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <random>

namespace dscheckpoint::testing {

using aio::Completion;
using aio::Operation;
using aio::Status;

const char* name_of(Call call) {
  // clang-format off
  static constexpr std::array names{
      "make_queue", "submit", "reap", "open", "create", "leave_direct", "read", "write", "allocate",
      "resize", "advise", "lock", "handle_status", "sync", "close", "path_status", "volume_status",
      "list", "make_directory", "rename", "rename_exclusive", "link", "remove", "remove_directory",
      "sync_directory"};
  // clang-format on
  return names.at(static_cast<std::size_t>(call));
}

namespace {

Status named(Status status, Call call) {
  status.call = name_of(call);
  return status;
}

} // namespace

template <class Real> Status WatchedOs::pass(const Event& event, Real&& real) {
  const Fate fate = hook_(event);
  const Status status = fate.runs ? real() : Status{};
  return fate.report && status.ok() ? named(*fate.report, event.call) : status;
}

class WatchedOs::Queue final : public aio::Queue {
public:
  Queue(WatchedOs& os, std::unique_ptr<aio::Queue> inner)
      : os_(os), inner_(std::move(inner)), generator_(os.shuffle_seed_) {}

  ~Queue() override {
    inner_.reset();
    for (const Operation& operation : unreported_) os_.end_transfer(operation.handle);
  }

  void push(const Operation& asked) override {
    Operation operation = asked;
    unreported_.push_back(operation);
    if (const auto result = os_.begin_transfer(operation)) return finished_.push_back(*result);
    inner_->push(operation);
  }

  Status submit() override {
    return os_.pass({Call::submit}, [&] { return inner_->submit(); });
  }

  Status reap(bool wait, std::vector<Completion>& out) override {
    if (wait && unreported_.empty()) {
      os_.note_misuse("a wait on an empty queue, which would never end");
      return {aio::Cause::other, EDEADLK, "reap"};
    }
    return os_.pass({Call::reap}, [&] {
      return os_.shuffle_seed_ == 0 ? reap_as_they_come(wait, out) : reap_shuffled(wait, out);
    });
  }

private:
  Status reap_as_they_come(bool wait, std::vector<Completion>& out) {
    const Status status = inner_->reap(wait && finished_.empty(), finished_);
    while (!finished_.empty()) hand_over(0, out);
    return status;
  }

  // Holds completions back until the library must wait, so that there are several to choose from.
  Status reap_shuffled(bool wait, std::vector<Completion>& out) {
    if (!wait) return {};
    while (finished_.size() < unreported_.size()) {
      if (const Status status = inner_->reap(true, finished_); !status.ok()) return status;
    }
    hand_over(generator_() % finished_.size(), out);
    return {};
  }

  void hand_over(std::size_t index, std::vector<Completion>& out) {
    out.push_back(finished_[index]);
    finished_.erase(finished_.begin() + static_cast<std::ptrdiff_t>(index));
    const auto operation = std::ranges::find(unreported_, out.back().tag, &Operation::tag);
    os_.end_transfer(operation->handle);
    const std::lock_guard lock(os_.mutex_);
    if (operation != unreported_.begin()) ++os_.overtakings_;
    unreported_.erase(operation);
  }

  WatchedOs& os_;
  std::unique_ptr<aio::Queue> inner_;
  std::minstd_rand generator_;
  std::vector<Operation> unreported_; // oldest first
  std::vector<Completion> finished_;
};

std::vector<std::string> WatchedOs::misuses() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> all = misuses_;
  for (const auto& [handle, file] : files_) all.push_back("left open: " + file.path.string());
  return all;
}

unsigned WatchedOs::overtakings() const {
  const std::lock_guard lock(mutex_);
  return overtakings_;
}

void WatchedOs::note_misuse(std::string what) {
  const std::lock_guard lock(mutex_);
  misuses_.push_back(std::move(what));
}

Event WatchedOs::event_for(Call call, Handle handle) {
  const std::lock_guard lock(mutex_);
  const auto found = files_.find(handle);
  if (found == files_.end()) {
    misuses_.push_back(std::string(name_of(call)) + " of a handle that is not open");
    return {call};
  }
  OpenFile& file = found->second;
  if (call == Call::close && file.in_flight > 0) {
    misuses_.push_back("closed during a transfer: " + file.path.string());
  }
  file.written = file.written || call == Call::write;
  file.in_flight += call == Call::write || call == Call::read ? 1 : 0;
  return {call, file.path, file.direct, file.written};
}

std::optional<Completion> WatchedOs::begin_transfer(Operation& operation) {
  const Call call = operation.direction == aio::Direction::read ? Call::read : Call::write;
  const Event event = event_for(call, operation.handle);
  const auto address = reinterpret_cast<std::uintptr_t>(operation.data);
  if (event.direct && (address | operation.offset | operation.size_bytes) % limits::page_bytes) {
    note_misuse("a misaligned direct transfer: " + event.path.string());
  }
  const Fate fate = hook_(event);
  if (fate.report) return Completion{operation.tag, named(*fate.report, call)};
  if (fate.shorten != nullptr) operation.size_bytes = fate.shorten(operation.size_bytes);
  if (operation.size_bytes == 0) return Completion{operation.tag, named({}, call)};
  return std::nullopt;
}

void WatchedOs::end_transfer(Handle handle) {
  const std::lock_guard lock(mutex_);
  if (const auto file = files_.find(handle); file != files_.end()) --file->second.in_flight;
}

Completion WatchedOs::transfer(const Operation& asked) {
  Operation operation = asked;
  const std::optional<Completion> injected = begin_transfer(operation);
  const Completion completion = injected ? *injected : inner_->transfer(operation);
  end_transfer(operation.handle);
  return completion;
}

Status WatchedOs::make_queue(Backend backend, unsigned depth, std::unique_ptr<aio::Queue>& out) {
  std::unique_ptr<aio::Queue> queue;
  const Status made =
      pass({Call::make_queue}, [&] { return inner_->make_queue(backend, depth, queue); });
  if (made.ok()) out = std::make_unique<Queue>(*this, std::move(queue));
  return made;
}

Status WatchedOs::open(const Path& path, aio::Access access, bool direct, Handle& out,
                       Status& direct_status) {
  const Call call = access == aio::Access::create ? Call::create : Call::open;
  const Fate fate = hook_({call, path, direct});
  if (fate.report) return named(*fate.report, call);
  const Status opened = inner_->open(path, access, false, out, direct_status);
  if (!opened.ok()) return opened;
  if (direct && fate.refuse_direct) direct_status = {aio::Cause::invalid, EINVAL, "open"};
  const std::lock_guard lock(mutex_);
  files_[out] = {path, direct && !fate.refuse_direct};
  return opened;
}

Status WatchedOs::leave_direct(Handle handle) {
  return pass(event_for(Call::leave_direct, handle), [&] {
    const std::lock_guard lock(mutex_);
    files_.at(handle).direct = false;
    return Status{};
  });
}

Status WatchedOs::flush(Handle handle) {
  const Status status = pass(event_for(Call::close, handle), [&] { return inner_->flush(handle); });
  const std::lock_guard lock(mutex_);
  if (const auto file = files_.find(handle); file != files_.end()) file->second.written = false;
  return status;
}

Status WatchedOs::close(Handle handle) {
  const Fate fate = hook_(event_for(Call::close, handle));
  {
    // Forgotten first, as another thread may be given the same number right after the close.
    const std::lock_guard lock(mutex_);
    if (files_.erase(handle) == 0) return {aio::Cause::other, EBADF, "close"};
  }
  const Status closed = inner_->close(handle);
  return fate.report ? named(*fate.report, Call::close) : closed;
}

Status WatchedOs::allocate(Handle handle, std::uint64_t size_bytes) {
  return pass(event_for(Call::allocate, handle),
              [&] { return inner_->allocate(handle, size_bytes); });
}

Status WatchedOs::resize(Handle handle, std::uint64_t size_bytes) {
  return pass(event_for(Call::resize, handle), [&] { return inner_->resize(handle, size_bytes); });
}

Status WatchedOs::advise(Handle handle, aio::Advice advice, std::uint64_t offset,
                         std::uint64_t size_bytes) {
  return pass(event_for(Call::advise, handle),
              [&] { return inner_->advise(handle, advice, offset, size_bytes); });
}

Status WatchedOs::try_lock(Handle handle) {
  return pass(event_for(Call::lock, handle), [&] { return inner_->try_lock(handle); });
}

Status WatchedOs::status(Handle handle, aio::FileStatus& out) {
  return pass(event_for(Call::handle_status, handle), [&] { return inner_->status(handle, out); });
}

Status WatchedOs::sync(Handle handle) {
  return pass(event_for(Call::sync, handle), [&] { return inner_->sync(handle); });
}

Status WatchedOs::status(const Path& path, bool follow_link, aio::FileStatus& out) {
  return pass({Call::path_status, path}, [&] { return inner_->status(path, follow_link, out); });
}

Status WatchedOs::volume_status(const Path& path, aio::VolumeStatus& out) {
  return pass({Call::volume_status, path}, [&] { return inner_->volume_status(path, out); });
}

Status WatchedOs::list(const Path& directory, std::vector<std::string>& names) {
  return pass({Call::list, directory}, [&] { return inner_->list(directory, names); });
}

Status WatchedOs::make_directory(const Path& path) {
  return pass({Call::make_directory, path}, [&] { return inner_->make_directory(path); });
}

Status WatchedOs::rename(const Path& from, const Path& to, bool replace) {
  return pass({replace ? Call::rename : Call::rename_exclusive, to},
              [&] { return inner_->rename(from, to, replace); });
}

Status WatchedOs::link(const Path& from, const Path& to) {
  return pass({Call::link, to}, [&] { return inner_->link(from, to); });
}

Status WatchedOs::remove(const Path& path) {
  return pass({Call::remove, path}, [&] { return inner_->remove(path); });
}

Status WatchedOs::remove_directory(const Path& path) {
  return pass({Call::remove_directory, path}, [&] { return inner_->remove_directory(path); });
}

Status WatchedOs::sync_directory(const Path& path) {
  return pass({Call::sync_directory, path}, [&] { return inner_->sync_directory(path); });
}

} // namespace dscheckpoint::testing
