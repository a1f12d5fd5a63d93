// What the commands that look at values share.
#pragma once

#include "interop/open/open.hpp"

namespace dscheckpoint::auditing {

using checkpoint::TensorRange;
using checkpoint::TensorSet;

// A context whose many reads can show as one stretch of progress.
struct Session {
  explicit Session(const IoOptions& options);

  std::optional<Progress> overall; // while it is set, it is reported in place of a read's own
  aio::Context context;
};

// An audit reads each byte once, so it bypasses the page cache, and it refuses no pickled class.
inline const interop::OpenOptions for_audit{interop::Unknown::inspected};

// A fingerprint or a comparison of nothing would make any two such checkpoints look alike.
[[noreturn]] void refuse_no_tensors(const aio::Path& path, std::string_view operation);

} // namespace dscheckpoint::auditing
