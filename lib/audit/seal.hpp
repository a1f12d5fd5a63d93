// Finding and checking a seal. docs/format.md describes it.
#pragma once

#include "checkpoint/repair/manifest_backup.hpp"
#include "checkpoint/write/seal_writer.hpp"
#include "dscheckpoint/audit.hpp"
#include "store/sealed_scope.hpp"

namespace dscheckpoint::auditing {

// `path` if it has a seal, or else the nearest folder above it whose seal covers a file at or below
// `path`.
std::optional<aio::Path> find_covering_seal(aio::Context& context, const aio::Path& path);

// Where the tensors of a safetensors or GGUF file lie, so that a fault can name them. Empty for
// any other file.
std::vector<checkpoint::FileToSeal::Tensor> tensors_in(aio::Context& context,
                                                       const aio::Path& path);

class Seal {
public:
  Seal(aio::Context& context, store::Place sealed); // throws if it has no manifest to go by

  [[nodiscard]] const Manifest& manifest() const { return found_.stored.manifest; }
  [[nodiscard]] const store::Stored& stored() const { return found_.stored; }
  [[nodiscard]] bool is_of_folder() const;
  // `path` is the sealed folder or file, or something inside it. These start with `path`.
  [[nodiscard]] std::vector<aio::Path> files_at(const aio::Path& path) const;
  // The outermost checkpoints, sealed folders and sealed files below `path`, which this seal leaves
  // to their own checksums.
  [[nodiscard]] std::vector<aio::Path> inner(const aio::Path& path) const;
  // Checks the files at or below `path`, and looks for new ones.
  [[nodiscard]] VerifyReport verify(const aio::Path& path) const;

private:
  // What follows `path` in the path of a sealed file; none if that does not lie at or below it.
  [[nodiscard]] std::optional<std::string> below(const std::string& start,
                                                 const std::string& file) const;
  [[nodiscard]] std::string start_of(const aio::Path& path) const;

  aio::Context& context_;
  store::Place sealed_;
  checkpoint::Recovered found_;
};

} // namespace dscheckpoint::auditing
