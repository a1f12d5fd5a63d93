// Rebuilding a damaged checkpoint, or a sealed folder or file.
#pragma once

#include "dscheckpoint/error.hpp"
#include "dscheckpoint/options.hpp"

#include <filesystem>

namespace dscheckpoint {

struct RepairOptions {
  IoOptions io;
  // Copies of the checkpoint, or other checkpoints that share shards with it. They may be damaged.
  std::vector<std::filesystem::path> copies;
  bool force = false; // also replace the sealed files that look edited
};

// Where repair() has kept the former content of a sealed file. The library never deletes that copy.
struct KeptFile {
  std::string file; // as in RepairReport::repaired
  std::filesystem::path path;
};

struct RepairReport {
  std::vector<std::string> repaired; // the names of the files that were replaced
  std::uint64_t bytes_from_parity = 0;
  std::uint64_t bytes_from_copies = 0;
  // The damage that is beyond repair, and an ErrorKind::flagged for each edited file. The files
  // that these faults concern are left unchanged.
  std::vector<Fault> faults;
  Statistics statistics;
  std::vector<std::string> edited;
  std::vector<KeptFile> kept;

  [[nodiscard]] bool ok() const { return faults.empty(); }
};

// Verifies the checkpoint, and restores each damaged file from the parity and `options.copies`. A
// replacement is written as a new file, synced, read back against the recorded checksums, and only
// then renamed over the damaged file, whose owner and mode it gets. So an exception, a kill or a
// power cut makes nothing worse.
//
// A sealed file counts as edited if it has grown, or if it was text and is still valid text. So
// does a missing weights file beside which there are new weights in another form. An edited file is
// left alone unless `force` is set. The former content of every replaced sealed file is kept.
[[nodiscard]] RepairReport repair(const std::filesystem::path& path,
                                  const RepairOptions& options = {});

} // namespace dscheckpoint
