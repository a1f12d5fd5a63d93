// Reading and verifying a checkpoint.
#pragma once

#include "dscheckpoint/error.hpp"
#include "dscheckpoint/manifest.hpp"
#include "dscheckpoint/options.hpp"

#include <filesystem>
#include <map>
#include <span>

namespace dscheckpoint {

// A destination that is not one range of memory: a file, a strided view, a device.
class Sink {
public:
  virtual ~Sink() = default;
  // Takes checked bytes, or throws. Called from several threads at once, for disjoint ranges.
  virtual void write(std::uint64_t offset, std::span<const std::byte> bytes) = 0;
  // If that range is plain memory, it may return the memory in place of getting a write() for it.
  // It is asked only where the targets are discarded after a failure, as in Reader::read_fresh().
  virtual std::span<std::byte> lend(std::uint64_t /*offset*/, std::size_t /*size_bytes*/) {
    return {};
  }
  // Called after the last write. If the writes had to take a slower way, returns a message for
  // Statistics::fallbacks.
  [[nodiscard]] virtual std::optional<std::string> fallback() const { return std::nullopt; }
};

// Where read bytes go. Memory is borrowed until the read returns.
class Target {
public:
  Target() = default;
  Target(void* memory, std::uint64_t size_bytes)
      : memory_(static_cast<std::byte*>(memory)), size_bytes_(size_bytes) {}
  Target(std::shared_ptr<Sink> sink, std::uint64_t offset, std::uint64_t size_bytes)
      : sink_(std::move(sink)), offset_(offset), size_bytes_(size_bytes) {}

  // The counterpart of Data::strided. No two elements may share an address.
  static Target strided(void* first, std::size_t element_bytes, const Shape& shape,
                        const std::vector<std::int64_t>& strides_bytes);

  [[nodiscard]] std::uint64_t size_bytes() const { return size_bytes_; }
  [[nodiscard]] Sink* sink() const { return sink_.get(); } // null for plain memory
  [[nodiscard]] std::uint64_t sink_offset() const { return offset_; }
  void write(std::uint64_t offset, std::span<const std::byte> bytes) const;
  [[nodiscard]] std::span<std::byte> lend(std::uint64_t offset, std::size_t size_bytes) const;

private:
  std::byte* memory_ = nullptr;
  std::shared_ptr<Sink> sink_;
  std::uint64_t offset_ = 0;
  std::uint64_t size_bytes_ = 0;
};

struct TensorRead {
  std::string name;
  Target target; // exactly the size of the tensor, or of the slice
  std::optional<Box> slice = std::nullopt;
};

struct FileRead {
  std::string path;
  Target target; // exactly FileInfo::size_bytes
};

struct StreamOptions {
  std::vector<std::string> only;     // patterns, as in matches(); none means every tensor
  std::map<std::string, Box> slices; // by the tensor's name
};

struct StreamedTensor {
  const TensorInfo* tensor = nullptr;
  Shape shape;                      // of the tensor, or of its slice
  std::span<const std::byte> bytes; // checked and row-major; valid until the next call of next()
};

// Delivers tensors one at a time, while it reads the next ones in the background. It uses about 200
// MiB of buffers, and a tensor of over 48 MiB gets a further buffer of its own size. It belongs to
// one thread of one process, and must not outlive its Reader.
class TensorStream {
public:
  struct State; // private to the library
  explicit TensorStream(std::unique_ptr<State> state);
  TensorStream(TensorStream&&) noexcept;
  TensorStream& operator=(TensorStream&&) noexcept;
  ~TensorStream();

  // Returns nothing after the last tensor. Once it has thrown a read's failure, it always does.
  std::optional<StreamedTensor> next();

private:
  std::unique_ptr<State> state_;
};

// An open checkpoint, ours or another program's. Threads may share it. It keeps its buffers and the
// shards' tables from call to call. After four calls that each read the next whole tensor, in the
// order of the manifest or of the names, it reads tensors of up to 24 MiB ahead in the background.
// Unless it is reading ahead, it holds no file open between calls.
class Reader {
public:
  // Reads and checks the manifest, and nothing else. `path` may also be anything that inspect()
  // takes, such as a safetensors or torch file or a model's folder. The manifest then has only the
  // metadata, the state, and tensors without pieces. If a checkpoint or a seal covers such a file,
  // every read of it is checked against that cover, and a damaged cover is an error.
  explicit Reader(const std::filesystem::path& path, const IoOptions& options = {});
  struct State; // private to the library
  explicit Reader(std::unique_ptr<State> state);
  Reader(Reader&&) noexcept;
  Reader& operator=(Reader&&) noexcept;
  ~Reader();

  // Returns the manifest as it is stored, at no cost. In a checkpoint with a PieceIndex, a divided
  // tensor has a `tiling` and no `pieces`. So it has in find(), tensor() and a stream.
  [[nodiscard]] const Manifest& outline() const;
  // Returns the manifest with the pieces of every tensor. With a PieceIndex, the first call reads
  // every rank's segment, and needs time and memory for each piece.
  [[nodiscard]] const Manifest& manifest() const;
  [[nodiscard]] const TensorInfo* find(std::string_view name) const; // null if there is none
  [[nodiscard]] const TensorInfo& tensor(std::string_view name) const;

  // Reads only the blocks that the requests need, each once. All requests are validated before
  // any target is touched. A block is checked before a byte of it is handed over, so after an
  // exception the targets are partly filled but hold no wrong byte.
  void read(std::span<const TensorRead> tensors, std::span<const FileRead> files = {}) const;
  // Like read(), for memory that the caller discards if the call throws: the targets may then hold
  // wrong bytes. It is faster, because it reads and decodes straight into the targets, and needs no
  // second pass when a checksum covers a whole file or zip entry.
  void read_fresh(std::span<const TensorRead> tensors) const;

  // Reads one tensor, or a slice of it, into a vector, array or span.
  template <class Range>
  void read_into(std::string name, Range& values, std::optional<Box> slice = {}) const {
    const auto bytes = std::as_writable_bytes(std::span(values));
    const TensorRead request{std::move(name), {bytes.data(), bytes.size()}, std::move(slice)};
    read({&request, 1});
  }

  // Returns a stream of the chosen tensors, in the manifest's order. Reading starts at its first
  // next(). Throws ErrorKind::usage if a pattern matches nothing, or if `slices` names a tensor
  // that is not chosen.
  [[nodiscard]] TensorStream stream(const StreamOptions& options = {}) const;

  // Ends any reading ahead, and frees the idle buffers. The Reader and its streams stay usable.
  void release() const;

  [[nodiscard]] Statistics statistics() const; // of all calls so far
  [[nodiscard]] State& state() const;          // private to the library

private:
  std::unique_ptr<State> state_;
};

// Whether `name` equals `pattern` or matches it as a glob: `*`, `?`, `[a-z]`, `[!a-z]`.
bool matches(std::string_view pattern, std::string_view name);

struct VerifyReport {
  std::vector<Fault> faults; // every fault found, in file order
  std::uint64_t tensor_count = 0;
  std::uint64_t shard_count = 0;
  std::uint64_t blocks_checked = 0;
  std::uint64_t bytes_checked = 0;
  bool repairable = false; // there are faults, and repair() can fix them all without another copy
  Statistics statistics;
  // Sealed files that look edited. repair() leaves these alone unless it is forced.
  std::vector<std::string> edited;

  [[nodiscard]] bool ok() const { return faults.empty(); }
};

// Checks every byte of a checkpoint, bypassing the page cache and continuing after a fault. Damage
// and read errors are returned in the report, not thrown.
[[nodiscard]] VerifyReport verify(const std::filesystem::path& path, const IoOptions& options = {});

// Returns the first of damaged, io, incomplete and usage that occurs among `faults`, or else the
// kind of the first fault.
ErrorKind gravest_kind(std::span<const Fault> faults);

} // namespace dscheckpoint
