// Copying one checkpoint: a save of the same stored bytes, under a new ID.
#pragma once

#include "dscheckpoint/copy.hpp"
#include "store/manifest.hpp"

namespace dscheckpoint::checkpoint {

// Adds its figures to `result`.
void copy_checkpoint(aio::Context& context, const store::Stored& source, const aio::Path& directory,
                     const CopyOptions& options, CopyResult& result,
                     const std::function<void()>& before_commit = {});

} // namespace dscheckpoint::checkpoint
