// The one interface through which values are read, whatever their format.
//
// A TensorSet describes its tensors, files and state by a Manifest, and delivers their row-major,
// little-endian bytes. interop::open() makes one for any path. Reader, the exports, diff, the
// digest and the scan for NaNs all read through it. Threads may share a set. The context that it
// was opened with must outlive it.
#pragma once

#include "checkpoint/read/load.hpp"
#include "dscheckpoint/save.hpp"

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
  // The tensor's index in the manifest; not an alias. The indexes after the last tensor's stand for
  // the files, without the tensors in them.
  std::size_t tensor;
  std::uint64_t offset;
  Target out; // plain memory, unless can_stream() is true of the tensor
};

class TensorSet {
public:
  // The offsets [begin, end) of the targets.
  struct Clip {
    std::uint64_t begin;
    std::uint64_t end;
  };

  virtual ~TensorSet() = default;

  [[nodiscard]] virtual std::string_view format() const = 0;
  [[nodiscard]] virtual const store::Place& path() const = 0;
  [[nodiscard]] virtual const Manifest& manifest() const = 0;
  [[nodiscard]] virtual Manifest take_manifest() = 0; // the set cannot be used afterwards
  // Returns the manifest with the pieces that its PieceIndex holds, if it has one.
  [[nodiscard]] virtual Manifest with_all_pieces() const { return manifest(); }
  // Returns the same set for another context. It takes no lock of this one.
  [[nodiscard]] virtual std::unique_ptr<TensorSet> reopen(aio::Context& context) const = 0;

  // Some checksums, such as a zip entry's CRC, can be judged only after all of their bytes have
  // been read. So nothing that load() or read() has delivered may be trusted until confirm() has
  // returned. With `clip`, load() may leave out what lies outside that range of the targets.
  virtual void load(std::span<const Wanted> wanted, std::optional<Clip> clip) const = 0;
  virtual void read(std::span<const TensorRange> ranges) const = 0;
  virtual void confirm() const {}

  // Loads and confirms in one call, and leaves no file open. After a failure, `in_use` targets hold
  // no wrong byte, which takes a second pass for the checksums described above.
  virtual void load_confirmed(std::span<const Wanted> wanted, Targets targets) const = 0;

  // Whether load() delivers that tensor's bytes roughly in their order.
  [[nodiscard]] virtual bool can_stream(std::size_t /*tensor*/) const { return false; }

  // What a save of another program's files would store. It has the files that the manifest lacks.
  [[nodiscard]] virtual const Contents* foreign_contents() const { return nullptr; }

  [[nodiscard]] const std::vector<TensorInfo>& tensors() const { return manifest().tensors; }
  // Returns the index of the tensor that stores the bytes: an alias's target, or else `tensor`.
  [[nodiscard]] std::size_t holder(std::size_t tensor) const {
    return tensors()[tensor].alias_of.value_or(tensor);
  }
  [[nodiscard]] std::size_t holder(const TensorInfo& tensor) const {
    return holder(static_cast<std::size_t>(&tensor - tensors().data()));
  }
  [[nodiscard]] std::uint64_t size_bytes(std::size_t tensor) const {
    return byte_size(tensors()[tensor].dtype, tensors()[tensor].shape);
  }
};

// The size of a file without the tensors in it.
std::uint64_t own_bytes(const Manifest& manifest, const FileInfo& file);

// Returns a TensorSet for one of our checkpoints. It checks each block before delivering any of it.
std::unique_ptr<TensorSet> stored_tensors(aio::Context& context, store::Stored stored);

// make_reader() calls `open` with the new Reader's context, and reads from the set that it returns.
using SetOpener = std::function<std::unique_ptr<TensorSet>(aio::Context&)>;
Reader make_reader(const IoOptions& options, const SetOpener& open);

} // namespace dscheckpoint::checkpoint
