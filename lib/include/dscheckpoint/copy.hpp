// Copying checkpoints between folders and buckets.
#pragma once

#include "dscheckpoint/error.hpp"
#include "dscheckpoint/options.hpp"

#include <filesystem>

namespace dscheckpoint {

struct CopyOptions {
  IoOptions io;
  bool overwrite = false; // replace a checkpoint at the destination, as a save would
  bool verify = false;    // read everything back from the destination before the commit
};

struct CopyResult {
  std::uint64_t copied_count = 0;  // checkpoints copied
  std::uint64_t present_count = 0; // steps of a run that the destination already held intact
  std::uint64_t stored_bytes = 0;  // the size in storage of the checkpoints copied
  std::uint64_t reused_bytes = 0;  // the part already at the destination, as after an interruption
  Statistics statistics;
};

// Copies a checkpoint, or those steps of a run that are missing or damaged at the destination.
// Every block is checked on the way, and each checkpoint is committed as by save(). A copy that was
// cancelled or killed resumes from its finished shards. If some steps of a run are damaged, the
// others are still copied, and the Error that is then thrown has the faults of all damaged steps.
CopyResult copy_checkpoints(const std::filesystem::path& source,
                            const std::filesystem::path& destination,
                            const CopyOptions& options = {});

} // namespace dscheckpoint
