// Auditing checkpoints, ours and other programs': verifying, inspecting, comparing, sealing,
// converting and salvaging them. docs/auditing.md defines the results.
#pragma once

#include "dscheckpoint/convert.hpp"

namespace dscheckpoint {

// The names of our own formats. docs/auditing.md lists the others, such as "torch" and "gguf".
inline constexpr std::string_view native_format = "dscheckpoint";
inline constexpr std::string_view sealed_format = "sealed"; // files protected by seal()

struct VerifyOptions {
  IoOptions io;
  // Also search the subfolders of a folder that directly holds nothing to check.
  bool recursive = false;
  bool nonfinite = false;                 // also count NaNs and infinities
  std::uint64_t max_bytes_per_second = 0; // of all reads together; 0: no limit
  bool strict = false; // report data that no checksum covers as ErrorKind::flagged
};

struct NonfiniteTensor {
  std::string name;
  DType dtype = DType::f32;
  std::uint64_t element_count = 0;
  std::uint64_t nan_count = 0; // a complex element counts once, as a NaN if either part is NaN
  std::uint64_t inf_count = 0;
};

struct Verdict {
  std::filesystem::path path;
  std::string format;       // empty if nothing there could be recognised
  bool checksummed = false; // if false, a report without faults vouches for the structure only
  // Non-finite values, and files added since a seal was made, appear as ErrorKind::flagged.
  VerifyReport report;
  // The tensors that hold NaNs or infinities, in name order. Unset if the values were not scanned.
  std::optional<std::vector<NonfiniteTensor>> nonfinite;
  // If `path` has no known fault but could not be checked at all, the reason. Otherwise empty.
  std::string unchecked;
  std::uint64_t size_bytes = 0; // in storage, as far as that is known
  std::filesystem::path sealed; // the folder or file whose seal covers `path`
  // A folder's verdict also reports the faults of everything inside the folder: its last
  // `inner_fault_count` faults are repeated in later verdicts. Those later verdicts have `enclosed`
  // set, so skip them when you add up faults.
  std::size_t inner_fault_count = 0;
  bool enclosed = false;

  [[nodiscard]] bool ok() const { return report.ok() && unchecked.empty(); }
  // Returns "ok", "structure_only", "unchecked", or the name of the gravest kind among the faults.
  [[nodiscard]] std::string_view status() const;
};

// Checks each path, which is a checkpoint, another program's file, or a folder to search for both.
// Calls `on_verdict` on the calling thread with each verdict; a folder's verdict is delayed until
// everything inside the folder has been checked. Every path gives at least one verdict: finding
// nothing to check is a fault, as is a folder that cannot be listed. The function writes nothing,
// and throws only for bad options or when a callback throws.
void verify_paths(const std::vector<std::filesystem::path>& paths, const VerifyOptions& options,
                  const std::function<void(const Verdict&)>& on_verdict);

struct InspectOptions {
  IoOptions io;
  bool digest = false; // read and check every tensor, and fingerprint them
  bool values = false; // also list the plain values of the state
};

// A value in a checkpoint's state that is not a tensor: a number, a string or the like, or a list
// of such values.
struct PlainValue {
  std::string name; // the keys that lead to the value, joined by dots
  std::string text; // the value, roughly as Python prints it
};

struct Inspection {
  std::string format;
  // As Reader::outline(). For another format: only metadata, state, and tensors without pieces.
  Manifest manifest;
  // 32 hex digits that depend only on the tensors' names, dtypes, shapes and bytes. Digests detect
  // accidents, not forgery. This and `tensor_digests` are empty without InspectOptions::digest.
  std::string digest;
  std::vector<std::string> tensor_digests; // of the bytes of each of manifest.tensors
  Statistics statistics;
  std::vector<PlainValue> values;
};

// Describes a checkpoint in any format. Throws if asked for a digest when there are no tensors.
[[nodiscard]] Inspection inspect(const std::filesystem::path& path,
                                 const InspectOptions& options = {});

struct DiffOptions {
  IoOptions io;
  std::vector<std::string> only; // globs, each of which must match; empty means every tensor
  bool values = false;           // also compare the plain values of the states
};

struct ValueDifference {
  std::string name;
  std::optional<std::string> before; // as PlainValue::text; none if it was added
  std::optional<std::string> after;
};

struct TensorType {
  DType dtype = DType::u8;
  Shape shape;
};

struct ElementDifference {
  std::uint64_t element_count = 0;
  // The number of elements whose bits differ. If the two dtypes differ, values are compared
  // instead, and NaN counts as equal to NaN.
  std::uint64_t changed_count = 0;
  std::uint64_t nonfinite_count = 0; // changed elements that are non-finite on either side
  double largest = 0; // the largest absolute difference among elements finite on both sides
  std::optional<Shape> largest_at; // the first index with that difference; none if `largest` is 0
};

struct TensorDifference {
  std::string name;
  std::optional<TensorType> before;          // none if it was added
  std::optional<TensorType> after;           // none if it was removed
  std::optional<ElementDifference> elements; // none unless both have the same shape
};

struct DiffResult {
  std::vector<TensorDifference> differences; // in name order
  std::uint64_t identical_count = 0;
  Statistics statistics;
  std::vector<ValueDifference> value_differences; // in name order

  [[nodiscard]] bool identical() const { return differences.empty() && value_differences.empty(); }
};

// Compares the tensors of two checkpoints in any formats, in bounded memory. Metadata and attached
// files are not compared. Damaged input causes an exception, and is never reported as a difference.
[[nodiscard]] DiffResult diff(const std::filesystem::path& before,
                              const std::filesystem::path& after, const DiffOptions& options = {});

struct SealOptions {
  IoOptions io;
  std::optional<double> parity; // as in SaveOptions; if unset, the earlier seal's, or no parity
  bool force = false; // seal the files as they are, even if they have changed or are damaged
};

struct SealResult {
  bool renewed = false; // false if a matching seal with the requested parity already existed
  std::uint64_t file_count = 0;
  std::uint64_t tensor_count = 0;
  std::uint64_t content_bytes = 0;
  std::uint64_t seal_bytes = 0;
  Statistics statistics;
};

// Writes a seal: block checksums for a folder or a file, which verify_paths() and repair() then
// use. The files themselves are not changed, and the seal is committed as a save is. Without
// `force`, throws if a file differs from an earlier seal or fails a check of its own format. With
// `force`, `path` may be a checkpoint, also in a bucket, which is then saved again with its sealed
// files as they are now.
SealResult seal(const std::filesystem::path& path, const SealOptions& options = {});

struct SalvageResult {
  ExportResult written; // no files if nothing was intact; the statistics are of the whole salvage
  std::vector<Fault> faults; // the faults that lost data, and any fault in the manifest
  std::vector<std::string> lost_tensors;
  std::vector<std::string> lost_files;
  bool repairable = false; // as in VerifyReport
};

// Like export_files(), but leaves out each tensor and file that is damaged or unreadable. If
// anything is left out and `destination` is a folder, the tensors that belong to no intact file go
// into salvaged.safetensors. The manifest or its spare copy must be intact.
[[nodiscard]] SalvageResult salvage(const std::filesystem::path& checkpoint,
                                    const std::filesystem::path& destination,
                                    const ExportOptions& options = {});

} // namespace dscheckpoint
