// The one interface through which values are read, whatever their format.
//
// A TensorSet describes its tensors, files and state by a Manifest, and delivers their row-major,
// little-endian bytes. interop::open() makes one for any path. Reader, the exports, diff, the
// digest and the scan for NaNs all read through it. Threads may share a set. The context that it
// was opened with must outlive it.
#pragma once

#include "dscheckpoint/reader.hpp"
#include "store/manifest.hpp"

namespace dscheckpoint::checkpoint {

// A file or a tensor of the set's own manifest, and where its bytes go. A file fills its target,
// and a tensor or a slice of it starts at `offset` in its target.
struct Wanted {
  const FileInfo* file;
  const TensorInfo* tensor;
  const Target* target;
  std::uint64_t offset;
  std::optional<Box> slice = std::nullopt;
};

// A range of one tensor's bytes, which may cut through elements.
struct TensorRange {
  std::size_t tensor; // its index in the manifest; not an alias
  std::uint64_t offset;
  std::span<std::byte> out;
};

// Whether the caller of a read that fails will go on using the targets.
enum class Targets { in_use, fresh };

class TensorSet {
public:
  // The offsets [begin, end) of the targets.
  struct Clip {
    std::uint64_t begin;
    std::uint64_t end;
  };

  virtual ~TensorSet() = default;

  [[nodiscard]] virtual std::string_view format() const = 0;
  [[nodiscard]] virtual const aio::Path& path() const = 0;
  [[nodiscard]] virtual const Manifest& manifest() const = 0;
  [[nodiscard]] virtual Manifest take_manifest() = 0; // the set cannot be used afterwards

  // Some checksums, such as a zip entry's CRC, can be judged only after all of their bytes have
  // been read. So nothing that load() or read() has delivered may be trusted until confirm() has
  // returned. With `clip`, load() may leave out what lies outside that range of the targets.
  virtual void load(std::span<const Wanted> wanted, std::optional<Clip> clip) const = 0;
  virtual void read(std::span<const TensorRange> ranges) const = 0;
  virtual void confirm() const {}

  // A load that confirms itself, and leaves no file open. After a failure, targets that are in use
  // hold no wrong byte, which for such checksums takes a second pass.
  virtual void load_confirmed(std::span<const Wanted> wanted, Targets /*targets*/) const {
    load(wanted, std::nullopt);
  }

  // Whether load() delivers that tensor's bytes roughly in their order.
  [[nodiscard]] virtual bool can_stream(std::size_t /*tensor*/) const { return false; }

  [[nodiscard]] const std::vector<TensorInfo>& tensors() const { return manifest().tensors; }
  // The index of the tensor that holds this one's bytes, which differs only for an alias.
  [[nodiscard]] std::size_t holder(std::size_t tensor) const {
    return tensors()[tensor].alias_of.value_or(tensor);
  }
  [[nodiscard]] std::uint64_t size_bytes(std::size_t tensor) const {
    return byte_size(tensors()[tensor].dtype, tensors()[tensor].shape);
  }
};

// The set of one of our checkpoints, which checks each block before it delivers a byte of it.
std::unique_ptr<TensorSet> stored_tensors(aio::Context& context, store::Stored stored);

// A Reader of the set that `open` makes in the Reader's own context.
using SetOpener = std::function<std::unique_ptr<TensorSet>(aio::Context&)>;
Reader make_reader(const IoOptions& options, const SetOpener& open);

} // namespace dscheckpoint::checkpoint
