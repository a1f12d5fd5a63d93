#include "support/watched_os.hpp"

#include "dscheckpoint/limits.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <random>
#include <utility>

namespace dscheckpoint::testing {

using aio::Completion;
using aio::Operation;
using aio::Status;

const char* name_of(Call call) {
  // clang-format off
  static constexpr std::array names{
      "make_queue", "submit", "reap", "open", "create", "leave_direct", "read", "write", "allocate",
      "resize", "advise", "lock", "handle_status", "sync", "close", "path_status", "volume_status",
      "list", "make_directory", "rename", "rename_exclusive", "exchange", "link", "remove",
      "remove_directory", "sync_directory", "permissions", "real_path", "set_owner", "set_mode",
      "read_link"};
  // clang-format on
  return names.at(static_cast<std::size_t>(call));
}

namespace {

Status named(Status status, Call call) {
  status.call = name_of(call);
  return status;
}

} // namespace

Fate Fate::fail(int code) {
  using enum aio::Cause;
  static const std::map<int, aio::Cause> causes{
      {ENOENT, not_found},       {EEXIST, exists},      {ENOSPC, no_space},
      {EACCES, permission},      {EPERM, permission},   {EROFS, permission},
      {EMFILE, too_many_files},  {ENOSYS, unsupported}, {ENOLCK, unsupported},
      {EOPNOTSUPP, unsupported}, {EXDEV, unsupported},  {EINVAL, invalid},
      {EINTR, transient},        {EAGAIN, transient}};
  return fail(causes.contains(code) ? causes.at(code) : other, code);
}

Fate WatchedOs::decide(const Event& event) {
  {
    const std::lock_guard lock(mutex_);
    if (event.call == Call::sync) ++seen_.syncs;
    if (event.call == Call::create || event.call == Call::make_directory) {
      seen_.created.push_back(event.path);
    }
    if (const int code = refusals_[event.call]; code != 0) return Fate::fail(code);
  }
  return hook ? hook(event) : Fate{};
}

template <class Real> Status WatchedOs::pass(const Event& event, Real&& real) {
  const Fate fate = decide(event);
  const Status status = fate.runs ? real() : Status{};
  return fate.report && status.ok() ? named(*fate.report, event.call) : status;
}

class WatchedOs::Queue final : public aio::Queue {
public:
  Queue(WatchedOs& os, std::unique_ptr<aio::Queue> inner)
      : os_(os), inner_(std::move(inner)), generator_(os.shuffle_seed) {}

  ~Queue() override {
    inner_.reset();
    for (const Operation& operation : unreported_) os_.end_transfer(operation.handle);
  }

  void push(const Operation& asked) override {
    Operation operation = asked;
    note_push(operation);
    unreported_.push_back(operation);
    if (const auto result = os_.begin_transfer(operation)) return finished_.push_back(*result);
    inner_->push(operation);
  }

  Status submit() override {
    batch_ = 0;
    return os_.pass({Call::submit}, [&] { return inner_->submit(); });
  }

  Status reap(bool wait, std::vector<Completion>& out) override {
    if (wait && unreported_.empty()) {
      os_.note_misuse("a wait on an empty queue, which would never end");
      return {aio::Cause::other, EDEADLK, "reap"};
    }
    return os_.pass({Call::reap}, [&] {
      switch (os_.pace) {
      case Pace::real: return reap_as_they_come(wait, out);
      case Pace::one_by_one: return reap_one(wait, out);
      case Pace::slow: return wait ? reap_one(true, out) : Status{};
      case Pace::instant: return reap_all(out);
      case Pace::shuffled: return wait ? reap_shuffled(out) : Status{};
      }
      return Status{};
    });
  }

private:
  void note_push(const Operation& operation) {
    const std::lock_guard lock(os_.mutex_);
    Seen& seen = os_.seen_;
    if (std::exchange(reaped_, false)) {
      seen.in_flight_at_refill = std::max(seen.in_flight_at_refill, unreported_.size());
    }
    seen.in_flight = std::max(seen.in_flight, unreported_.size() + 1);
    seen.batch = std::max(seen.batch, ++batch_);
    seen.transfer_bytes = std::max<std::size_t>(seen.transfer_bytes, operation.size_bytes);
    if (operation.direction == aio::Direction::write) {
      seen.bytes_queued_to_write += operation.size_bytes;
    }
  }

  Status reap_as_they_come(bool wait, std::vector<Completion>& out) {
    const Status status = inner_->reap(wait && finished_.empty(), finished_);
    while (!finished_.empty()) hand_over(0, out);
    return status;
  }

  Status reap_one(bool wait, std::vector<Completion>& out) {
    const Status status = inner_->reap(wait && finished_.empty(), finished_);
    if (status.ok() && !finished_.empty()) hand_over(finished_.size() - 1, out);
    return status;
  }

  Status reap_all(std::vector<Completion>& out) {
    const Status status = finish_all();
    while (!finished_.empty()) hand_over(0, out);
    return status;
  }

  Status reap_shuffled(std::vector<Completion>& out) {
    const Status status = finish_all(); // so that there are several to choose from
    if (status.ok()) hand_over(generator_() % finished_.size(), out);
    return status;
  }

  Status finish_all() {
    while (finished_.size() < unreported_.size()) {
      if (const Status status = inner_->reap(true, finished_); !status.ok()) return status;
    }
    return {};
  }

  void hand_over(std::size_t index, std::vector<Completion>& out) {
    out.push_back(finished_[index]);
    finished_.erase(finished_.begin() + static_cast<std::ptrdiff_t>(index));
    const auto operation = std::ranges::find(unreported_, out.back().tag, &Operation::tag);
    os_.end_transfer(operation->handle);
    const std::lock_guard lock(os_.mutex_);
    if (operation != unreported_.begin()) ++os_.seen_.overtakings;
    unreported_.erase(operation);
    reaped_ = true;
  }

  WatchedOs& os_;
  std::unique_ptr<aio::Queue> inner_;
  std::minstd_rand generator_;
  std::vector<Operation> unreported_; // oldest first
  std::vector<Completion> finished_;
  std::size_t batch_ = 0; // pushes since the last submit
  bool reaped_ = false;   // since the last push
};

void WatchedOs::refuse(Call call, int code) {
  const std::lock_guard lock(mutex_);
  refusals_[call] = code;
}

std::vector<std::string> WatchedOs::misuses() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> all = misuses_;
  for (const auto& [handle, file] : files_) all.push_back("left open: " + file.path.string());
  return all;
}

Seen WatchedOs::seen() const {
  const std::lock_guard lock(mutex_);
  return seen_;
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
  const Fate fate = decide(event);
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
  const Status made = pass({.call = Call::make_queue, .backend = backend},
                           [&] { return inner_->make_queue(backend, depth, queue); });
  if (!made.ok()) return made;
  out = std::make_unique<Queue>(*this, std::move(queue));
  const std::lock_guard lock(mutex_);
  ++seen_.queues;
  return made;
}

Status WatchedOs::open(const Path& path, aio::Access access, bool direct, Handle& out,
                       Status& direct_status) {
  return open_as(path, access, std::nullopt, direct, out, direct_status);
}

Status WatchedOs::create_limited(const Path& path, aio::Sharing sharing, bool direct, Handle& out,
                                 Status& direct_status) {
  return open_as(path, aio::Access::create, sharing, direct, out, direct_status);
}

Status WatchedOs::open_as(const Path& path, aio::Access access, std::optional<aio::Sharing> sharing,
                          bool direct, Handle& out, Status& direct_status) {
  const Call call = access == aio::Access::create ? Call::create : Call::open;
  const Fate fate = decide({call, path, direct});
  if (fate.report) return named(*fate.report, call);
  const bool granted = direct && !fate.refuse_direct;
  const bool really = granted && !simulates_direct_io;
  const Status opened = sharing ? inner_->create_limited(path, *sharing, really, out, direct_status)
                                : inner_->open(path, access, really, out, direct_status);
  if (!opened.ok()) return opened;
  if (direct && fate.refuse_direct) direct_status = {aio::Cause::invalid, EINVAL, "open"};
  const std::lock_guard lock(mutex_);
  files_[out] = {path, granted && direct_status.ok()};
  return opened;
}

Status WatchedOs::leave_direct(Handle handle) {
  return pass(event_for(Call::leave_direct, handle), [&] {
    const Status status = simulates_direct_io ? Status{} : inner_->leave_direct(handle);
    const std::lock_guard lock(mutex_);
    if (status.ok()) files_.at(handle).direct = false;
    return status;
  });
}

Status WatchedOs::flush(Handle handle) {
  const Status status = pass(event_for(Call::close, handle), [&] { return inner_->flush(handle); });
  const std::lock_guard lock(mutex_);
  if (const auto file = files_.find(handle); file != files_.end()) file->second.written = false;
  return status;
}

Status WatchedOs::close(Handle handle) {
  const Fate fate = decide(event_for(Call::close, handle));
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
  const bool as_disk = pace == Pace::slow || pace == Pace::instant;
  return pass({Call::volume_status, path},
              [&] { return as_disk ? Status{} : inner_->volume_status(path, out); });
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

Status WatchedOs::exchange(const Path& one, const Path& other) {
  return pass({Call::exchange, other}, [&] { return inner_->exchange(one, other); });
}

Status WatchedOs::link(const Path& from, const Path& to) {
  return pass({Call::link, to}, [&] { return inner_->link(from, to); });
}

Status WatchedOs::read_link(const Path& path, Path& out) {
  return pass({Call::read_link, path}, [&] { return inner_->read_link(path, out); });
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

Status WatchedOs::make_limited_directory(const Path& path, aio::Sharing sharing) {
  return pass({Call::make_directory, path},
              [&] { return inner_->make_limited_directory(path, sharing); });
}

Status WatchedOs::permissions(const Path& path, aio::Permissions& out) {
  return pass({Call::permissions, path}, [&] { return inner_->permissions(path, out); });
}

Status WatchedOs::real_path(const Path& path, Path& out) {
  return pass({Call::real_path, path}, [&] { return inner_->real_path(path, out); });
}

Status WatchedOs::set_owner(Handle handle, std::uint32_t owner, std::uint32_t group) {
  return pass(event_for(Call::set_owner, handle),
              [&] { return inner_->set_owner(handle, owner, group); });
}

Status WatchedOs::set_mode(Handle handle, const aio::Permissions& permissions) {
  return pass(event_for(Call::set_mode, handle),
              [&] { return inner_->set_mode(handle, permissions); });
}

void WatchedOs::pause(std::chrono::milliseconds duration) {
  on_pause ? on_pause(duration) : inner_->pause(duration);
}

} // namespace dscheckpoint::testing
