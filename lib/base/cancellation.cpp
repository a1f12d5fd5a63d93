#include "dscheckpoint/cancellation.hpp"

#include "base/failure.hpp"

namespace dscheckpoint {

void CancellationToken::check() const {
  if (poll_) poll_();
  if (cancelled_) fail(ErrorKind::interrupted, "the operation was cancelled");
}

} // namespace dscheckpoint
