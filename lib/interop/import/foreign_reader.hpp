// Reading another program's file or folder as a Reader reads a checkpoint.
#pragma once

#include "dscheckpoint/reader.hpp"
#include "interop/foreign.hpp"

#include <unordered_map>

namespace dscheckpoint::interop {

struct ForeignPath {
  aio::Path path;
  std::optional<ForeignKind> kind; // none: a folder of safetensors files
  Unknown unknown = Unknown::opaque;
};

Contents open_foreign(OpenFiles& files, const ForeignPath& place);
// The metadata, the state, and the tensors without their pieces: first those of `contents`, in
// their order, and then the aliases.
Manifest outline_of(const Contents& contents);

// It holds no file open between calls, and threads may share it.
class ForeignReader {
public:
  ForeignReader(ForeignPath place, const IoOptions& options);

  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  [[nodiscard]] const TensorInfo* find(std::string_view name) const;
  [[nodiscard]] Statistics statistics() const { return context_.statistics(); }

  // A CRC is of a whole zip entry, so it is judged only when the targets have been filled. After an
  // exception they may hold wrong bytes. A check() before makes that unlikely.
  void read(std::span<const TensorRead> tensors) const;
  void check() const;

private:
  // Each pass opens the files anew, so that it is their bytes that its CRCs cover.
  void pass(const std::function<void(const Contents&)>& work) const;

  mutable aio::Context context_;
  ForeignPath place_;
  aio::FileStatus status_;
  Manifest manifest_;
  std::unordered_map<std::string_view, const TensorInfo*> tensors_;
};

} // namespace dscheckpoint::interop
