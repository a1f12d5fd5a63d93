// Writing a checkpoint.
#pragma once

#include "dscheckpoint/error.hpp"
#include "dscheckpoint/manifest.hpp"
#include "dscheckpoint/options.hpp"

#include <filesystem>
#include <span>

namespace dscheckpoint {

class Group;

// Bytes that are not one range of memory: a file, a strided view, a device.
class Source {
public:
  virtual ~Source() = default;
  // Fills all of `out` or throws. Called from several threads at once, in any order.
  virtual void read(std::uint64_t offset, std::span<std::byte> out) const = 0;
  // Called after the last read and before the commit. Throws if the bytes changed meanwhile.
  virtual void check_unchanged() const {}
  // Called after check_unchanged(). If the reads had to take a slower way, returns a message for
  // Statistics::fallbacks.
  [[nodiscard]] virtual std::optional<std::string> fallback() const { return std::nullopt; }
};

// Bytes to save. Memory is borrowed: it must stay valid and unchanged until the save returns.
class Data {
public:
  Data() = default;
  Data(const void* memory, std::uint64_t size_bytes)
      : memory_(static_cast<const std::byte*>(memory)), size_bytes_(size_bytes) {}
  Data(std::shared_ptr<const Source> source, std::uint64_t offset, std::uint64_t size_bytes)
      : source_(std::move(source)), offset_(offset), size_bytes_(size_bytes) {}

  // Describes a view whose element i is at first + sum(i[d] * strides_bytes[d]). It is saved in
  // row-major order. Strides may be zero or negative. The saved size may be at most 16 GiB plus 64
  // times the size of the memory viewed.
  static Data strided(const void* first, std::size_t element_bytes, const Shape& shape,
                      const std::vector<std::int64_t>& strides_bytes);

  [[nodiscard]] std::uint64_t size_bytes() const { return size_bytes_; }
  [[nodiscard]] const std::byte* memory() const { return memory_; } // null with a source
  [[nodiscard]] const Source* source() const { return source_.get(); }
  [[nodiscard]] std::uint64_t source_offset() const { return offset_; }
  [[nodiscard]] Data slice(std::uint64_t offset, std::uint64_t size_bytes) const;
  void read(std::uint64_t offset, std::span<std::byte> out) const;

private:
  const std::byte* memory_ = nullptr;
  std::shared_ptr<const Source> source_;
  std::uint64_t offset_ = 0;
  std::uint64_t size_bytes_ = 0;
};

// Declares that `holders` ranks of a group supply the same bytes, and that this rank is number
// `index` among them. The holders share the writing, and the save fails if their bytes differ.
struct Replica {
  std::uint32_t index = 0;
  std::uint32_t holders = 1;
};

struct TensorData {
  std::string name; // any UTF-8
  DType dtype = DType::u8;
  Shape shape;
  Data data;
  // If set, `data` holds only this piece of the tensor. The entries with one name, across all ranks
  // of a group, must tile the tensor exactly.
  std::optional<Box> box = std::nullopt;
  std::optional<Replica> replica = std::nullopt;
};

// A second name for a tensor, as with tied weights. It takes no space.
struct Alias {
  std::string name;
  std::string target;
};

struct FileData {
  std::string path; // relative, with '/' between its parts
  Data data;
  std::vector<std::string> tensors = {}; // their bytes follow `data` in the file
  Metadata metadata = {};
  // If set, the file is written uncompressed to `path` in the checkpoint's folder, for other
  // programs to open. It is checked, committed and deleted with the checkpoint. Its tensors are
  // stored only there, so each must be whole, and in no other sealed file.
  bool sealed = false;
};

// In a group, the files and aliases of all ranks are merged.
struct Contents {
  std::vector<TensorData> tensors;
  std::vector<Alias> aliases;
  std::vector<FileData> files;
  std::vector<std::string> directories;
  Metadata metadata;
  // Any JSON text, or empty. All ranks of a group must give the same state, except that an object
  // under the key "union" is merged from the members that each rank gives, as the metadata is.
  std::string state;
  // The files that the contents come from. The checkpoint is made no more readable than these.
  std::vector<std::filesystem::path> origins;

  // Adds a tensor that is the whole of a vector, array or span. The values are borrowed.
  template <class Range> void add(std::string name, DType dtype, Shape shape, Range& values) {
    const auto bytes = std::as_bytes(std::span(values));
    tensors.push_back({std::move(name), dtype, std::move(shape), {bytes.data(), bytes.size()}});
  }
};

enum class Compression {
  automatic, // a fast code for bf16 and fp32, and zstd for the rest while storage is the bottleneck
  none,
  zstd, // compress every block that shrinks by a page or more
};

std::optional<Compression> parse_compression(std::string_view name);

struct SaveOptions {
  IoOptions io;
  bool overwrite = false;
  bool verify = false; // read everything back from storage before the commit
  Compression compression = Compression::automatic;
  std::uint64_t shard_size_bytes = std::uint64_t{4} << 30; // of content, before compression
  // An earlier checkpoint, for an incremental save. Its shards are checked and hard-linked where
  // they hold the same blocks, and the new checkpoint does not depend on the base afterwards. A
  // base that cannot be used causes a warning, not a failure.
  std::filesystem::path base;
  // The size of the Reed-Solomon parity as a fraction of the content, such as 0.02, or 0 for none.
  // Parity also adds a spare copy of the manifest. repair() rebuilds from both.
  double parity = 0;
  // If set, the call is this rank's part of a save by the whole group. Only rank 0's `overwrite`
  // applies. On every rank the result describes the whole checkpoint, except for its statistics.
  std::shared_ptr<Group> group;
  // Makes save_files() keep only the name and the tensors of an unknown pickled class.
  bool skip_unknown = false;
  std::optional<RunRecord> run; // for the manifest; a Manager sets it, and only rank 0's is used
  // If the divided tensors of a group have more pieces than this, the checkpoint gets a PieceIndex
  // in place of a manifest that lists them all. Only rank 0's value applies.
  std::uint64_t most_listed_pieces = 65'536;
};

struct SaveResult {
  std::string id;
  std::uint64_t tensor_count = 0;
  std::uint64_t file_count = 0;
  std::uint64_t shard_count = 0;
  std::uint64_t content_bytes = 0;
  std::uint64_t stored_bytes = 0; // the shards, their parity and the manifest
  std::uint64_t reused_bytes = 0; // the part of stored_bytes that was linked from the base
  Statistics statistics;
  double seconds = 0; // from the call until the checkpoint was durable
};

// Writes `contents` as a checkpoint in the directory `path`, creating it and its parents.
// A return means that every byte is written, synced and committed. After an exception, a kill or
// a power cut, `path` holds its previous checkpoint or the new one, whole.
SaveResult save(const Contents& contents, const std::filesystem::path& path,
                const SaveOptions& options = {});

} // namespace dscheckpoint
