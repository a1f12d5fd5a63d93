// The one writer, for callers that already have a context.
#pragma once

#include "aio/context.hpp"
#include "dscheckpoint/save.hpp"

namespace dscheckpoint::checkpoint {

// As dscheckpoint::save(). `context` stands in for `options.io`, and keeps the statistics.
SaveResult write(aio::Context& context, const Contents& contents, const aio::Path& path,
                 const SaveOptions& options, const std::optional<RunRecord>& run = {});

} // namespace dscheckpoint::checkpoint
