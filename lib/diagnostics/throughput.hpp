// Measuring the engine on a folder, and searching for its best settings there.
#pragma once

#include "dscheckpoint/options.hpp"

#include <filesystem>

namespace dscheckpoint::diagnostics {

struct Workload {
  std::filesystem::path folder;     // for a temporary file
  std::filesystem::path read_file;  // empty: read what was written
  std::filesystem::path write_file; // it is kept. Empty: a temporary one, or none with `read_file`
  std::uint64_t write_bytes = 0;    // rounded up to whole pages; 0 chooses
  unsigned loops = 1;
  bool validate = false;
  bool overwrite = false;
  bool gpu = false; // the bytes come from, and go to, the memory of the first GPU
};

struct Throughput {
  IoOptions settings; // with the depth and the thread count that were used
  std::uint64_t written_bytes = 0;
  std::uint64_t read_bytes = 0;
  double write_seconds = 0; // both are medians over the loops; writing includes the sync
  double read_seconds = 0;
  Statistics statistics;
};

Throughput measure(Workload workload, const IoOptions& options);

// Varies the block size, the queue depth and the thread count in turn, keeping the best of each.
// Returns the fastest run. `on_result` is given every one.
Throughput tune(const Workload& workload, const IoOptions& options,
                const std::function<void(const Throughput&)>& on_result);

} // namespace dscheckpoint::diagnostics
