// Rebuilding a damaged checkpoint, or a sealed folder or file.
#pragma once

#include "dscheckpoint/error.hpp"
#include "dscheckpoint/options.hpp"

#include <filesystem>

namespace dscheckpoint {

struct RepairOptions {
  IoOptions io;
  // Copies of the checkpoint, or others that share shards with it. They may be damaged too.
  std::vector<std::filesystem::path> copies;
  bool force = false; // also replace the sealed files that look edited
};

// Where the former content of a replaced sealed file is now. The library never deletes it.
struct KeptFile {
  std::string file; // as in RepairReport::repaired
  std::filesystem::path path;
};

struct RepairReport {
  std::vector<std::string> repaired; // the names of the files that were replaced
  std::uint64_t bytes_from_parity = 0;
  std::uint64_t bytes_from_copies = 0;
  // The damage that is beyond repair, and an ErrorKind::flagged for each edited file. These files
  // are left as they were.
  std::vector<Fault> faults;
  Statistics statistics;
  std::vector<std::string> edited;
  std::vector<KeptFile> kept;

  [[nodiscard]] bool ok() const { return faults.empty(); }
};

// Verifies the checkpoint, and gives each damaged file its original bytes back, from its parity and
// the copies. A file is written afresh, synced, read back against the recorded checksums, and only
// then renamed over the damaged one, whose owner and mode it gets. So an exception, a kill or a
// power cut makes nothing worse.
//
// A sealed file counts as edited if it has grown, or if it was text and is still valid text. So
// does a missing weights file beside which there are new weights in another form. Such a file is
// left unless `force` is set. Every sealed file that is replaced is kept aside.
[[nodiscard]] RepairReport repair(const std::filesystem::path& path,
                                  const RepairOptions& options = {});

} // namespace dscheckpoint
