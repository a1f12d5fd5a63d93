#include "interop/poll.hpp"

namespace dscheckpoint::interop {

void Poller::operator()() {
  if (std::this_thread::get_id() != owner_) {
    if (stopping && stopping()) throw Error(ErrorKind::interrupted, "the read was cancelled");
    return;
  }
  constexpr std::chrono::milliseconds report_interval(50);
  if (Clock::now() - reported_ < report_interval) return;
  context_.report({"verify", 0, 0});
  reported_ = Clock::now();
}

} // namespace dscheckpoint::interop
