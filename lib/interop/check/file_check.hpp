// The check of one foreign file, by kind.
#pragma once

#include "format/json.hpp"
#include "interop/check/file_scan.hpp"
#include "interop/foreign.hpp"

namespace dscheckpoint::interop {

struct FileCheck {
  ForeignReport report;
  std::optional<std::vector<std::string>> tensor_names; // none if damage or a limit hides them
  std::optional<std::vector<std::string>> root_keys;    // of a torch file that holds a dictionary
  Reading reading = Reading::everything;
  Metadata metadata; // of a GGUF file
};

// These report what is wrong, and throw only a cancellation.
FileCheck check_file(aio::Context& context, const aio::Path& path, ForeignKind kind,
                     Reading reading);
ForeignReport check_set(aio::Context& context, const aio::Path& index, Reading reading);
ForeignReport check_split_gguf(aio::Context& context, const aio::Path& part, Reading reading);
ForeignReport check_folder(aio::Context& context, const aio::Path& folder, ForeignKind kind,
                           Reading reading);
// Runs `work`, and adds its faults to the report. Those that name no file get `path`.
void collecting_faults(ForeignReport& report, const aio::Path& path,
                       const std::function<void()>& work);

// Each throws what keeps it from going on, and adds the other faults to the report.
void check_zip(aio::Context& context, FileScan& scan, FileCheck& check); // torch and .npz
// Has `work` check the file, and then makes sure that it has not changed.
void scanning(aio::Context& context, const aio::Path& path, ForeignReport& report,
              const std::function<void(FileScan&)>& work);

struct TensorSpan {
  std::string name;
  FileScan::Range range;
};
// Reads all of a file that has no checksum, to find what storage cannot deliver.
void scan_unchecksummed(FileScan& scan, const std::vector<TensorSpan>& spans, FileCheck& check);
// Where the tensors of an old torch file lie.
std::vector<TensorSpan> legacy_layout(const Region& file, const std::function<void()>& poll);
bool overlaps(const Fault& failed_read, FileScan::Range range);

// As Python's json module writes it: NaN and the infinities are read as numbers.
json::Document read_python_json(const Region& file);

// A check reads the pickle only for its structure and its names, and keeps its memory small.
inline constexpr std::size_t max_checked_pickle_bytes = std::size_t{64} << 20;

} // namespace dscheckpoint::interop
