// What an export reads: one of our checkpoints, or another program's.
#pragma once

#include "interop/import/foreign_reader.hpp"
#include "store/manifest.hpp"

namespace dscheckpoint::interop {

// A saved file or a tensor of the source's manifest, and where its bytes go.
struct Wanted {
  const FileInfo* file;
  const TensorInfo* tensor;
  const Target* target;
  std::uint64_t offset;
};

class ExportSource {
public:
  struct Clip {
    std::uint64_t begin;
    std::uint64_t end;
  };

  virtual ~ExportSource() = default;
  [[nodiscard]] virtual const Manifest& manifest() const = 0;
  [[nodiscard]] virtual const aio::Path& path() const = 0;
  // With `clip`, it may leave out what lies outside that range of the targets.
  virtual void load(aio::Context& context, std::span<const Wanted> wanted,
                    std::optional<Clip> clip) const = 0;
  virtual void confirm() const {} // nothing that was loaded may be trusted until this has returned
};

std::unique_ptr<ExportSource> stored_source(store::Stored stored);
std::unique_ptr<ExportSource> foreign_source(aio::Context& context, const ForeignPath& place);

} // namespace dscheckpoint::interop
