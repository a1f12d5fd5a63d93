#include "aio/os/windows/win32_queue.hpp"

#include "aio/os/windows/win32_file.hpp"

#include <array>
#include <condition_variable>
#include <unordered_map>

namespace dscheckpoint::aio::win32 {
namespace {

// A tag's place in a queue.
struct Pending {
  OVERLAPPED overlapped{};
  Operation operation;
  HANDLE handle = nullptr;
  bool in_flight = false;                   // under the port's mutex, as is what `inbox` holds
  std::vector<Completion>* inbox = nullptr; // its queue's, with room for every tag
};

} // namespace

// One thread at a time takes packets off the port, and hands each result to the queue that it
// belongs to. The others wait for their results, or for their turn.
//
// A packet only says where to look: status and count come from the request's own OVERLAPPED. A call
// that failed at once may still send one, late, when its OVERLAPPED is in use again or gone.
class Port {
public:
  explicit Port(Owned handle) : handle_(std::move(handle)) {}

  void enrol(Pending& pending) {
    const std::lock_guard lock(mutex_);
    known_.emplace(&pending.overlapped, &pending);
  }

  // Returns once the OS has let go of the request's buffer.
  void withdraw(Pending& pending) {
    {
      const std::lock_guard lock(mutex_);
      known_.erase(&pending.overlapped);
    }
    if (!pending.in_flight) return;
    ::CancelIoEx(pending.handle, &pending.overlapped); // it may be too late, or impossible
    while (!HasOverlappedIoCompleted(&pending.overlapped)) ::Sleep(1);
  }

  void start(Pending& pending) {
    const Operation& operation = pending.operation;
    const Status joined =
        OpenFile::of(operation.handle).join(operation, handle_.get(), pending.handle);
    std::unique_lock lock(mutex_);
    if (!joined.ok()) return pending.inbox->push_back({operation.tag, joined});
    pending.overlapped = {};
    pending.overlapped.Internal = STATUS_PENDING;
    pending.in_flight = true;
    lock.unlock();
    if (start_transfer(pending.handle, operation, pending.overlapped)) return;
    const Completion failure = failed_transfer(operation);
    lock.lock();
    if (std::exchange(pending.in_flight, false)) pending.inbox->push_back(failure);
  }

  Status collect(std::vector<Completion>& inbox, bool wait, std::vector<Completion>& out) {
    std::unique_lock lock(mutex_);
    do {
      if (wait) changed_.wait(lock, [&] { return !listening_ || !inbox.empty(); });
      if (listening_) break;
      const Status status = listen(lock, wait && inbox.empty() ? INFINITE : 0);
      if (!status.ok()) return status;
    } while (wait && inbox.empty());
    out.insert(out.end(), inbox.begin(), inbox.end());
    inbox.clear();
    return {};
  }

private:
  Status listen(std::unique_lock<std::mutex>& lock, DWORD timeout_ms) {
    std::array<OVERLAPPED_ENTRY, 64> packets;
    ULONG count = 0;
    listening_ = true;
    lock.unlock();
    const Status status = checked(::GetQueuedCompletionStatusEx(handle_.get(), packets.data(),
                                                                static_cast<ULONG>(packets.size()),
                                                                &count, timeout_ms, FALSE),
                                  "GetQueuedCompletionStatusEx");
    lock.lock();
    listening_ = false;
    for (ULONG i = 0; status.ok() && i < count; ++i) deliver(packets[i].lpOverlapped);
    changed_.notify_all();
    return status.code == WAIT_TIMEOUT ? Status{} : status;
  }

  void deliver(const OVERLAPPED* address) {
    const auto found = known_.find(address);
    if (found == known_.end()) return;
    Pending& pending = *found->second;
    if (!pending.in_flight || !HasOverlappedIoCompleted(&pending.overlapped)) return;
    pending.in_flight = false;
    pending.inbox->push_back(
        finished_transfer(pending.handle, pending.operation, pending.overlapped, false));
  }

  Owned handle_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool listening_ = false;
  std::unordered_map<const OVERLAPPED*, Pending*> known_;
};

namespace {

class PortQueue final : public Queue {
public:
  PortQueue(std::shared_ptr<Port> port, unsigned depth) : port_(std::move(port)), slots_(depth) {
    inbox_.reserve(depth);
  }
  PortQueue(const PortQueue&) = delete;
  PortQueue& operator=(const PortQueue&) = delete;

  ~PortQueue() override {
    for (Pending& slot : slots_) port_->withdraw(slot);
  }

  void push(const Operation& operation) override {
    Pending& slot = slots_[operation.tag];
    if (std::exchange(slot.inbox, &inbox_) == nullptr) port_->enrol(slot);
    slot.operation = operation;
    pushed_.push_back(&slot);
  }

  // A request that cannot be started is a failed completion, so that the error names its file.
  Status submit() override {
    for (Pending* slot : pushed_) port_->start(*slot);
    pushed_.clear();
    return {};
  }

  Status reap(bool wait, std::vector<Completion>& out) override {
    const Status status = wait ? submit() : Status{};
    return status.ok() ? port_->collect(inbox_, wait, out) : status;
  }

private:
  std::shared_ptr<Port> port_;
  std::vector<Pending> slots_; // by tag
  std::vector<Pending*> pushed_;
  std::vector<Completion> inbox_;
};

} // namespace

Status make_port(std::shared_ptr<Port>& out) {
  // A port holds its packets back while as many threads as this are busy with earlier ones.
  constexpr DWORD no_thread_limit = MAXLONG;
  Owned handle(::CreateIoCompletionPort(INVALID_HANDLE_VALUE, nullptr, 0, no_thread_limit));
  if (!handle) return last_error("CreateIoCompletionPort");
  out = std::make_shared<Port>(std::move(handle));
  return {};
}

std::unique_ptr<Queue> make_port_queue(std::shared_ptr<Port> port, unsigned depth) {
  return std::make_unique<PortQueue>(std::move(port), depth);
}

} // namespace dscheckpoint::aio::win32
