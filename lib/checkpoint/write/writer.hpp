// The one writer, for callers that already have a context.
#pragma once

#include "checkpoint/write/manifest_builder.hpp"
#include "store/file/transaction.hpp"

namespace dscheckpoint::checkpoint {

// What a Manager adds to a save. Of a group, rank 0 alone does it, while the others wait.
struct Duties {
  // It may set `overwrite`, and for all ranks a `base` that lies beside the checkpoint.
  std::function<RunRecord(aio::Context&, SaveOptions&, const Spared&)> before;
  std::function<bool()> may_replace; // a checkpoint that has come since; asked at the commit
  std::function<void(aio::Context&)> after;

  void commit(aio::Context& context, Transaction& transaction) const;
};

// As dscheckpoint::save(), for a path that has been located. `context` stands in for `options.io`,
// and keeps the statistics.
SaveResult write(aio::Context& context, const Contents& contents, const aio::Path& path,
                 SaveOptions options, const Duties& duties = {});

// Its steps, which the ranks of a group divide among them.
void check_options(const SaveOptions& options);

struct Written {
  Manifest manifest;
  std::uint64_t reused_bytes = 0;
};

// Returns when the shards are durable. It takes the builder's manifest.
Written write_data(aio::Context& context, Transaction& transaction, const Contents& contents,
                   ManifestBuilder& builder, const SaveOptions& options);
// Leaves nothing to do but transaction.commit().
SaveResult stage(aio::Context& context, Transaction& transaction, Written& written,
                 const SaveOptions& options);

} // namespace dscheckpoint::checkpoint
