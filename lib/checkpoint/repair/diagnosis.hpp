// Verifying a checkpoint whose manifest may be lost, and telling whether a repair would work.
#pragma once

#include "checkpoint/read/verify.hpp"

namespace dscheckpoint::checkpoint {

// As dscheckpoint::verify(), but it throws if there is no manifest to go by, not even a backup. The
// manifest that `make_watch` is given lasts until it returns.
VerifyReport diagnose(aio::Context& context, const aio::Path& directory,
                      const std::function<BlockWatch(const Manifest&)>& make_watch = {});

} // namespace dscheckpoint::checkpoint
