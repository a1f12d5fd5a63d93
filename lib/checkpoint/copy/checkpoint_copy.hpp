// Copying one checkpoint. A copy is a save of the same stored bytes under a new ID, so it commits
// atomically, and every byte is checked on the way.
#pragma once

#include "checkpoint/group/call_id.hpp"
#include "dscheckpoint/copy.hpp"
#include "store/manifest.hpp"

namespace dscheckpoint::checkpoint {

// Copies `source` to `directory`, and adds the counts to `result`. Objects that an interrupted copy
// has left there are reused. If `before_commit` throws, nothing is committed. With `call`, the
// ranks that have saved the source share the work, as shared_copy.hpp describes.
void copy_checkpoint(aio::Context& context, const store::Stored& source,
                     const store::Place& directory, const CopyOptions& options, CopyResult& result,
                     const std::function<void()>& before_commit = {},
                     const std::optional<CallId>& call = {});

} // namespace dscheckpoint::checkpoint
