// Rebuilding a damaged checkpoint.
#pragma once

#include "dscheckpoint/error.hpp"
#include "dscheckpoint/options.hpp"

#include <filesystem>

namespace dscheckpoint {

struct RepairOptions {
  IoOptions io;
  // Copies of the checkpoint, or others that share shards with it. They may be damaged too.
  std::vector<std::filesystem::path> copies;
};

struct RepairReport {
  std::vector<std::string> repaired; // the names of the files that were replaced
  std::uint64_t bytes_from_parity = 0;
  std::uint64_t bytes_from_copies = 0;
  std::vector<Fault> faults; // the damage that is beyond repair; its files are left as they were
  Statistics statistics;

  [[nodiscard]] bool ok() const { return faults.empty(); }
};

// Verifies the checkpoint, and gives each damaged file its original bytes back, from its parity and
// the copies. A file is written afresh, synced, read back against the recorded checksums, and only
// then renamed over the damaged one. So an exception, a kill or a power cut makes nothing worse.
// Nobody may save to `path` meanwhile.
[[nodiscard]] RepairReport repair(const std::filesystem::path& path,
                                  const RepairOptions& options = {});

} // namespace dscheckpoint
