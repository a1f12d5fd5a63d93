// Judging checkpoints, ours and other programs': which are good, what they hold, how they differ,
// and what is left of a damaged one. docs/auditing.md defines the results.
#pragma once

#include "dscheckpoint/files.hpp"

namespace dscheckpoint {

// The name of our own format. The others are "torch", "torch-legacy", "npz", "npy", "safetensors",
// "sharded-set" (an index with its files) and "folder" (of safetensors files).
inline constexpr std::string_view native_format = "dscheckpoint";

struct VerifyOptions {
  IoOptions io;
  bool recursive = false;                 // search subfolders, following no link to a folder
  bool nonfinite = false;                 // also count NaNs and infinities
  std::uint64_t max_bytes_per_second = 0; // of all reads together; 0: no limit
};

struct NonfiniteTensor {
  std::string name;
  DType dtype = DType::f32;
  std::uint64_t element_count = 0;
  std::uint64_t nan_count = 0; // a complex element counts once, as a NaN if either part is one
  std::uint64_t inf_count = 0;
};

struct Verdict {
  std::filesystem::path path;
  std::string format;       // empty if nothing there could be recognised
  bool checksummed = false; // else a report without faults vouches for the structure only
  VerifyReport report;      // non-finite values are one fault of ErrorKind::flagged
  // The tensors that have such values, in name order. None if no scan was made.
  std::optional<std::vector<NonfiniteTensor>> nonfinite;
};

// Checks each path, which is a checkpoint, another program's file, or a folder to search for both,
// and hands over each verdict as soon as it is known, on the calling thread. Every path gives at
// least one: finding nothing is a fault, as is a folder that cannot be listed. It writes nothing,
// and throws only for bad options, or what a callback throws.
void verify_paths(const std::vector<std::filesystem::path>& paths, const VerifyOptions& options,
                  const std::function<void(const Verdict&)>& on_verdict);

struct InspectOptions {
  IoOptions io;
  bool digest = false; // read and check every tensor, and fingerprint them
};

struct Inspection {
  std::string format;
  Manifest manifest; // for another format: only metadata, state, and tensors without their pieces
  // 32 hex digits that depend on the tensors' names, dtypes, shapes and bytes, and on nothing else.
  // They detect accidents, not forgery. Both are empty unless they were asked for.
  std::string digest;
  std::vector<std::string> tensor_digests; // of the bytes of each of manifest.tensors
  Statistics statistics;
};

// Describes a checkpoint in any format. Refuses the digest of one that has no tensors.
[[nodiscard]] Inspection inspect(const std::filesystem::path& path,
                                 const InspectOptions& options = {});

struct DiffOptions {
  IoOptions io;
  std::vector<std::string> only; // globs, each of which must match; empty means every tensor
};

struct TensorType {
  DType dtype = DType::u8;
  Shape shape;
};

struct ElementDifference {
  std::uint64_t element_count = 0;
  // Those whose bits differ or, if the dtypes do, whose values differ, NaN being equal to NaN.
  std::uint64_t changed_count = 0;
  std::uint64_t nonfinite_count = 0; // the changed ones that are not finite on both sides
  double largest = 0;                // absolute, among the elements that are finite on both sides
  std::optional<Shape> largest_at;   // the first such element; none if `largest` is 0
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

  [[nodiscard]] bool identical() const { return differences.empty(); }
};

// Compares the tensors of two checkpoints in any formats, in bounded memory. State, metadata and
// attached files are not compared. Damage in what it reads is thrown, and is never a difference.
[[nodiscard]] DiffResult diff(const std::filesystem::path& before,
                              const std::filesystem::path& after, const DiffOptions& options = {});

struct SalvageResult {
  ExportResult written; // no files if nothing was intact; the statistics are of the whole salvage
  std::vector<Fault> faults; // those that lost something, and any of the manifest
  std::vector<std::string> lost_tensors;
  std::vector<std::string> lost_files;
  bool repairable = false; // as in VerifyReport
};

// Like export_files(), but it leaves out each tensor and file that is damaged or unreadable. If it
// does, a folder's tensors that belong to no intact file go into salvaged.safetensors. The manifest
// or its spare must be intact.
[[nodiscard]] SalvageResult salvage(const std::filesystem::path& checkpoint,
                                    const std::filesystem::path& destination,
                                    const ExportOptions& options = {});

} // namespace dscheckpoint
