#include "aio/os/linux/uring_queue.hpp"

#include <liburing.h>

#include <cerrno>
#include <chrono>
#include <thread>

namespace dscheckpoint::aio {
namespace {

class UringQueue final : public Queue {
public:
  explicit UringQueue(unsigned depth) : directions_(depth) {}
  UringQueue(const UringQueue&) = delete;
  UringQueue& operator=(const UringQueue&) = delete;

  // Closing a ring does not wait for its I/O. Entries that the kernel never took will not run.
  ~UringQueue() override {
    if (!open_) return;
    while (unfinished_ > io_uring_sq_ready(&ring_)) {
      io_uring_cqe* entry = nullptr;
      if (io_uring_peek_cqe(&ring_, &entry) == 0) {
        io_uring_cqe_seen(&ring_, entry);
        --unfinished_;
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(200));
      }
    }
    io_uring_queue_exit(&ring_);
  }

  Status set_up() {
    const int result = io_uring_queue_init(static_cast<unsigned>(directions_.size()), &ring_, 0);
    if (result < 0) return status_of(-result, "io_uring_setup");
    open_ = true;
    // This feature came with the plain read and write opcodes, in Linux 5.6.
    if ((ring_.features & IORING_FEAT_RW_CUR_POS) == 0) return status_of(ENOSYS, "io_uring_setup");
    if (const int kept = io_uring_ring_dontfork(&ring_); kept < 0) {
      return status_of(-kept, "madvise");
    }
    // A filter may allow setting a ring up and still refuse to run it.
    io_uring_prep_nop(io_uring_get_sqe(&ring_));
    io_uring_cqe* entry = nullptr;
    int ran = io_uring_submit(&ring_);
    if (ran >= 0) ran = io_uring_wait_cqe(&ring_, &entry);
    if (ran < 0) return status_of(-ran, "io_uring_enter");
    io_uring_cqe_seen(&ring_, entry);
    return {};
  }

  void push(const Operation& operation) override {
    io_uring_sqe* entry = io_uring_get_sqe(&ring_); // the ring has an entry for every tag
    const int file = static_cast<int>(operation.handle);
    if (operation.direction == Direction::read) {
      io_uring_prep_read(entry, file, operation.data, operation.size_bytes, operation.offset);
    } else {
      io_uring_prep_write(entry, file, operation.data, operation.size_bytes, operation.offset);
    }
    entry->user_data = operation.tag;
    directions_[operation.tag] = operation.direction;
    ++unfinished_;
  }

  Status submit() override { return entered(io_uring_submit(&ring_)); }

  Status reap(bool wait, std::vector<Completion>& out) override {
    if (collect(out) > 0 || !wait) return {};
    const int result = io_uring_submit_and_wait(&ring_, 1);
    // A signal that ends the wait is no failure, however often it comes: profilers send thousands.
    return collect(out) > 0 || result == -EINTR ? Status{} : entered(result);
  }

private:
  static Status entered(int result) {
    if (result >= 0) return {};
    return status_of(result == -EBUSY ? EAGAIN : -result, "io_uring_enter");
  }

  unsigned collect(std::vector<Completion>& out) {
    unsigned count = 0;
    for (io_uring_cqe* entry = nullptr; io_uring_peek_cqe(&ring_, &entry) == 0; ++count) {
      const auto tag = static_cast<std::uint32_t>(entry->user_data);
      const int result = entry->res;
      io_uring_cqe_seen(&ring_, entry);
      --unfinished_;
      const char* call = directions_[tag] == Direction::read ? "read" : "write";
      out.push_back(result < 0 ? Completion{tag, status_of(-result, call)}
                               : Completion{tag, {.call = call}, static_cast<unsigned>(result)});
    }
    return count;
  }

  io_uring ring_{};
  bool open_ = false;
  unsigned unfinished_ = 0;
  std::vector<Direction> directions_;
};

} // namespace

Status make_uring_queue(unsigned depth, std::unique_ptr<Queue>& out) {
  auto queue = std::make_unique<UringQueue>(depth);
  const Status status = queue->set_up();
  if (status.ok()) out = std::move(queue);
  return status;
}

} // namespace dscheckpoint::aio
