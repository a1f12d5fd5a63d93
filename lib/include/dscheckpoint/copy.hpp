// Copying checkpoints between folders and buckets.
#pragma once

#include "dscheckpoint/error.hpp"
#include "dscheckpoint/options.hpp"

#include <filesystem>

namespace dscheckpoint {

struct CopyOptions {
  IoOptions io;
  bool overwrite = false; // replace another checkpoint, as a save would
  bool verify = false;    // read everything back from the destination before the commit
};

struct CopyResult {
  std::uint64_t copied_count = 0;  // checkpoints
  std::uint64_t present_count = 0; // a run's steps that were there already, and intact
  std::uint64_t stored_bytes = 0;  // of those copied
  std::uint64_t reused_bytes = 0;  // the part that was found there, as after an interrupted copy
  Statistics statistics;
};

// Copies a checkpoint, or those steps of a run that the destination lacks or holds damaged.
// Every block is checked on the way, and each checkpoint is committed as by save(). A copy that was
// cancelled or killed resumes from its finished shards. A run's other steps are copied even if some
// are damaged, and the Error then has the faults of all.
CopyResult copy_checkpoints(const std::filesystem::path& source,
                            const std::filesystem::path& destination,
                            const CopyOptions& options = {});

} // namespace dscheckpoint
