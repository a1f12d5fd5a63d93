// Judging checkpoints, ours and other programs': which are good, what they hold, how they differ,
// and what is left of a damaged one. docs/auditing.md defines the results.
#pragma once

#include "dscheckpoint/files.hpp"

namespace dscheckpoint {

// The names of our own formats. docs/auditing.md lists the others, such as "torch" and "gguf".
inline constexpr std::string_view native_format = "dscheckpoint";
inline constexpr std::string_view sealed_format = "sealed"; // files that seal() has covered

struct VerifyOptions {
  IoOptions io;
  bool recursive = false;                 // also search below a folder that holds nothing itself
  bool nonfinite = false;                 // also count NaNs and infinities
  std::uint64_t max_bytes_per_second = 0; // of all reads together; 0: no limit
  bool strict = false; // what no checksum covers gets a fault of ErrorKind::flagged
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
  VerifyReport report;      // non-finite values, and a seal's new files, are ErrorKind::flagged
  // The tensors that have such values, in name order. None if no scan was made.
  std::optional<std::vector<NonfiniteTensor>> nonfinite;
  // Why it could not be checked at all, though it has no fault. Empty for anything else.
  std::string unchecked;
  std::uint64_t size_bytes = 0; // in storage, as far as that is known
  std::filesystem::path sealed; // the folder or file whose seal covers `path`
  // The verdict of a folder includes all that lies in it: so many of its faults, at their end, are
  // also those of later verdicts. These are `enclosed`, so leave them out when you add up faults.
  std::size_t inner_fault_count = 0;
  bool enclosed = false;

  [[nodiscard]] bool ok() const { return report.ok() && unchecked.empty(); }
  // "ok", "structure_only", "unchecked", or the gravest kind of its faults.
  [[nodiscard]] std::string_view status() const;
};

// Checks each path, which is a checkpoint, another program's file, or a folder to search for both,
// and hands over each verdict on the calling thread. That of a folder waits for all that lies in
// it. Every path gives at least one: finding nothing that can be checked is a fault, as is a folder
// that cannot be listed. It writes nothing, and throws only for bad options, or what a callback
// throws.
void verify_paths(const std::vector<std::filesystem::path>& paths, const VerifyOptions& options,
                  const std::function<void(const Verdict&)>& on_verdict);

struct InspectOptions {
  IoOptions io;
  bool digest = false; // read and check every tensor, and fingerprint them
  bool values = false; // also list the plain values of the state
};

// A number, a string or the like in a state, or a list of them.
struct PlainValue {
  std::string name; // dotted
  std::string text; // much as Python writes it
};

struct Inspection {
  std::string format;
  Manifest manifest; // for another format: only metadata, state, and tensors without their pieces
  // 32 hex digits that depend on the tensors' names, dtypes, shapes and bytes, and on nothing else.
  // They detect accidents, not forgery. Both are empty unless they were asked for.
  std::string digest;
  std::vector<std::string> tensor_digests; // of the bytes of each of manifest.tensors
  Statistics statistics;
  std::vector<PlainValue> values;
};

// Describes a checkpoint in any format. Refuses the digest of one that has no tensors.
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
  std::vector<ValueDifference> value_differences; // in name order

  [[nodiscard]] bool identical() const { return differences.empty() && value_differences.empty(); }
};

// Compares the tensors of two checkpoints in any formats, in bounded memory. Metadata and
// attached files are not compared. Damage in what it reads is thrown, and is never a difference.
[[nodiscard]] DiffResult diff(const std::filesystem::path& before,
                              const std::filesystem::path& after, const DiffOptions& options = {});

struct SealOptions {
  IoOptions io;
  std::optional<double> parity; // as in SaveOptions; by default that of the seal before, or none
  bool force = false; // take the files as they are, though they have changed or are damaged
};

struct SealResult {
  bool renewed = false; // false if a seal with that parity was there, and matches
  std::uint64_t file_count = 0;
  std::uint64_t tensor_count = 0;
  std::uint64_t content_bytes = 0;
  std::uint64_t seal_bytes = 0;
  Statistics statistics;
};

// Gives a folder or a file block checksums, which verify_paths() and repair() then use, and changes
// none of it. Without `force` it throws if anything differs from an earlier seal, or fails a check
// of its own format. The seal is committed as a save is. With `force`, `path` may be a checkpoint,
// which is then saved again with its sealed files as they are now.
SealResult seal(const std::filesystem::path& path, const SealOptions& options = {});

struct ConvertOptions {
  ExportOptions output;      // a checkpoint takes only its `io` and `overwrite`
  bool skip_unknown = false; // as in SaveOptions
};

// Streams the tensors of anything that inspect() takes to a .safetensors or .npz file. Any other
// `destination` becomes a checkpoint, which also has the state.
ExportResult convert(const std::filesystem::path& source, const std::filesystem::path& destination,
                     const ConvertOptions& options = {});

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
