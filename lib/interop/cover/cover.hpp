// Finding the checksums that cover an ordinary file.
//
// A file's *cover* is the checkpoint of which it is a sealed file, or else the nearest seal that
// lists it. The search goes up from the file under each of its spellings, so neither a link nor a
// subfolder hides a cover. A cover that exists and cannot be read is an error, since nobody can
// then tell what it lists. All functions here may be called from several threads. They keep each
// manifest in the context, so one operation reads it once.
#pragma once

#include "interop/hub/record.hpp"
#include "store/manifest.hpp"

namespace dscheckpoint::interop {

struct Cover {
  std::shared_ptr<const store::Stored> stored; // the checkpoint, or the seal
  const FileInfo* file = nullptr;              // in its manifest
  std::vector<std::size_t> shards;             // whose streams are the file; none for a small one

  // What verify and repair take: the checkpoint, or the sealed folder or file.
  [[nodiscard]] aio::Path owner() const;
  // Where a range of the file lies in the shards' streams.
  [[nodiscard]] std::vector<Extent> extents(std::uint64_t offset, std::uint64_t size_bytes) const;
  // Replaces the advice of a fault that reports damage in the file.
  void advise(Fault& fault) const;
  // Throws `fault` with that advice, or ErrorKind::incomplete if a later save explains it.
  [[noreturn]] void fail(aio::Context& context, Fault fault) const;
  [[noreturn]] void fail_missing(aio::Context& context, const aio::Path& path) const;
};

// Whether `folder` holds a checkpoint with sealed files. Only the start of the manifest is read, so
// the checkpoint may still be damaged.
bool says_it_has_sealed_files(aio::Context& context, const aio::Path& folder);

// None if nothing covers the file, which need not exist. Throws if a checkpoint or a seal that may
// cover it has a damaged or missing manifest.
std::optional<Cover> find_cover(aio::Context& context, const aio::Path& file);
// In a bucket, asks at once for the file and for each manifest that the search will look for.
void look_ahead_for_cover(aio::Context& context, const aio::Path& file);

// The hash that a Hugging Face cache or download has recorded for the file, under any spelling.
// None if the file was written after its download, which makes the record out of date.
std::optional<hub::Record> find_recorded_hash(aio::Context& context, const aio::Path& file);

// Throws ErrorKind::damaged if a cover lists a model file below `folder` that is missing. A load of
// that folder would otherwise return only a part of its tensors.
void check_covered_files_present(aio::Context& context, const aio::Path& folder);

} // namespace dscheckpoint::interop
